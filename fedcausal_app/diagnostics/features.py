"""The analyses that need features, which reveal more of the images than predictions do.

The Fisher score, the redundancy and the overlap of masks describe the features. Two more are fitted
to half of the sources' validation images, and checked on the other half:

- The flag for unfamiliar images is a limit on the PCA residual. `Calibration` holds and applies it.
- Linear probes are ridge regressions from each latent variable to the class, and to the site.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from fedcausal_app.common.arrays import Arrays, select
from fedcausal_app.datasets.types import Indices
from fedcausal_app.diagnostics.sums import Floats, by_class, histogram
from fedcausal_app.methods.closed_form import ridge
from fedcausal_app.methods.symmetric import fold, unfold
from fedcausal_app.models.calibration import IMAGES_FOR_AN_AXIS, IS_ABSOLUTE, Calibration, sketch
from fedcausal_app.models.classifier import to_arrays

_PARTS = ("features", "kept", "inactive")
_MOST_CORRELATED = 256  # features
_DISTANCE_EDGES = 2.0 ** np.linspace(-16, 12, 449)
_FAMILIAR_SHARE = 0.99
_AXES = 16
_FOLDS = 5  # of the limit at a new site
LATENTS = {"s": "s, content", "z": "z, style", "c": "c, concept"}  # and their names in a report
_PROBE_PENALTY = 0.1


def class_moments(parts: Mapping[str, Tensor], labels: Indices, classes: int) -> Arrays:
    """A site's sums for the Fisher score, of all features and of those a mask keeps or drops."""
    sums = {}
    for name in _PARTS:
        if name in parts:
            values = parts[name].numpy()
            sums[f"{name}/counts"] = np.bincount(labels, minlength=classes)
            sums[f"{name}/sums"] = by_class(values, labels, classes)
            sums[f"{name}/squares"] = np.square(values, dtype=np.float64).sum(axis=0)
    return sums


def redundancy_sums(parts: Mapping[str, Tensor]) -> Arrays:
    """A site's sums for the redundancy (`pairs`) and, if the model has one, of its `mask`.

    `pairs` are the second moments of evenly spaced features, and of a last feature that is 1.
    """
    values = parts.get("kept", parts["features"]).numpy()
    subset = values[:, :: math.ceil(values.shape[1] / _MOST_CORRELATED)].astype(np.float64)
    padded = np.pad(subset, [(0, 0), (0, 1)], constant_values=1)
    sums = {"pairs": padded.T @ padded}
    if "mask" in parts:
        sums["mask"] = parts["mask"].sum(dim=0).numpy()
    return sums


def summarise_features(sums: Arrays) -> dict[str, Any]:
    """The `fisher` score of each part and the `redundancy`, as far as the sums allow."""
    fisher = {part: _fisher_score(moments) for part in _PARTS if (moments := select(sums, part))}
    if "pairs" in sums:
        return {"fisher": fisher, "redundancy": _redundancy(sums["pairs"])}
    return {"fisher": fisher}


def _fisher_score(moments: Arrays) -> float | None:
    """Variance between classes over variance within, as a mean over the features that vary."""
    counts, sums = moments["counts"][:, None], moments["sums"]
    explained = (sums**2 / counts.clip(1e-9)).sum(axis=0)
    between = explained - sums.sum(axis=0) ** 2 / max(counts.sum(), 1)
    within = moments["squares"] - explained
    varies = within > 1e-9 * moments["squares"] + 1e-30
    return float((between[varies] / within[varies]).mean()) if varies.any() else None


def _redundancy(pairs: Floats) -> float | None:
    """FedUni's R: the mean absolute correlation between the features that vary."""
    moments = pairs / max(pairs[-1, -1], 1)
    covariance = moments[:-1, :-1] - np.outer(moments[-1, :-1], moments[-1, :-1])
    varies = covariance.diagonal() > 1e-9 * moments.diagonal()[:-1] + 1e-30
    covariance = covariance[varies][:, varies]
    spread = np.sqrt(covariance.diagonal())
    return float(np.abs(covariance / np.outer(spread, spread)).mean()) if varies.any() else None


def mask_overlap(masks: Arrays) -> dict[str, Any]:
    """The sites' `names`, and the `cosines` between each two of their summed masks."""
    stacked = np.stack(list(masks.values()))
    unit = stacked / np.linalg.norm(stacked, axis=1, keepdims=True).clip(1e-30)
    return {"names": list(masks), "cosines": (unit @ unit.T).tolist()}


def pca_sums(features: Tensor, labels: Indices, classes: int) -> Arrays:
    """A site's class counts, and the second moments of its features with a last one that is 1."""
    padded = pad(sketch(features), (0, 1), value=1)
    counts = np.bincount(labels, minlength=classes)
    return {"unit/counts": counts, "unit/moments": fold(padded.T @ padded).numpy()}


