"""Fit a model's scores to a new site: a temperature and a bias, and a head where that pays."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax, logsumexp

from fedcausal_app.datasets.types import Indices
from fedcausal_app.inference.labelled import Labelled
from fedcausal_app.models.refit import Refit

Floats = NDArray[np.float64]

LEAST_IN_A_CLASS = 2  # patients or images
_FOLDS = 5
_PENALTIES = (0.1, 0.01)  # on the head, whose inputs have a mean square length of 1
_MILD_PENALTY = 0.1  # on the scale and the bias, for data that they would separate
_LEAST_SCALE = 0.01
_LEAST_GAIN = 0.02  # in the cross-validated loss, as a share


def fitted_classes(images: Labelled) -> Indices:
    """The classes that have enough patients or images to be fitted."""
    pairs = np.unique(np.stack([images.labels, images.units]), axis=1)
    return np.flatnonzero(np.bincount(pairs[0]) >= LEAST_IN_A_CLASS)


def fit_scores(images: Labelled, temperature: float, rng: np.random.Generator) -> Refit:
    """The best correction. It changes the head only if cross-validation shows a gain."""
    units = np.unique(images.units, return_inverse=True)[1]
    # Dealt class by class, so that every fold has its share of each.
    classes = images.labels[np.unique(units, return_index=True)[1]]
    folds = (np.lexsort((rng.random(len(classes)), classes)).argsort() % _FOLDS)[units]
    penalties = (None, *_PENALTIES)
    plain, *losses = (_left_out_loss(images, temperature, one, folds) for one in penalties)
    is_gain = min(losses) < (1 - _LEAST_GAIN) * plain
    return _fit(images, temperature, _PENALTIES[int(np.argmin(losses))] if is_gain else None)


def corrected(refit: Refit, images: Labelled) -> torch.Tensor:
    """The images' log-probabilities under a correction."""
    outputs = map(torch.from_numpy, (images.log_probabilities, images.features))
    return refit(*outputs).log_softmax(dim=1)


def fit_prevalence(even: NDArray[np.float32], labels: Indices) -> Floats:
    """Offsets for the log-probabilities, that make each class's mean probability its share.

    Half an image more of each class keeps one possible that no label has.
    """
    counts = np.bincount(labels, minlength=even.shape[1]) + 0.5
    shares = counts / counts.sum()

    def loss_and_gradient(offsets: Floats) -> tuple[float, Floats]:
        totals = logsumexp(even + offsets, axis=1, keepdims=True)
        mean = np.exp(even + offsets - totals).mean(axis=0)
        return float(totals.mean() - shares @ offsets), mean - shares

    return np.asarray(minimize(loss_and_gradient, np.log(shares), jac=True, method="L-BFGS-B").x)


def _left_out_loss(
    images: Labelled, temperature: float, penalty: float | None, folds: Indices
) -> float:
    losses = np.zeros(len(images))
    for fold in np.unique(folds):
        left_out = images.take(folds == fold)
        found = corrected(_fit(images.take(folds != fold), temperature, penalty), left_out).numpy()
        losses[folds == fold] = -found[np.arange(len(found)), left_out.labels]
    is_judged = np.isin(images.labels, fitted_classes(images))
    return float(losses[is_judged] @ _balancing(images.labels[is_judged]))


def _balancing(labels: Indices) -> Floats:
    """Weights that give each class the same share, and whose mean is 1."""
    weights = 1 / np.bincount(labels)[labels]
    return np.asarray(weights / weights.mean() if len(labels) else weights)


def _fit(images: Labelled, temperature: float, penalty: float | None) -> Refit:
    """A penalised logistic regression among the classes that occur. The others keep their place."""
    count, classes = images.log_probabilities.shape[1], fitted_classes(images)
    if len(classes) < 2:
        return Refit({"scale": np.array(1 / temperature), "bias": np.zeros(count)})
    images = images.take(np.isin(images.labels, classes))
    weights = _balancing(images.labels)

    scores = images.log_probabilities[:, classes].astype(np.float64) / temperature
    scores -= scores.mean(axis=1, keepdims=True)
    shift = np.average(scores, axis=0, weights=weights)
    features = images.features.astype(np.float64)
    features /= np.linalg.norm(features, axis=1, keepdims=True).clip(1e-12)
    mean = np.average(features, axis=0, weights=weights)
    # The head lies in the span of the images, which is often far smaller than the features' width.
    _, lengths, axes = np.linalg.svd((features - mean) * bool(penalty), full_matrices=False)
    axes = axes[lengths > 1e-6] / max(np.linalg.norm(lengths) / np.sqrt(len(images)), 1e-6)

    truth = np.searchsorted(classes, images.labels)
    scale, own_bias, head = _regress(
        scores - shift, (features - mean) @ axes.T, truth, weights, penalty or 0
    )
    weight, bias = np.zeros((count, len(mean))), np.zeros(count)
    weight[classes] = head.T @ axes
    bias[classes] = own_bias - scale * shift - weight[classes] @ mean
    arrays = {"scale": np.array(scale / temperature), "bias": bias}
    return Refit(arrays | ({"weight": weight} if penalty else {}))


def _regress(
    scores: Floats, inputs: Floats, truth: Indices, weights: Floats, penalty: float
) -> tuple[float, Floats, Floats]:
    """The scale, bias and head for which scale × scores + bias + inputs × head fits best."""
    count, classes = scores.shape
    smoothing = 2 / (count + 2)  # as in Platt scaling: a few right answers give no certainty
    targets = np.eye(classes)[truth] * (1 - smoothing) + smoothing / classes
    penalties = np.repeat([_MILD_PENALTY, penalty], [1 + classes, inputs.shape[1] * classes])
    start = np.eye(1, len(penalties))[0]

    def unpack(flat: Floats) -> tuple[float, Floats, Floats]:
        return float(flat[0]), flat[1 : 1 + classes], flat[1 + classes :].reshape(-1, classes)

    def loss_and_gradient(flat: Floats) -> tuple[float, Floats]:
        scale, bias, head = unpack(flat)
        logs = log_softmax(scale * scores + bias + inputs @ head, axis=1)
        errors = (np.exp(logs) - targets) * weights[:, None]
        gradient = np.r_[(errors * scores).sum(), errors.sum(axis=0), (inputs.T @ errors).ravel()]
        loss = -weights @ (targets * logs).sum(axis=1) + penalties @ (flat - start) ** 2 / 2
        return loss, gradient + penalties * (flat - start)

    bounds = [(_LEAST_SCALE, None), *[(None, None)] * (len(start) - 1)]
    return unpack(minimize(loss_and_gradient, start, jac=True, bounds=bounds, tol=1e-6).x)
