"""Fit a model to a new site's labelled images: what is fitted, and which images fit what."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.common.events import tell
from fedcausal_app.common.names import some_of
from fedcausal_app.datasets.types import Indices
from fedcausal_app.diagnostics.familiarity import fit_to_site
from fedcausal_app.errors import InputError
from fedcausal_app.inference import guarantees
from fedcausal_app.inference.goals import Goals
from fedcausal_app.inference.labelled import Labelled, one_of_each
from fedcausal_app.inference.refitting import (
    LEAST_IN_A_CLASS,
    corrected,
    fit_prevalence,
    fit_scores,
    fitted_classes,
)
from fedcausal_app.inference.site_fit import SiteFit, SiteSummary
from fedcausal_app.models.calibration import sketch
from fedcausal_app.models.refit import Refit

LEAST_IMAGES = 10
MOST_IMAGES = 5000
_LEAST_FOR_THE_FLAG = 20
_MOST_REFERENCES = 500


@dataclass(frozen=True)
class Roles:
    """The positions of the images that fit the scores, set the threshold, and size the sets."""

    fit: Indices
    threshold: Indices
    sets: Indices


def check_count(images: int) -> None:
    """Raise `InputError` for too few or too many labelled images."""
    if not LEAST_IMAGES <= images <= MOST_IMAGES:
        raise InputError(
            f"Calibrating takes {LEAST_IMAGES} to {MOST_IMAGES:,} labelled images, and there are "
            f"{images:,}. About 100 are a good start."
        )


def assign_roles(labels: Indices, units: Indices, goals: Goals, positive: int | None) -> Roles:
    """Hold out what the promises need, with one image of each unit. Raises if there are too few."""
    rng, none = np.random.default_rng(goals.seed), np.empty(0, np.int64)
    check_count(len(labels))
    kind = "image(s)" if len(set(units)) == len(units) else "patient(s) or distinct image(s)"
    sets = threshold = none
    if goals.coverage:
        each, needed = one_of_each(units, rng), guarantees.images_needed(goals.coverage)
        if len(each) < needed:
            raise InputError(
                f"A coverage of {goals.coverage:g} needs {needed} {kind}, and there are "
                f"{len(each)}. Label {needed - len(each)} more, or ask for less."
            )
        sets = each[: max(needed, len(each) // 2)]
    if goals.sensitivity:
        positives = np.flatnonzero(labels == positive)
        each = positives[one_of_each(units[positives], rng)]
        needed = guarantees.positives_needed(goals.sensitivity, goals.confidence)
        if len(each) < needed:
            raise InputError(
                f"A sensitivity of {goals.sensitivity:g} with confidence {goals.confidence:g} "
                f"needs {needed} {kind} of {goals.positive!r}, and there are {len(each)}. Label "
                f"{needed - len(each)} more, or lower --sensitivity or --confidence."
            )
        is_held = np.isin(units[each], units[sets])  # these cost the fit nothing more
        count = max(needed, len(each) // 2, int(is_held.sum()))
        threshold = each[np.argsort(~is_held, kind="stable")[:count]]
    fit = np.flatnonzero(~np.isin(units, units[np.r_[sets, threshold]]))
    return Roles(fit, threshold, sets)


def fit_site(images: Labelled, classes: Sequence[str], temperature: float, goals: Goals) -> SiteFit:
    """Fit the scores, and set the threshold and the sets on images that had no part in that."""
    positive, rng = goals.positive_among(classes), np.random.default_rng(goals.seed)
    roles = assign_roles(images.labels, images.units, goals, positive)
    fitting = images.take(roles.fit)
    fitted = fitted_classes(fitting)
    if len(fitted) < 2 and not (goals.sensitivity or goals.coverage):
        raise InputError(
            f"Calibrating needs two classes with {LEAST_IN_A_CLASS} patients or images each. "
            "Label some of another class."
        )
    if len(fitted) < 2:
        tell("note", "The scores stay as they are: too few images are left to fit them to.")
    elif others := [name for number, name in enumerate(classes) if number not in fitted]:
        tell("warning", f"There are too few images to fit {some_of(others)}. Label some more.")
    refit = fit_scores(fitting, temperature, rng)

    even = corrected(refit, images).numpy()
    of_truth = even[np.arange(len(images)), images.labels]
    # With one class among the labels, they are no sample of the site's shares.
    offsets = (
        fit_prevalence(even, images.labels)
        if len(set(images.labels)) > 1
        else np.zeros(len(classes))
    )
    refit = Refit(refit.arrays | {"bias": refit.arrays["bias"] + offsets})
    threshold = limit = None
    if goals.sensitivity:
        scores = of_truth[roles.threshold]
        threshold = guarantees.sensitive_threshold(scores, goals.sensitivity, goals.confidence)
    if goals.coverage:
        limit = guarantees.conformal_limit(of_truth[roles.sets], goals.coverage)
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
    return fit_to_site(torch.from_numpy(site.references)) if is_enough else {}