def fit_axes(sums: Arrays) -> Arrays:
    """The `mean` and the principal `axes` of the features, from the total of `pca_sums`."""
    moments = unfold(sums["unit/moments"]).numpy()
    count = moments[-1, -1]
    mean = moments[-1, :-1] / count
    _, axes = np.linalg.eigh(moments[:-1, :-1] / count - np.outer(mean, mean))
    wanted = max(_AXES, len(sums["unit/counts"]))
    kept = max(min(wanted, len(mean) // 2, round(count) // IMAGES_FOR_AN_AXIS), 1)
    principal = np.array(axes[:, -kept:].T, np.float32, order="C")
    return {
        "mean": mean.astype(np.float32),
        "axes": principal,
        IS_ABSOLUTE: np.ones((), np.float32),
    }


def distance_histogram(features: Tensor, axes: Arrays, least: int) -> Floats:
    """A site's histogram of its images' distances from the axes that `fit_axes` gave."""
    return histogram(Calibration(familiar=axes).distance(features).numpy(), _DISTANCE_EDGES, least)


def fit_limit(distances: Floats) -> Floats:
    """The distance within which 99% of the images lie, from the total of their histograms."""
    position = np.searchsorted(np.cumsum(distances), _FAMILIAR_SHARE * distances.sum() - 1e-9)
    return np.asarray(_DISTANCE_EDGES[min(position, len(_DISTANCE_EDGES) - 1)], np.float32)


def fit_flag_to_site(features: Tensor) -> Arrays:
    """The flag, from one site's own images. The limit is cross-validated."""

    def axes_of(rows: Tensor) -> Arrays:
        return fit_axes(pca_sums(rows, np.zeros(len(rows), np.int64), 1))

    folds = torch.arange(len(features)) % _FOLDS
    distances = sum(
        distance_histogram(features[folds == number], axes_of(features[folds != number]), 1)
        for number in range(_FOLDS)
    )
    return axes_of(features) | {"limit": fit_limit(np.asarray(distances))}


def probe_sums(parts: Mapping[str, Tensor], labels: Indices, classes: int) -> Arrays:
    """A site's sums for a regression from each latent variable to the class."""
    targets = one_hot(torch.from_numpy(labels), classes).float()
    sums: dict[str, Tensor] = {}
    for name in LATENTS:
        if name in parts:
            inputs = pad(parts[name], (0, 1), value=1)
            sums |= {f"{name}/zz": fold(inputs.T @ inputs), f"{name}/zy": inputs.T @ targets}
    return to_arrays(sums)


def site_labels(domains: Mapping[str, str]) -> dict[str, int]:
    """What the site probe predicts: each source's domain, or the source if all share one."""
    names = sorted(set(domains.values()))
    if len(names) == 1:
        return {site: number for number, site in enumerate(domains)}
    return {site: names.index(domain) for site, domain in domains.items()}


def fit_probes(
    fits: dict[str, Arrays], total: Arrays, labels: dict[str, int], is_pooled: bool
) -> Arrays:
    """The probes' weights, as `class/LATENT` and `site/LATENT`.

    `fits` has each source's sums. With `is_pooled` the server knows only their `total`, and there
    is no site probe.
    """
    heads = {}
    count = max(labels.values()) + 1
    for name in [name for name in LATENTS if f"{name}/zz" in total]:
        targets = {"class": total[f"{name}/zy"]}
        if count > 1 and not is_pooled:
            # The inputs end with a 1, so the last row of their moments is their sum.
            summed = np.stack([unfold(sums[f"{name}/zz"])[-1].numpy() for sums in fits.values()])
            targets["site"] = summed.T @ np.eye(count)[list(labels.values())]
        for kind, zy in targets.items():
            head = ridge({"zz": total[f"{name}/zz"], "zy": zy}, _PROBE_PENALTY)
            heads[f"{kind}/{name}"] = head.numpy()
    return heads


def probe_hits(parts: Mapping[str, Tensor], labels: Indices, site: int, heads: Arrays) -> Arrays:
    """For each probe, how many of a site's images it gets right, and of how many."""
    sums = {}
    for kind, truth in (("class", labels), ("site", site)):
        for name, head in select(heads, kind).items():
            guesses = (pad(parts[name], (0, 1), value=1).numpy() @ head.T).argmax(axis=1)
            sums[f"{kind}/{name}"] = np.array([(guesses == truth).sum(), len(labels)])
    return sums


def summarise_probes(
    hits: Arrays, fits: dict[str, Arrays], total: Arrays, labels: dict[str, int]
) -> dict[str, dict[str, float]]:
    """Each probe's accuracy, beside that of `guessing` the commonest class or site."""
    by_site = np.bincount(list(labels.values()), [f["unit/counts"].sum() for f in fits.values()])
    scores = {}
    for kind, sizes in (("class", total["unit/counts"]), ("site", by_site)):
        if counts := select(hits, kind):
            scores[kind] = {name: float(right / count) for name, (right, count) in counts.items()}
            scores[kind]["guessing"] = float(sizes.max() / sizes.sum())
    return scores
