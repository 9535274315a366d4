"""Fit a model to a new site's labelled images.

Some refit a temperature and a bias, and a head where cross-validation shows a gain. Others are held
out, to set the threshold and to size the conformal sets.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax, logsumexp

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.common.events import tell
from fedcausal_app.common.names import counted, some_of
from fedcausal_app.datasets.types import Indices
from fedcausal_app.diagnostics.features import fit_flag_to_site
from fedcausal_app.diagnostics.sums import Floats
from fedcausal_app.errors import InputError
from fedcausal_app.inference.goals import (
    Goals,
    conformal_limit,
    images_needed,
    positives_needed,
    sensitive_threshold,
)
from fedcausal_app.inference.labelled_images import LabelledOutputs, one_of_each
from fedcausal_app.inference.site_fit import SiteFit, SiteSummary
from fedcausal_app.models.calibration import sketch
from fedcausal_app.models.refit import Refit

_LEAST_IMAGES = 10
_MOST_IMAGES = 5000
_LEAST_FOR_THE_FLAG = 20
_MOST_REFERENCES = 500
_LEAST_IN_A_CLASS = 2  # patients or images
_FOLDS = 5
_PENALTIES = (0.1, 0.01)  # on the head, whose inputs have a mean square length of 1
_MILD_PENALTY = 0.1  # on the scale and the bias, for data that they would separate
_LEAST_SCALE = 0.01
_LEAST_GAIN = 0.02  # in the cross-validated loss, as a share


class Holdout(NamedTuple):
    """The positions of the images that fit the scores, set the threshold, and size the sets."""

    fit: Indices
    threshold: Indices
    sets: Indices


def check_count(images: int) -> None:
    """Raise `InputError` for too few or too many labelled images."""
    if not _LEAST_IMAGES <= images <= _MOST_IMAGES:
        raise InputError(
            f"Calibrating takes {_LEAST_IMAGES} to {_MOST_IMAGES:,} labelled images, and there are "
            f"{images:,}. About 100 are a good start."
        )


def assign_roles(labels: Indices, units: Indices, goals: Goals, positive: int | None) -> Holdout:
    """Hold out what the promises need, with one image of each unit. Raises if there are too few."""
    rng, none = np.random.default_rng(goals.seed), np.empty(0, np.int64)
    check_count(len(labels))
    kind = ("image", "images")
    if len(set(units)) < len(units):
        kind = ("patient or distinct image", "patients or distinct images")
    sets = threshold = none
    if goals.coverage:
        each, needed = one_of_each(units, rng), images_needed(goals.coverage)
        if len(each) < needed:
            raise InputError(
                f"A coverage of {goals.coverage:g} needs {counted(needed, *kind)}, and there "
                f"are {len(each)}. Label {needed - len(each)} more, or ask for less."
            )
        sets = each[: max(needed, len(each) // 2)]
    if goals.sensitivity:
        positives = np.flatnonzero(labels == positive)
        each = positives[one_of_each(units[positives], rng)]
        needed = positives_needed(goals.sensitivity, goals.confidence)
        if len(each) < needed:
            raise InputError(
                f"A sensitivity of {goals.sensitivity:g} with confidence {goals.confidence:g} "
                f"needs {counted(needed, *kind)} of {goals.positive!r}, and there are {len(each)}. "
                f"Label {needed - len(each)} more, or lower --sensitivity or --confidence."
            )
        is_held = np.isin(units[each], units[sets])  # these cost the fit nothing more
        count = max(needed, len(each) // 2, int(is_held.sum()))
        threshold = each[np.argsort(~is_held, kind="stable")[:count]]
    fit = np.flatnonzero(~np.isin(units, units[np.r_[sets, threshold]]))
    return Holdout(fit, threshold, sets)


def fit_site(
    images: LabelledOutputs, classes: Sequence[str], temperature: float, goals: Goals
) -> SiteFit:
    """Fit the scores, and set the threshold and the sets on images that had no part in that."""
    positive, rng = goals.positive_among(classes), np.random.default_rng(goals.seed)
    roles = assign_roles(images.labels, images.units, goals, positive)
    fitting = images.take(roles.fit)
    fitted = _fitted_classes(fitting)
    if len(fitted) < 2 and not (goals.sensitivity or goals.coverage):
        raise InputError(
            f"Calibrating needs two classes with {_LEAST_IN_A_CLASS} patients or images each. "
            "Label some of another class."
        )
    if len(fitted) < 2:
        tell("note", "The scores stay as they are: too few images are left to fit them to.")
    elif others := [name for number, name in enumerate(classes) if number not in fitted]:
        tell("warning", f"There are too few images to fit {some_of(others)}. Label some more.")
    refit = _fit_scores(fitting, temperature, rng)

    even = corrected(refit, images).numpy()
    of_truth = even[np.arange(len(images)), images.labels]
    # With one class among the labels, they are no sample of the site's shares.
    is_sample = len(set(images.labels)) > 1
    offsets = _fit_prevalence(even, images.labels) if is_sample else np.zeros(len(classes))
    refit = Refit(refit.arrays | {"bias": refit.arrays["bias"] + offsets})
    threshold = limit = None
    if goals.sensitivity:
        scores = of_truth[roles.threshold]
        threshold = sensitive_threshold(scores, goals.sensitivity, goals.confidence)
    if goals.coverage:
        limit = conformal_limit(of_truth[roles.sets], goals.coverage)
    summary = SiteSummary(
        images=len(images),
        fitted_on=len(fitting) if len(fitted) > 1 else 0,
        has_head="weight" in refit.arrays,
        positive=None if positive is None else classes[positive],
        sensitivity=goals.sensitivity,
        confidence=goals.confidence if goals.sensitivity else None,
        threshold=threshold,
        threshold_set_on=len(roles.threshold),
        coverage=goals.coverage,
        least_plausible=limit,
        sets_sized_on=len(roles.sets),
        prevalence_offsets=offsets.tolist(),
    )
    references = images.features[one_of_each(images.units, rng)[:_MOST_REFERENCES]]
    return SiteFit(summary, refit, sketch(torch.from_numpy(references)).numpy())


def familiar_at_site(site: SiteFit) -> Arrays:
    """The flag for unfamiliar images, fitted to the site's own. Empty if they are too few."""
    is_enough = len(site.references) >= _LEAST_FOR_THE_FLAG
    return fit_flag_to_site(torch.from_numpy(site.references)) if is_enough else {}


