"""Correct a model's scores for one site, from its images and any labels or class shares.

Each step is linear in the scores and the features, so that the result is one `Refit`.
"""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from fedcausal_app.datasets.types import Indices
from fedcausal_app.diagnostics.sums import Floats
from fedcausal_app.evaluation.metrics import effective_size
from fedcausal_app.inference.labelled_images import LabelledOutputs
from fedcausal_app.models.refit import Refit

# Variances of the Gaussian priors, in logits. Those for labels run from a site that is like the
# sources to one that is far from them.
_SHIFT_VARIANCE = 2.0
_SCALE_VARIANCE, _BIAS_VARIANCES, _HEAD_VARIANCES = 0.2, (0.25, 10.0), (0.0, 5.0, 100.0)
_LEAST_SCALE = 0.01
# Self-training: its most weight, the images of the rarest class that give half of that, and the
# penalty of its ridge regression.
_MOST_MIXED, _HALF_MIXED, _PENALTY = 0.8, 10, 0.03


@dataclass(frozen=True)
class _Linear:
    """Logits as `scale` × scores + `bias` + inputs × `head`."""

    scale: float
    bias: Floats
    head: Floats

    def __call__(self, scores: Floats, inputs: Floats) -> Floats:
        return np.asarray(self.scale * scores + self.bias + inputs @ self.head)

    def then(self, scale: float, bias: Floats, head: Floats | float = 0) -> Self:
        """This correction, followed by another."""
        return type(self)(scale * self.scale, scale * self.bias + bias, scale * self.head + head)


def fit_scores(images: LabelledOutputs, temperature: float, shares: Floats | None = None) -> Refit:
    """The correction after which the scores treat the site's classes as equally common.

    `shares` are those that the site expects among the unlabelled images. With neither shares nor
    labels it changes nothing, since a bias toward a class looks the same as many of that class.
    """
    classes, has_label = images.log_probabilities.shape[1], images.has_label
    if not len(images) or (shares is None and not has_label.any()):
        return Refit({"scale": np.array(1 / temperature), "bias": np.zeros(classes)})
    scores = _centred(images.log_probabilities.astype(np.float64) / temperature)
    features = images.features.astype(np.float64)
    features /= np.linalg.norm(features, axis=1, keepdims=True).clip(1e-12)
    mean = features.mean(axis=0)
    spread = max(np.sqrt(features.var(axis=0).sum()), 1e-6)
    axes = _span_of(features - mean) / spread  # so that inputs have a mean square length of 1
    inputs, labels = (features - mean) @ axes, images.labels[has_label]

    fit = _Linear(1.0, np.zeros(classes), np.zeros((axes.shape[1], classes)))
    if shares is not None and not has_label.all():
        fit = fit.then(1, _bias_for_shares(scores[~has_label], images.units[~has_label], shares))
    if has_label.any():
        known = inputs[has_label]
        fit = fit.then(*_fit_labels(fit(scores[has_label], known), known, labels))
    expected = shares_among(labels, classes) if shares is None else shares
    guesses = softmax(2 * fit(scores, inputs) + np.log(expected), axis=1)
    guesses[has_label] = np.eye(classes)[labels]
    fit = fit.then(*_self_train(fit(scores, inputs), inputs, guesses))

    weight = (axes @ fit.head).T
    bias = fit.bias - weight @ mean
    return Refit({"scale": np.array(fit.scale / temperature), "bias": bias, "weight": weight})


def shares_among(labels: Indices, classes: int) -> Floats:
    """Each class's share. Half an image more of each keeps one possible that no label has."""
    counts = np.bincount(labels, minlength=classes) + 0.5
    return np.asarray(counts / counts.sum())


def _centred(logits: Floats) -> Floats:
    return np.asarray(logits - logits.mean(axis=1, keepdims=True))


def _span_of(rows: Floats) -> Floats:
    """An orthonormal basis as columns. A head lies in it, and few rows make it small."""
    return np.asarray(np.linalg.svd(rows, full_matrices=False)[2].T)


