"""Score `fedcausal`'s closed form at every real site, from cached features.

    python benchmarks/heads.py DATA fedcausal.penalty=10 'backbone=NAME image-size=160'

DATA holds the five sets of docs/results.md. The first row has the defaults, and each argument is a
row with other settings. Only the first call for an encoder is slow. To try another head, add a
function to HEADS.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from paired import Scores, print_table
from sklearn.metrics import balanced_accuracy_score
from torch import Tensor

from fedcausal_app.clients.encoding import SiteEncoder
from fedcausal_app.datasets import open_data
from fedcausal_app.datasets.splits.partitions import cell_weights
from fedcausal_app.methods import closed_form
from fedcausal_app.models.classifier import to_arrays
from fedcausal_app.models.views import Views
from fedcausal_app.planning.plan import Plan, with_backbone
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.settings import Settings

SETS = ("blood-cells", "breast-ultrasound", "aerial", "colon", "glaucoma")


class Images(NamedTuple):
    features: Tensor
    labels: Tensor


# From the sources' training images, the features' widths and the penalty, to a linear head.
Head = Callable[[list[Images], Sequence[int], float], Tensor]


def mean_of_depths(
    sources: list[Images], widths: Sequence[int], penalty: float, depths: int | None = None
) -> Tensor:
    features, labels = (torch.cat(column) for column in zip(*sources, strict=True))
    weights = torch.from_numpy(np.concatenate([cell_weights(s.labels.numpy()) for s in sources]))
    weights = (weights / labels.bincount(weights)[labels]).float()
    sums = closed_form.moments(features, labels, weights, int(labels.max()) + 1, widths)
    return closed_form.solve(to_arrays(sums), penalty, depths)


HEADS: dict[str, Head] = {
    "defaults": mean_of_depths,
    "the output alone": partial(mean_of_depths, depths=1),
}


def encoded(settings: Settings) -> tuple[dict[str, list[Images]], Sequence[int]]:
    """Each site's training and validation images, and the widths of their features."""
    plan, data = with_backbone(Plan(settings))[0], open_data(settings)
    assert plan.encoder
    precision = "fp32" if settings.precision == "auto" else settings.precision
    encoder = SiteEncoder(plan.encoder, Views(), torch.device("cpu"), precision)
    sites: dict[str, list[Images]] = {}
    for site in data.sources:
        sites[site] = []
        for split in data.load(site, plan.preprocessing).splits.values():
            features = torch.from_numpy(encoder.features(site, split, 0, Views()))
            labels = torch.from_numpy(split.labels)
            sites[site].append(Images(closed_form.head_inputs([features]), labels))
    return sites, plan.encoder.widths


def score(root: Path, changes: str, fit: Head) -> Scores:
    scores = {}
    for name in SETS:
        flags = {"data": str(root / name), "preset": "cpu", "tune": "head"}
        settings = resolve(flags | {"set": changes.split()})
        penalty = float(settings.options.get("fedcausal.penalty", closed_form.PENALTY))
        sites, widths = encoded(settings)
        for target, splits in sites.items():
            head = fit([own[0] for site, own in sites.items() if site != target], widths, penalty)
            features, labels = (torch.cat(column) for column in zip(*splits, strict=True))
            predicted = closed_form.scores(features, head).argmax(dim=1)
            scores[name, target] = 100 * balanced_accuracy_score(labels, predicted)
    return scores


if __name__ == "__main__":
    root = Path(sys.argv[1])
    rows = {name: score(root, "", fit) for name, fit in HEADS.items()}
    print_table(rows | {changes: score(root, changes, mean_of_depths) for changes in sys.argv[2:]})
