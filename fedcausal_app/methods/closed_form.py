"""A linear head for all sites' features, by ridge regression on the totals of their sums.

Each depth of the backbone gets a regression of its own, and the head is their mean. That is as
accurate as one regression on all depths, and its sums are far smaller.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, one_hot, pad

from fedcausal_app.common.arrays import Arrays, join, select, total
from fedcausal_app.methods.rounds import Shapes
from fedcausal_app.methods.symmetric import fold, unfold
from fedcausal_app.models.backbones import standardise
from fedcausal_app.tasks import Problem, Task

PENALTY = 3.0  # in units of the features' mean variance, so that it suits any encoder
MOST_SAMPLED = 512  # images of a site, where each costs a pass through the encoder
_MOST_FOLDS = 4


def head_inputs(views: Iterable[Tensor]) -> Tensor:
    """The mean of the views' standardised features."""
    return torch.stack([standardise(view) for view in views]).mean(dim=0)


def scores(inputs: Tensor, head: Tensor) -> Tensor:
    """What a head from `solve` gives, as (image, class)."""
    return linear(inputs, head[:, :-1], head[:, -1])


def moments(
    inputs: Tensor, labels: Tensor, weights: Tensor, classes: int, widths: Sequence[int]
) -> dict[str, Tensor]:
    """A site's sums ZᵀWZ and ZᵀWY, for the features Z of each depth and the images' `weights` W."""
    sums: dict[str, Tensor] = {}
    members = one_hot(labels, classes).float()
    for depth, features in enumerate(inputs.split(list(widths), dim=1)):
        z = pad(features, (0, 1), value=1)  # for the bias
        weighted = z.T * weights
        sums |= {f"{depth}/zz": fold(weighted @ z), f"{depth}/zy": weighted @ members}
    return sums


def moment_shapes(widths: Sequence[int], classes: int) -> Shapes:
    """The shapes of `moments`."""
    shapes: Shapes = {}
    for depth, width in enumerate(widths):
        shapes[f"{depth}/zz"] = ((width + 1) * (width + 2) // 2,)
        shapes[f"{depth}/zy"] = (width + 1, classes)
    return shapes


def solve(sums: Arrays, penalty: float = PENALTY, depths: int | None = None) -> Tensor:
    """The head for the total of `moments`, as (class, feature). Its last column is the bias.

    It reads only the first `depths`, if that is given, and has zeros for the others.
    """
    by_depth = [select(sums, str(depth)) for depth in range(len(sums) // 2)]
    read = by_depth[:depths]
    heads = [ridge(depth_sums, penalty) / len(read) for depth_sums in read]
    weight = torch.cat([head[:, :-1] for head in heads], dim=1)
    bias = torch.stack([head[:, -1:] for head in heads]).sum(dim=0)
    unread = sum(len(depth_sums["zy"]) - 1 for depth_sums in by_depth[len(read) :])
    return torch.cat([pad(weight, (0, unread)), bias], dim=1)


def moments_of_task(
    inputs: Tensor, problems: Sequence[Problem], weights: Sequence[Tensor], widths: Sequence[int]
) -> dict[str, Tensor]:
    """`moments` for each of a task's problems, so each finding has its own mask and weights."""
    return join(
        {
            str(number): moments(inputs[rows], labels, its_weights, classes, widths)
            for number, ((rows, labels, classes), its_weights) in enumerate(
                zip(problems, weights, strict=True)
            )
        }
    )


def shapes_of_task(widths: Sequence[int], sizes: Sequence[int]) -> Shapes:
    """The shapes of `moments_of_task`, for problems with so many classes."""
    return join({str(number): moment_shapes(widths, size) for number, size in enumerate(sizes)})


def solve_task(
    task: Task, sums: Arrays, penalty: float = PENALTY, depths: int | None = None
) -> Tensor:
    """`solve`, for the total of `moments_of_task`."""
    count = len({name.partition("/")[0] for name in sums})
    return task.join_heads([solve(select(sums, str(n)), penalty, depths) for n in range(count)])


def ridge(sums: Arrays, penalty: float) -> Tensor:
    """The regression for one total of `zz` and `zy`, with the bias as its last column."""
    images = sums["zz"][-1] or 1  # a site alone may know nothing of a finding
    zz, zy = unfold(sums["zz"]) / images, torch.from_numpy(sums["zy"] / images)
    mean, prevalence = zz[-1, :-1], zy[-1]
    covariance, cross = zz[:-1, :-1] - mean.outer(mean), zy[:-1] - mean.outer(prevalence)
    # The floor covers rounding in the sums, where all images are nearly alike.
    variance = covariance.diagonal().mean().clamp(min=1e-3)
    covariance.diagonal().add_(penalty * variance)
    weight = torch.linalg.solve(covariance, cross).T
    return torch.cat([weight, (prevalence - weight @ mean)[:, None]], dim=1).float()


def left_out_heads(
    sums: Mapping[str, Arrays], domains: Mapping[str, str], solve: Callable[[Arrays], Tensor]
) -> dict[str, Tensor]:
    """For each site of a single-label task, a head that was solved without its domain.

    Empty if some class would be left without images, which would distort the heads' scores.
    """
    names = sorted(set(domains.values()))
    count = min(len(names), _MOST_FOLDS)
    folds = [[site for site in sums if domains[site] in names[i::count]] for i in range(count)]
    totals = [total(sums[site] for site in sites) for sites in folds]
    if (np.sum([fold_sums["0/0/zy"][-1] > 0 for fold_sums in totals], axis=0) < 2).any():
        return {}
    heads: dict[str, Tensor] = {}
    for index, sites in enumerate(folds):
        heads |= dict.fromkeys(sites, solve(total(totals[:index] + totals[index + 1 :])))
    return heads


def recalls(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """A site's recall of each class, and whether it has that class."""
    members = one_hot(labels, logits.shape[1]).float()
    hits = (logits.argmax(dim=1) == labels).float() @ members
    return {"recall": hits / members.sum(dim=0).clamp(min=1), "sites": members.amax(dim=0)}


def balanced_accuracy(answers: Sequence[Arrays]) -> float:
    """From the sites' `recalls`. Each class is averaged over the sites that have it."""
    sums = total(answers)
    has_class = sums["sites"] > 0
    return float(np.mean(sums["recall"][has_class] / sums["sites"][has_class]))
