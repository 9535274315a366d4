"""Fit a model to a new site's images, of which none, some or all have labels.

Most correct the scores. Some labelled ones are held out, to set the threshold and to size the
conformal sets.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import logsumexp

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.common.events import tell
from fedcausal_app.common.names import counted, some_of
from fedcausal_app.datasets.types import UNKNOWN, Indices
from fedcausal_app.diagnostics.features import fit_flag_to_site
from fedcausal_app.diagnostics.predictions import error_sums, is_guessing
from fedcausal_app.diagnostics.sums import Floats
from fedcausal_app.errors import InputError
from fedcausal_app.evaluation.intervals import Answers, estimate, mean_score
from fedcausal_app.evaluation.metrics import EFFECTIVE, LogProbabilities, effective_counts
from fedcausal_app.inference.goals import (
    Goals,
    conformal_limit,
    images_needed,
    positives_needed,
    sensitive_threshold,
)
from fedcausal_app.inference.labelled_images import (
    LabelledOutputs,
    one_of_each,
    units_by_class,
)
from fedcausal_app.inference.score_fit import fit_scores, shares_among
from fedcausal_app.inference.site_fit import Gain, SiteFit, SiteSummary
from fedcausal_app.models.calibration import sketch
from fedcausal_app.models.refit import Refit

LEAST_TO_FIT = 10
_MOST_IMAGES = 5000  # with labels
_LEAST_FOR_THE_FLAG = 20
_MOST_REFERENCES = 500
_LEAST_IN_A_CLASS = 2  # patients or images
_FOLDS = 5


class Holdout(NamedTuple):
    """The positions of the images that correct the scores, set the threshold, and size the sets."""

    fit: Indices
    threshold: Indices
    sets: Indices


def check_count(labelled: int, unlabelled: int) -> None:
    """Raise `InputError` for too few images, or too few or too many labels."""
    if labelled and not LEAST_TO_FIT <= labelled <= _MOST_IMAGES:
        raise InputError(
            f"Calibrating takes {LEAST_TO_FIT} to {_MOST_IMAGES:,} labelled images, or none, and "
            f"there are {labelled:,}. 30 are a good start, and `fedcausal label` asks for them."
        )
    if labelled + unlabelled < LEAST_TO_FIT:
        raise InputError(
            f"Calibrating needs {LEAST_TO_FIT} images, and there are {unlabelled}. About 200 "
            "are a good start."
        )


def assign_roles(labels: Indices, units: Indices, goals: Goals, positive: int | None) -> Holdout:
    """Hold out what the promises need, with one image of each unit. Raises if there are too few."""
    rng, none = np.random.default_rng(goals.seed), np.empty(0, np.int64)
    labelled = np.flatnonzero(labels != UNKNOWN)
    check_count(len(labelled), len(labels) - len(labelled))
    kind = ("labelled image", "labelled images")
    if len(set(units[labelled])) < len(labelled):
        kind = ("patient or distinct image", "patients or distinct images")
    sets = threshold = none
    if goals.coverage:
        each, needed = labelled[one_of_each(units[labelled], rng)], images_needed(goals.coverage)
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
    images: LabelledOutputs,
    classes: Sequence[str],
    temperature: float,
    goals: Goals,
    measures_gain: bool = True,
) -> SiteFit:
    """Fit the scores, and set the threshold and the sets on images that had no part in that."""
    positive, rng = goals.positive_among(classes), np.random.default_rng(goals.seed)
    roles = assign_roles(images.labels, images.units, goals, positive)
    fitting, shares = images.take(roles.fit), goals.shares_of(classes)
    refit = fit_scores(fitting, temperature, shares)
    if fitting.has_label.any() and (few := _with_few_labels(fitting, classes)):
        tell("warning", f"Too few labels are of {some_of(few)} to learn from. Label some more.")

    even, has_label = corrected(refit, images).numpy(), images.has_label
    of_truth = even[np.arange(len(images)), images.labels]
    offsets = np.zeros(len(classes))
    is_sample = len(set(images.labels[has_label])) > 1  # one class alone is no sample of the site
    if shares is not None:
        offsets = np.log(shares)
    elif is_sample:
        offsets = _fit_prevalence(even[has_label], images.labels[has_label])
    refit = Refit(refit.arrays | {"bias": refit.arrays["bias"] + offsets})
    threshold = limit = None
    if goals.sensitivity:
        scores = of_truth[roles.threshold]
        threshold = sensitive_threshold(scores, goals.sensitivity, goals.confidence)
    if goals.coverage:
        limit = conformal_limit(of_truth[roles.sets], goals.coverage)
    summary = SiteSummary(
        images=int(has_label.sum()),
        unlabelled=int(np.sum(~has_label)),
        fitted_on=int(fitting.has_label.sum()),
        shares=[] if shares is None else shares.tolist(),
        gain=_gain(images, roles, even, temperature, shares, rng)
        if is_sample and measures_gain
        else None,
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
    return SiteFit(summary, refit, references_among(images, rng))


def references_among(images: LabelledOutputs, rng: np.random.Generator) -> NDArray[np.float32]:
    """Sketches of independent images, for `monitor` to compare with."""
    references = images.features[one_of_each(images.units, rng)[:_MOST_REFERENCES]]
    return sketch(torch.from_numpy(references)).numpy()


def familiar_at_site(site: SiteFit) -> Arrays:
    """The flag for unfamiliar images, fitted to the site's own. Empty if they are too few."""
    is_enough = len(site.references) >= _LEAST_FOR_THE_FLAG
    return fit_flag_to_site(torch.from_numpy(site.references)) if is_enough else {}


