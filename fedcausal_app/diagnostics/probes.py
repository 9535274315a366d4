"""Linear probes: how well each latent variable of a model predicts the class, and the site.

The server fits ridge regressions to half of the sources' validation images, and the sources score
them on the other half. `fits` below holds each source's sums of the first half.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from fedcausal_app.common.arrays import Arrays, select
from fedcausal_app.datasets.types import Indices
from fedcausal_app.methods.closed_form import solve
from fedcausal_app.methods.symmetric import fold, unfold
from fedcausal_app.models.classifier import to_arrays

LATENTS = {"s": "s, content", "z": "z, style", "c": "c, concept"}  # and their names in a report
_PENALTY = 0.1


def sums_to_fit(parts: Mapping[str, Tensor], labels: Indices, classes: int) -> Arrays:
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


def fit(fits: dict[str, Arrays], total: Arrays, labels: dict[str, int], is_pooled: bool) -> Arrays:
    """The probes' weights, as `class/LATENT` and `site/LATENT`.

    There is no site probe if `is_pooled`, since the server then knows only the sources' `total`.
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
            (head,) = solve({"zz": total[f"{name}/zz"], "zy": zy}, [_PENALTY], torch.float64)
            heads[f"{kind}/{name}"] = head.numpy()
    return heads


def count_hits(parts: Mapping[str, Tensor], labels: Indices, site: int, heads: Arrays) -> Arrays:
    """For each probe, how many of a site's images it gets right, and of how many."""
    sums = {}
    for kind, truth in (("class", labels), ("site", site)):
        for name, head in select(heads, kind).items():
            guesses = (pad(parts[name], (0, 1), value=1).numpy() @ head.T).argmax(axis=1)
            sums[f"{kind}/{name}"] = np.array([(guesses == truth).sum(), len(labels)])
    return sums


def summarise(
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
