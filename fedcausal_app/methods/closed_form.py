"""A linear head for all sites' features, by ridge regression on the totals of their sums."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from fedcausal_app.common.arrays import Arrays, total
from fedcausal_app.methods.rounds import Shapes
from fedcausal_app.methods.symmetric import fold, unfold
from fedcausal_app.models.causal import standardise

PENALTY = 3.0  # in units of the features' mean variance, so that it suits any encoder
MOST_SAMPLED = 512  # images of a site, for a head that only starts or probes a model
_MOST_FOLDS = 4


def head_inputs(views: Iterable[Tensor]) -> Tensor:
    """The mean of the views' standardised features, with a column of ones for the bias."""
    return pad(torch.stack([standardise(view) for view in views]).mean(dim=0), (0, 1), value=1)


def moments(inputs: Tensor, labels: Tensor, weights: Tensor, classes: int) -> dict[str, Tensor]:
    """A site's sums ZᵀWZ and ZᵀWY, where W holds the images' `weights`."""
    weighted = inputs.T * weights
    return {"zz": fold(weighted @ inputs), "zy": weighted @ one_hot(labels, classes).float()}


def moment_shapes(width: int, classes: int) -> Shapes:
    """The shapes of `moments`, for a backbone with `width` features."""
    return {"zz": ((width + 1) * (width + 2) // 2,), "zy": (width + 1, classes)}


def solve(sums: Arrays, penalty: float = PENALTY) -> Tensor:
    """The head for the total of `moments`, as (class, feature). Its last column is the bias."""
    zz, zy = unfold(sums["zz"]) / sums["zz"][-1], torch.from_numpy(sums["zy"] / sums["zz"][-1])
    mean, prevalence = zz[-1, :-1], zy[-1]
    covariance, cross = zz[:-1, :-1] - mean.outer(mean), zy[:-1] - mean.outer(prevalence)
    # The floor covers rounding in the sums, where all images are nearly alike.
    variance = covariance.diagonal().mean().clamp(min=1e-3)
    covariance.diagonal().add_(penalty * variance)
    weight = torch.linalg.solve(covariance, cross).T
    return torch.cat([weight, (prevalence - weight @ mean)[:, None]], dim=1).float()


def left_out_heads(
    sums: Mapping[str, Arrays], domains: Mapping[str, str], penalty: float
) -> dict[str, Tensor]:
    """For each site, a head that was solved without its domain.

    Empty if some class would be left without images, which would distort the heads' scores.
    """
    names = sorted(set(domains.values()))
    count = min(len(names), _MOST_FOLDS)
    folds = [[site for site in sums if domains[site] in names[i::count]] for i in range(count)]
    totals = [total(sums[site] for site in sites) for sites in folds]
    if (np.sum([fold_sums["zy"][-1] > 0 for fold_sums in totals], axis=0) < 2).any():
        return {}
    heads: dict[str, Tensor] = {}
    for index, sites in enumerate(folds):
        heads |= dict.fromkeys(sites, solve(total(totals[:index] + totals[index + 1 :]), penalty))
    return heads


def recalls(scores: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """A site's recall of each class, and whether it has that class."""
    members = one_hot(labels, scores.shape[1]).float()
    hits = (scores.argmax(dim=1) == labels).float() @ members
    return {"recall": hits / members.sum(dim=0).clamp(min=1), "sites": members.amax(dim=0)}


def balanced_accuracy(answers: Sequence[Arrays]) -> float:
    """From the sites' `recalls`. Each class is averaged over the sites that have it."""
    sums = total(answers)
    has_class = sums["sites"] > 0
    return float(np.mean(sums["recall"][has_class] / sums["sites"][has_class]))