def _with_few_labels(images: LabelledOutputs, classes: Sequence[str]) -> list[str]:
    patients = units_by_class(images.labels, images.units, len(classes))
    return [name for name, n in zip(classes, patients, strict=True) if n < _LEAST_IN_A_CLASS]


def corrected(refit: Refit, images: LabelledOutputs) -> torch.Tensor:
    """The images' log-probabilities under a correction."""
    outputs = map(torch.from_numpy, (images.log_probabilities, images.features))
    return refit(*outputs).log_softmax(dim=1)


def _fit_prevalence(even: NDArray[np.float32], labels: Indices) -> Floats:
    """Offsets for the log-probabilities, that make each class's mean probability its share."""
    shares = shares_among(labels, even.shape[1])

    def loss_and_gradient(offsets: Floats) -> tuple[float, Floats]:
        totals = logsumexp(even + offsets, axis=1, keepdims=True)
        mean = np.exp(even + offsets - totals).mean(axis=0)
        return float(totals.mean() - shares @ offsets), mean - shares

    return np.asarray(minimize(loss_and_gradient, np.log(shares), jac=True, method="L-BFGS-B").x)


def cross_validated(
    images: LabelledOutputs, temperature: float, shares: Floats | None, rng: np.random.Generator
) -> LogProbabilities:
    """Each labelled image's corrected scores, from a fit that saw no image of its patient."""
    labelled = images.take(images.has_label)
    units, firsts, numbers = np.unique(labelled.units, return_index=True, return_inverse=True)
    # Dealt class by class, so that every fold has its share of each.
    folds = np.lexsort((rng.random(len(units)), labelled.labels[firsts])).argsort() % _FOLDS
    logs = np.empty_like(labelled.log_probabilities)
    for fold in np.unique(folds):
        others = np.flatnonzero(~np.isin(images.units, units[folds == fold]))
        refit = fit_scores(images.take(rng.permutation(others)[:_MOST_IMAGES]), temperature, shares)
        logs[folds[numbers] == fold] = corrected(refit, labelled.take(folds[numbers] == fold))
    return logs


def _gain(
    images: LabelledOutputs,
    roles: Holdout,
    even: LogProbabilities,
    temperature: float,
    shares: Floats | None,
    rng: np.random.Generator,
) -> Gain:
    """The change in balanced accuracy, with each label judged by a fit that it had no part in."""
    logs, fitted = even.copy(), roles.fit[images.has_label[roles.fit]]
    logs[fitted] = cross_validated(images.take(roles.fit), temperature, shares, rng)
    known = images.take(images.has_label)
    before, after = (
        [[Answers(known.units, known.labels, each.argmax(axis=1) == known.labels)]]
        for each in (known.log_probabilities, logs[images.has_label])
    )
    # Resampling knows nothing of a class beyond its few labels, and the fit itself varies too.
    effective = effective_counts(known.labels, known.units)[EFFECTIVE["balanced_accuracy"]]
    change = estimate(after, is_balanced=True, minus=before, effective=effective)
    sums = error_sums(logs[images.has_label], known.labels, least=1)
    return Gain(
        before=mean_score(before, is_balanced=True),
        after=mean_score(after, is_balanced=True),
        low=change.low,
        high=change.high,
        beats_guessing=not is_guessing(sums["counts"], sums["hits"]),
    )
