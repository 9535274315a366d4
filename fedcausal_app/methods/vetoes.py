"""Whether a change to the images plainly destroys their label, judged from totals over sites.

The measure is the point-biserial correlation between a head's score for a class and that class,
on validation images. A site's bias toward some classes has no part in it.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.datasets.types import UNKNOWN
from fedcausal_app.methods.rounds import Shapes
from fedcausal_app.tasks import Task

Correlations = NDArray[np.float64]  # one for each class

LEAST_CORRELATION = 0.2  # below it, the head sees too little to show what a change destroys
# A change may cost this share of the correlation, or else this much, which chance could cause.
_MEAN_LOSS, _CLASS_LOSS = (0.2, 0.15), (0.5, 0.3)


def correlation_sums(
    scores: Sequence[Tensor], labels: Tensor, least_images: int, task: Task
) -> dict[str, Tensor]:
    """A site's correlation for each set of `scores` and each class, and which classes it judged.

    It judges a class if `least_images` belong to it, and as many do not.
    """
    members = task.targets(labels, scores[0].shape[1])
    known = (labels != UNKNOWN).view(len(labels), -1).expand_as(members)
    counts, totals = members.sum(dim=0), known.sum(dim=0)
    is_judged = torch.minimum(counts, totals - counts) >= least_images

    def standardised(values: Tensor) -> Tensor:
        mean = (values * known).sum(dim=0) / totals.clamp(min=1)
        return normalize((values - mean) * known, dim=0)

    rows = [(standardised(each) * standardised(members)).sum(dim=0) for each in scores]
    return {"correlation": torch.stack(rows) * is_judged, "judges": is_judged.float()}


def correlation_shapes(sets: int, classes: int) -> Shapes:
    """The shapes of `correlation_sums`, for so many sets of scores."""
    return {"correlation": (sets, classes), "judges": (classes,)}


def mean_correlations(sums: Arrays) -> Correlations:
    """From the total of `correlation_sums`: a row for each set of scores, over judged classes."""
    is_judged = sums["judges"] > 1e-6
    if not is_judged.any():
        return np.zeros((len(sums["correlation"]), 1))
    return np.asarray(sums["correlation"][:, is_judged] / sums["judges"][is_judged], np.float64)


def _loses_half(before: Correlations, after: Correlations) -> NDArray[np.bool_]:
    share, chance = _CLASS_LOSS
    return np.asarray(before - after > np.maximum(share * before, chance))


def every_class_remains(before: Correlations, after: Correlations) -> bool:
    """Whether no class falls to what chance could give. Removing a shortcut can cost half."""
    return not (_loses_half(before, after) & (after < _CLASS_LOSS[1])).any()


def label_survives(before: Correlations, after: Correlations) -> bool:
    """Whether no class loses half of its correlation, and their mean at most a fifth."""
    share, chance = _MEAN_LOSS
    chance /= math.sqrt(max(len(before) - 1, 1))  # it averages out over the classes
    allowed = max(share * before.mean(), min(chance, before.mean() / 2))
    return (before - after).mean() <= allowed and not _loses_half(before, after).any()


def mean_shift(before: Tensor, after: Tensor) -> Tensor:
    """The squared move of the features' mean, less what chance gives, over their variance."""
    if len(before) < 2:
        return before.new_zeros(())
    moves = after - before
    shift = moves.mean(dim=0).square().sum() - moves.var(dim=0).sum() / len(moves)
    return shift / before.var(dim=0).sum().clamp(min=1e-3)
