"""Examine a model on images of this machine: a simulation's, or a site's own."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedcausal_app.clients.state import fingerprint
from fedcausal_app.datasets import Split, open_data
from fedcausal_app.datasets.cache import decode_all
from fedcausal_app.diagnostics.analysis import summarise
from fedcausal_app.diagnostics.examination import Examination, spaced
from fedcausal_app.diagnostics.images import MOST_EXAMINED
from fedcausal_app.errors import InputError
from fedcausal_app.evaluation.metrics import effective_counts, score
from fedcausal_app.evaluation.runs import StoredRun
from fedcausal_app.experiment.checkpoint import load_origin
from fedcausal_app.inference.model import Model


def simulated_images(run: StoredRun, model: Model) -> tuple[str, Split]:
    """A name for the page, and some images of the weakest test or of the first source's validation.

    Raises `InputError` if they are no longer the images that the run used.
    """
    data = open_data(run.settings)
    name = min(run.tests, key=lambda name: run.tests[name][run.metric], default="validation")
    site = name if name in data.targets else (data.targets or data.sources)[0]
    loaded = data.load(site, model.preprocessing)
    origin = load_origin(run.folder / "checkpoint")
    known = (origin.sites or {}).get(site)
    is_changed = known and known.fingerprint != fingerprint(loaded, str(origin.run_id).encode())
    if is_changed or name not in loaded.splits:
        raise InputError(f"The images of {site!r} have changed since the run.")
    split = loaded.splits[name].without_copies().relabel(loaded.classes, model.classes)
    split = spaced(split, MOST_EXAMINED)
    return (f"test {name}" if run.tests else f"validation at {site}"), split


def own_images(folder: Path, model: Model) -> Split:
    """The labelled images that `evaluate` would score."""
    files = model.identify(model.list_labelled(folder)).to_score()
    decoded = decode_all(list(files.paths), model.preprocessing, folder.name, model.reader)
    return Split(decoded.store, np.arange(len(files)), files.labels, units=files.units)


def analyse(model: Model, split: Split) -> dict[str, Any]:
    """Analyse `split` as a run analyses a test. Its metrics are under the key `scores`."""
    temperatures = np.array([1, model.calibration.temperature])
    examined = Examination(model.network, model.views, split, model.adapt)
    logs, labels = examined.log_probabilities, split.labels
    predicted = model.decision.labels(model.calibration.soften(torch.from_numpy(logs))).numpy()
    sums = examined.prediction_sums(temperatures, predicted)
    sums |= examined.feature_sums(model.calibration)
    scores = score(logs, labels, predicted) | effective_counts(labels, split.units)
    return summarise(sums) | {"scores": scores, "adapted": examined.adaptation > 0}
