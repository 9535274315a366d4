"""What a run learns of its sites before it plans, and which interventions that rules out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.methods import vetoes

Probe = Callable[[Sequence[str], float], Arrays]  # families and a strength, to totals over sites

_PROBED, _LEAST_PROBED = 128, 16  # images: over all sites, and at each
# Images have an upright if turning them moves their mean feature by this share of its variance.
_UPRIGHT = 0.25


@dataclass(frozen=True)
class Survey:
    """Facts about a run's sites, all of them totals. `None` is one that is not known yet."""

    is_deployed: bool = False
    sources: int | None = None
    training_images: int | None = None  # of all sources
    devices: frozenset[str] = frozenset()  # the kinds that the sources train on, such as `cpu`
    scales: tuple[tuple[float, ...], ...] = ()  # of deep images, if deployed targets need them
    encoder_flops: float | None = None  # for one image
    strengths: dict[str, float] | None = None  # of the families that the label survives
    encoder: str | None = None  # the backbone that those two were measured on
    start: dict[str, Any] = field(default_factory=dict)  # the settings of `start-from`'s model
    new_classes: tuple[str, ...] = ()  # that this model lacks
    task: str | None = None  # that the sites' data is of
    features: str = ""  # the backbone's name, if their files hold features


def images_to_probe(sources: int) -> int:
    """How many validation images each of so many sources tries the families on."""
    return max(math.ceil(_PROBED / sources), _LEAST_PROBED)


def surviving_strengths(families: Sequence[str], probe: Probe) -> dict[str, float]:
    """Each family at full strength, or else at half, unless that too destroys the label.

    Empty if the frozen encoder sees too little of the label to show what is safe.
    """
    strengths: dict[str, float] = {}
    for strength in (1.0, 0.5):
        untried = [name for name in families if name not in strengths]
        if not (untried := [name for name in untried if strength == 1 or name != "mirror"]):
            break
        sums = probe(untried, strength)
        before, *after = vetoes.mean_correlations(sums)
        if before.mean() < vetoes.LEAST_CORRELATION:
            return {}
        shifts = sums["shift"] / sums["sites"]
        for name, correlations, shift in zip(untried, after, shifts, strict=True):
            upends = name == "rotation" and strength == 1 and shift > _UPRIGHT
            if vetoes.label_survives(before, correlations) and not upends:
                strengths[name] = strength
    return {name: strengths[name] for name in families if name in strengths}
