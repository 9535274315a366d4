"""Test what `monitor` and `unfamiliar` promise, on random splits of real sites.

    python benchmarks/drift.py COMPARISON...

Each comparison has held out every site of one set in turn. Its models must be on a frozen encoder,
whose features come from the cache. 100 images of the held-out site calibrate, and the others test.
A site with fewer than 200 gives half. A patient's images stay on one side.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch

import fedcausal_app
from fedcausal_app.clients.encoding import SiteEncoder
from fedcausal_app.common.events import listening
from fedcausal_app.datasets import open_data
from fedcausal_app.inference.drift import measure_drift
from fedcausal_app.inference.goals import Goals
from fedcausal_app.inference.labelled_images import LabelledOutputs, one_of_each
from fedcausal_app.inference.model import Model
from fedcausal_app.inference.recalibration import fit_site
from fedcausal_app.models.views import Views
from fedcausal_app.planning.plan import Plan, with_backbone
from fedcausal_app.planning.resolve import resolve

SPLITS, LABELLED, MONITORED = 100, 100, 50
Figures = dict[str, list[float]]


@dataclass
class HeldOut:
    name: str
    model: Model
    sites: dict[str, LabelledOutputs]
    unseen: list[np.ndarray]  # the features of each source's images that did not fit the flag


@torch.no_grad()
def held_out(run: Path) -> HeldOut:
    settings, model = resolve({"config": run / "config.yaml"}), fedcausal_app.load(run, "cpu")
    plan, data = with_backbone(Plan(settings))[0], open_data(settings)
    assert plan.encoder
    assert settings.frozen
    encoder = SiteEncoder(plan.encoder, Views(), torch.device("cpu"), settings.precision)
    sites, unseen = {}, []
    for name in [*data.sources, *data.targets]:
        encoded = encoder.encode(name, data.load(name, plan.preprocessing))
        splits = [one.relabel(encoded.classes, model.classes) for one in encoded.splits.values()]
        features = np.concatenate([one.inputs(slice(None))[:, 0] for one in splits])
        logs = model.network.classify(torch.from_numpy(features)).log_softmax(dim=1).numpy()
        labels = np.concatenate([one.labels for one in splits])
        groups = splits[0].units if name in data.targets else None
        units = np.unique(np.arange(len(labels)) if groups is None else groups, return_inverse=True)
        sites[name] = LabelledOutputs(logs, features, labels, units[1])
        if name in data.sources:
            unseen.append(encoded.splits["train"].inputs(slice(None))[:, 0])
    del model.network  # frees the encoder
    return HeldOut(data.targets[0], model, sites, unseen)


def one_split(case: HeldOut, seed: int) -> Iterator[tuple[str, Any]]:
    rng, images, model = np.random.default_rng(seed), case.sites[case.name], case.model
    order = rng.permutation(np.unique(images.units))
    sizes = np.bincount(images.units)[order].cumsum()
    is_labelled = np.isin(images.units, order[sizes <= min(LABELLED, len(images) // 2)])
    labelled, rest = images.take(is_labelled), images.take(~is_labelled)

    site = fit_site(labelled, model.classes, model.calibration.temperature, Goals(seed=seed))
    each = rest.take(one_of_each(rest.units, rng))
    other = case.sites[rng.choice([name for name in case.sites if name != case.name])].features
    source = case.unseen[rng.integers(len(case.unseen))]
    for own, label, features in (
        (site, "Calibrated: false alarms", each.features),
        (site, "Calibrated: another site found", other),
        (None, "Not calibrated: false alarms at a source", source),
        (None, "Not calibrated: the new site found", each.features),
    ):
        model.site = own
        yield label, measure_drift(model, rng.permutation(features)[:MONITORED])["drift"]


def main(comparisons: list[Path]) -> None:
    sets = {one.name: list(map(held_out, sorted(one.glob("runs/*")))) for one in comparisons}
    table: dict[str, Figures] = defaultdict(lambda: defaultdict(list))
    for name, cases in sets.items():
        fields = [
            one.features for key in sets if key != name for one in sets[key][0].sites.values()
        ]
        for case in cases:
            for seed in range(SPLITS):
                for label, value in one_split(case, seed):
                    table[label][name].append(float(value))
            for label, groups in (
                ("Unfamiliar: the sources", case.unseen),
                ("Unfamiliar: the other sets", fields),
            ):
                if groups:
                    flags = case.model.calibration.is_unfamiliar(
                        torch.from_numpy(np.concatenate(groups))
                    )
                    table[label][name].append(float(flags.float().mean()))
    print(f"| Percent | {' | '.join(sets)} |\n|---|{'---|' * len(sets)}")
    for label, figures in table.items():
        print(f"| {label} | {' | '.join(f'{100 * mean(figures[name]):.1f}' for name in sets)} |")


if __name__ == "__main__":
    with listening(lambda event: None):
        main(list(map(Path, sys.argv[1:])))