def _bias_for_shares(scores: Floats, units: Indices, shares: Floats) -> Floats:
    """The bias that brings the mean probabilities toward the shares.

    A sample's shares differ from the site's by chance, and more so among few patients. The prior
    keeps a model that is sure of its answers from being bent to fit that.
    """
    patients = effective_size(np.bincount(units))

    def loss_and_gradient(bias: Floats) -> tuple[float, Floats]:
        each = softmax(scores + np.log(shares) + bias, axis=1)
        mean = each.mean(axis=0).clip(1e-300)
        slope = -patients * shares / mean
        gradient = (each * (slope - (each @ slope)[:, None])).mean(axis=0)
        loss = -patients * shares @ np.log(mean) + bias @ bias / (2 * _SHIFT_VARIANCE)
        return loss, gradient + bias / _SHIFT_VARIANCE

    start = np.zeros(len(shares))
    return np.asarray(minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B").x)


def _fit_labels(scores: Floats, inputs: Floats, labels: Indices) -> tuple[float, Floats, Floats]:
    """Logistic regressions under each prior, averaged by their evidence.

    So a site that the model already suits keeps its scores, and nothing is chosen on few labels.
    """
    axes = _span_of(inputs)
    spanned = inputs @ axes
    fits = [
        _regress(scores, spanned, labels, *variances)
        for variances in product(_BIAS_VARIANCES, _HEAD_VARIANCES)
    ]
    evidences, scales, weights = zip(*fits, strict=True)
    scale, weight = (np.average(each, 0, softmax(evidences)) for each in (scales, weights))
    return float(scale), weight[0], axes @ weight[1:]


def _regress(
    scores: Floats, inputs: Floats, labels: Indices, bias_variance: float, head_variance: float
) -> tuple[float, float, Floats]:
    """One prior's log evidence, and its most probable scale and weights, the bias first."""
    count, classes = scores.shape
    # With the inputs times their deviations, every weight has a standard normal prior. The scale's
    # prior is in logits too, so that scores which barely vary at this site can be stretched.
    mean = scores.mean(axis=0)
    step = np.sqrt(_SCALE_VARIANCE / max(scores.var(axis=0).mean(), 1e-6))
    stretch = step * (scores - mean)
    deviations = np.sqrt([bias_variance, *[head_variance] * inputs.shape[1]])
    rows, targets = np.c_[np.ones(count), inputs] * deviations, np.eye(classes)[labels]
    # With these, the bias need not hold the labels' shares, and a class without labels takes no
    # part. It would only ever be pushed down.
    offsets = np.log(np.bincount(labels, minlength=classes) + 1e-9)

    def log_probabilities(flat: Floats) -> Floats:
        logits = scores + flat[0] * stretch + rows @ flat[1:].reshape(-1, classes) + offsets
        return np.asarray(log_softmax(logits, axis=1))

    def loss_and_gradient(flat: Floats) -> tuple[float, Floats]:
        logs = log_probabilities(flat)
        errors = np.exp(logs) - targets
        gradient = np.r_[(errors * stretch).sum(), (rows.T @ errors).ravel()]
        return flat @ flat / 2 - (targets * logs).sum(), gradient + flat

    start = np.zeros(1 + rows.shape[1] * classes)
    bounds = [((_LEAST_SCALE - 1) / step, None), *[(None, None)] * (len(start) - 1)]
    best = minimize(loss_and_gradient, start, jac=True, bounds=bounds, tol=1e-6)
    # Laplace's approximation, with each image's curvature taken as the same for all classes.
    curvatures = (1 - np.exp(2 * log_probabilities(best.x)).sum(axis=1)) / (classes - 1)
    hessian = np.eye(rows.shape[1]) + rows.T * curvatures @ rows
    evidence = -best.fun - (classes - 1) / 2 * np.linalg.slogdet(hessian)[1]
    weights = best.x[1:].reshape(-1, classes) * deviations[:, None]
    weights[0] -= best.x[0] * step * mean
    return evidence, 1 + best.x[0] * step, weights


def _self_train(logits: Floats, inputs: Floats, guesses: Floats) -> tuple[float, Floats, Floats]:
    """Mix the logits with a ridge regression on the images' guessed classes, counted equally.

    Images of a class look alike within one site, so the many right guesses outvote the wrong.
    """
    counts = guesses.sum(axis=0)
    weights = guesses @ (1 / (counts + 1))
    weights /= weights.sum()
    mean, mean_logits = weights @ inputs, weights @ logits
    centred = inputs - mean
    covariance = centred.T * weights @ centred + _PENALTY * np.eye(len(mean))
    targets, solved = guesses - weights @ guesses, np.linalg.solve(covariance, centred.T * weights)
    head = solved @ targets

    def inner(first: Floats, second: Floats) -> float:
        return float(weights @ (_centred(first) * _centred(second)).sum(axis=1))

    # Its weight is how well it predicts each guess from the others, by the leave-one-out formula.
    fitted, leverage = centred @ head, np.einsum("ij,ji->i", centred, solved)[:, None]
    left_out = (fitted - leverage * targets) / (1 - leverage)
    lengths = inner(left_out, left_out) * inner(targets, targets)
    explained = max(inner(left_out, targets), 0) ** 2 / max(lengths, 1e-24)
    share = _MOST_MIXED * explained * counts.min() / (counts.min() + _HALF_MIXED)
    spread = inner(logits - mean_logits, logits - mean_logits)
    head *= np.sqrt(spread / max(inner(fitted, fitted), 1e-12))
    return 1 - share, share * (mean_logits - mean @ head), share * head
