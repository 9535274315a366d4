"""The report's numbers, from the sums in `sums`."""

import math
from typing import Any

import numpy as np

from fedcausal_app.arrays import Arrays, select
from fedcausal_app.diagnostics.sums import DISTANCE_EDGES, TEMPERATURES, Floats

_FAMILIAR_SHARE = 0.99
_AXES = 16
_Z_ONE_SIDED = 1.644854


def is_guessing(counts: Floats, hits: Floats) -> bool:
    """Whether guessing would reach this balanced accuracy on so many images, one time in twenty."""
    chance, present = 1 / len(counts), counts > 0
    deviation = math.sqrt(chance * (1 - chance) * np.sum(1 / counts[present])) / present.sum()
    return bool(np.mean(hits[present] / counts[present]) <= chance + _Z_ONE_SIDED * deviation)


def calibrated_images(sums: Arrays) -> int:
    """How many images are in the sums that a temperature is fitted to."""
    return round(float(sums["reliability"][0, :, 0].sum()))


def best_temperature(sums: Arrays) -> int:
    """A position in `TEMPERATURES`. As Platt did, it doubts labels a little, so that a perfect
    score on few images does not make the model certain."""
    doubt = 2 / (calibrated_images(sums) + 2)
    losses = sums["losses"] @ [1 - doubt, doubt]
    return int(np.lexsort((np.abs(np.log(TEMPERATURES)), losses.round(9)))[0])


def main_axes(moments: Floats, classes: int) -> Arrays:
    """From the sketches' second moments, whose last row is that of a feature that is 1."""
    count = moments[-1, -1]
    mean = moments[-1, :-1] / count
    _, axes = np.linalg.eigh(moments[:-1, :-1] / count - np.outer(mean, mean))
    kept = max(min(max(_AXES, classes), len(mean) // 2, round(count) // 4), 1)
    return {
        "mean": mean.astype(np.float32),
        "axes": np.array(axes[:, -kept:].T, np.float32, order="C"),
    }


def familiar_limit(distances: Floats) -> float:
    position = np.searchsorted(np.cumsum(distances), _FAMILIAR_SHARE * distances.sum() - 1e-9)
    return float(DISTANCE_EDGES[min(position, len(DISTANCE_EDGES) - 1)])


def fisher_score(moments: Arrays) -> float | None:
    """Variance between classes over variance within, as a mean over the features that vary."""
    counts, sums = moments["counts"][:, None], moments["sums"]
    explained = (sums**2 / counts.clip(1e-9)).sum(axis=0)
    between = explained - sums.sum(axis=0) ** 2 / max(counts.sum(), 1)
    within = moments["squares"] - explained
    varies = within > 1e-9 * moments["squares"] + 1e-30
    return float((between[varies] / within[varies]).mean()) if varies.any() else None


def redundancy(pairs: Floats) -> float | None:
    """FedUni's R: the mean absolute correlation between the features that vary."""
    moments = pairs / max(pairs[-1, -1], 1)
    covariance = moments[:-1, :-1] - np.outer(moments[-1, :-1], moments[-1, :-1])
    varies = covariance.diagonal() > 1e-9 * moments.diagonal()[:-1] + 1e-30
    covariance = covariance[varies][:, varies]
    spread = np.sqrt(covariance.diagonal())
    return float(np.abs(covariance / np.outer(spread, spread)).mean()) if varies.any() else None


def roc_curve(odds: Floats) -> dict[str, Any] | None:
    """Of one class against the rest, at the thresholds where a rate changes."""
    if not odds.sum(axis=1).all():
        return None
    steps = np.pad(odds[:, ::-1][:, odds.sum(axis=0)[::-1] > 0], [(0, 0), (1, 0)])
    true, false = steps.cumsum(axis=1) / steps.sum(axis=1, keepdims=True)
    return {"false": false.round(5).tolist(), "true": true.round(5).tolist()}


def reliability(bins: Floats) -> dict[str, Any]:
    counts, confidence, right = bins[bins[:, 0] > 1e-9].T
    return {
        "confidence": (confidence / counts).tolist(),
        "accuracy": (right / counts).tolist(),
        "count": counts.round().astype(int).tolist(),
        "error": float(np.abs(confidence - right).sum() / max(counts.sum(), 1)),
    }


def summarise(sums: Arrays, raw: int, calibrated: int) -> dict[str, Any]:
    """One group of images. `raw` and `calibrated` are positions among its temperatures."""
    found: dict[str, Any] = {
        key: sums[key].round().astype(int).tolist()
        for key in ("scored", "counts", "hits", "claimed", "confusion")
        if key in sums
    }
    found["raw"], found["calibrated"] = (
        reliability(sums["reliability"][i]) for i in (raw, calibrated)
    )
    if "odds" in sums:
        found["roc"] = list(map(roc_curve, sums["odds"]))
    for key in ("shortcut", "unfamiliar"):  # each is (how many, of how many)
        if key in sums and sums[key][1]:
            found[key] = float(sums[key][0] / sums[key][1])
    parts = {part: select(sums, part) for part in ("features", "kept", "inactive")}
    found["fisher"] = {part: fisher_score(moments) for part, moments in parts.items() if moments}
    if "pairs" in sums:
        found["redundancy"] = redundancy(sums["pairs"])
    return found


def overlap(masks: Floats) -> Floats:
    """The cosine between each two sites' mean masks."""
    unit = masks / np.linalg.norm(masks, axis=1, keepdims=True).clip(1e-30)
    return np.asarray(unit @ unit.T)
