"""Fit a multi-label model to a new site: each finding as a model of two classes would be."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.special import log_expit, logit

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.common.events import listening, tell
from fedcausal_app.common.names import counted, some_of
from fedcausal_app.datasets.types import UNKNOWN, Indices
from fedcausal_app.errors import InputError
from fedcausal_app.evaluation.multi_label import log_of_absence
from fedcausal_app.inference.goals import Goals, number_of, positives_needed
from fedcausal_app.inference.labelled_images import LabelledOutputs
from fedcausal_app.inference.model_spec import ModelSpec
from fedcausal_app.inference.recalibration import LEAST_TO_FIT, fit_site, references_among
from fedcausal_app.inference.site_fit import FindingFit, SiteFit, SiteSummary
from fedcausal_app.models.refit import Refit
from fedcausal_app.settings.values import split_commas

_SIDES = ("absent", "present")


def shares_by_finding(goals: Goals, findings: Sequence[str]) -> dict[int, float]:
    """The prevalence that the site expects, of those findings for which it gives one."""
    if goals.coverage:
        raise InputError("A multi-label model gives no sets. Leave out --coverage.")
    given = {number_of(name, findings): share for name, share in (goals.shares or {}).items()}
    whole = 100 if max(given.values(), default=0) > 1 else 1
    if max(given.values(), default=0) > whole:
        raise InputError("A finding's share is from 0 to 1, or in percent. Correct --shares.")
    return {number: share / whole for number, share in given.items()}


def promised_findings(
    goals: Goals, findings: Sequence[str], labels: Indices, units: Indices
) -> list[int]:
    """Those that `--positive` names, or else all that have enough positives for the promise."""
    if not goals.sensitivity:
        return []
    is_named = goals.positive and goals.positive.lower() != "all"
    wanted = [number_of(n, findings) for n in split_commas(goals.positive)] if is_named else []
    needed = positives_needed(goals.sensitivity, goals.confidence)
    enough = [
        number
        for number, column in enumerate(labels.T)
        if len(set(units[column == 1])) >= needed and np.sum(column != UNKNOWN) >= LEAST_TO_FIT
    ]
    if not enough or set(wanted) - set(enough):
        lacking = some_of(findings[n] for n in wanted or range(len(findings)) if n not in enough)
        raise InputError(
            f"A sensitivity of {goals.sensitivity:g} with confidence {goals.confidence:g} needs "
            f"{counted(needed, 'patient or distinct image', 'patients or distinct images')} with "
            f"a finding, which these lack: {lacking}. Label more, or lower --sensitivity or "
            "--confidence."
        )
    return wanted or enough


def fit_findings(images: LabelledOutputs, spec: ModelSpec, goals: Goals) -> SiteFit:
    """Correct each finding's scores, and set its threshold."""
    shares = shares_by_finding(goals, spec.classes)
    promised = promised_findings(goals, spec.classes, images.labels, images.units)
    arrays, fits = [], []
    for number in range(len(spec.classes)):
        own: dict[str, Any] = {"shares": None, "positive": None, "sensitivity": None}
        if number in shares:
            own |= {"shares": dict(zip(_SIDES, (1 - shares[number], shares[number]), strict=True))}
        if number in promised:
            own |= {"positive": _SIDES[1], "sensitivity": goals.sensitivity}
        its_arrays, fit = _fit_one(images, number, spec, goals.model_copy(update=own))
        arrays.append(its_arrays)
        fits.append(fit)
    labelled = int(images.has_label.sum())
    if labelled and (kept := [fit.name for fit in fits if not fit.labelled]):
        tell("warning", f"Too few labels are of {some_of(kept)} to learn from. Label some more.")
    summary = SiteSummary(
        images=labelled,
        unlabelled=len(images) - labelled,
        fitted_on=labelled,
        shares=list(shares.values()),
        has_head=True,
        positive=None,
        sensitivity=goals.sensitivity,
        confidence=goals.confidence if goals.sensitivity else None,
        threshold=None,
        threshold_set_on=0,
        coverage=None,
        least_plausible=None,
        sets_sized_on=0,
        findings=fits,
    )
    refit = Refit({key: np.stack([each[key] for each in arrays]) for key in arrays[0]})
    return SiteFit(summary, refit, references_among(images, np.random.default_rng(goals.seed)))


def _fit_one(
    images: LabelledOutputs, number: int, spec: ModelSpec, goals: Goals
) -> tuple[Arrays, FindingFit]:
    """One finding's row of the `Refit`, and its threshold."""
    labels, logs = images.labels[:, number], images.log_probabilities[:, number]
    has_enough = np.sum(labels != UNKNOWN) >= LEAST_TO_FIT and {0, 1} <= set(labels.tolist())
    if not (has_enough or goals.sensitivity):
        labels = np.full_like(labels, UNKNOWN)
    pairs = np.stack([log_of_absence(logs), logs], axis=1).astype(np.float32)
    binary = replace(images, log_probabilities=pairs, labels=labels)
    with listening(lambda event: None):  # its warnings would not name the finding
        site = fit_site(binary, _SIDES, spec.temperature, goals, measures_gain=False)
    fitted, summary = site.refit.arrays, site.summary
    absent, present = summary.prevalence_offsets
    offset, unfitted = present - absent, 0.0
    if spec.prevalence and not (has_enough or goals.shares):
        offset = unfitted = logit(spec.prevalence[number])
    even = 0.0
    if summary.threshold is not None:
        even = float(spec.task.logits(torch.tensor(summary.threshold, dtype=torch.float64)))
    weight = fitted.get("weight", np.zeros((2, images.features.shape[1])))
    arrays = {"scale": fitted["scale"], "weight": weight[1] - weight[0]}
    arrays["bias"] = fitted["bias"][1] - fitted["bias"][0] + unfitted
    return arrays, FindingFit(
        name=spec.classes[number],
        labelled=summary.images,
        threshold=log_expit(even + offset),
        threshold_set_on=summary.threshold_set_on,
    )