def _fitted_classes(images: LabelledOutputs) -> Indices:
    """The classes that have enough patients or images to be fitted."""
    pairs = np.unique(np.stack([images.labels, images.units]), axis=1)
    return np.flatnonzero(np.bincount(pairs[0]) >= _LEAST_IN_A_CLASS)


def _fit_scores(images: LabelledOutputs, temperature: float, rng: np.random.Generator) -> Refit:
    """The best correction. It changes the head only if cross-validation shows a gain."""
    units = np.unique(images.units, return_inverse=True)[1]
    # Dealt class by class, so that every fold has its share of each.
    classes = images.labels[np.unique(units, return_index=True)[1]]
    folds = (np.lexsort((rng.random(len(classes)), classes)).argsort() % _FOLDS)[units]
    plain, *losses = (
        _cross_validated_loss(images, temperature, penalty, folds)
        for penalty in (None, *_PENALTIES)
    )
    is_gain = min(losses) < (1 - _LEAST_GAIN) * plain
    return _fit(images, temperature, _PENALTIES[int(np.argmin(losses))] if is_gain else None)


def corrected(refit: Refit, images: LabelledOutputs) -> torch.Tensor:
    """The images' log-probabilities under a correction."""
    outputs = map(torch.from_numpy, (images.log_probabilities, images.features))
    return refit(*outputs).log_softmax(dim=1)


def _fit_prevalence(even: NDArray[np.float32], labels: Indices) -> Floats:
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


def _cross_validated_loss(
    images: LabelledOutputs, temperature: float, penalty: float | None, folds: Indices
) -> float:
    losses = np.zeros(len(images))
    for fold in np.unique(folds):
        left_out = images.take(folds == fold)
        logs = corrected(_fit(images.take(folds != fold), temperature, penalty), left_out).numpy()
        losses[folds == fold] = -logs[np.arange(len(logs)), left_out.labels]
    is_scored = np.isin(images.labels, _fitted_classes(images))
    return float(losses[is_scored] @ _inverse_frequency(images.labels[is_scored]))


def _inverse_frequency(labels: Indices) -> Floats:
    """Weights that give each class the same share, and whose mean is 1."""
    weights = 1 / np.bincount(labels)[labels]
    return np.asarray(weights / weights.mean() if len(labels) else weights)


def _fit(images: LabelledOutputs, temperature: float, penalty: float | None) -> Refit:
    """A penalised logistic regression among the classes that occur. The others keep their place."""
    count, classes = images.log_probabilities.shape[1], _fitted_classes(images)
    if len(classes) < 2:
        return Refit({"scale": np.array(1 / temperature), "bias": np.zeros(count)})
    images = images.take(np.isin(images.labels, classes))
    weights = _inverse_frequency(images.labels)

    scores = images.log_probabilities[:, classes].astype(np.float64) / temperature
    scores -= scores.mean(axis=1, keepdims=True)
    shift = np.average(scores, axis=0, weights=weights)
    features = images.features.astype(np.float64)
    features /= np.linalg.norm(features, axis=1, keepdims=True).clip(1e-12)
    mean = np.average(features, axis=0, weights=weights)
    # The head lies in the span of the images, which is often far smaller than the features' width.
    spanned = features - mean if penalty else np.zeros_like(features)
    _, lengths, axes = np.linalg.svd(spanned, full_matrices=False)
    axes = axes[lengths > 1e-6] / max(np.linalg.norm(lengths) / np.sqrt(len(images)), 1e-6)

    truth = np.searchsorted(classes, images.labels)
    scale, fitted_bias, head = _regress(
        scores - shift, (features - mean) @ axes.T, truth, weights, penalty or 0
    )
    weight, bias = np.zeros((count, len(mean))), np.zeros(count)
    weight[classes] = head.T @ axes
    bias[classes] = fitted_bias - scale * shift - weight[classes] @ mean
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
