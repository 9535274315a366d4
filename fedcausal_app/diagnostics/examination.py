"""A site's part of the report: one split under the kept model, reduced to sums."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import one_hot, pad

from fedcausal_app.arrays import Arrays, join, select
from fedcausal_app.datasets import Split
from fedcausal_app.diagnostics import sums
from fedcausal_app.methods.symmetric import fold
from fedcausal_app.models.calibration import Calibration, sketch
from fedcausal_app.models.classifier import Classifier, to_arrays, to_inputs
from fedcausal_app.models.frozen import CachedBackbone, chunk_size
from fedcausal_app.models.views import Views, counterfactual_view

LATENTS = ("s", "z", "c")
MOST_VALIDATED = 256  # images of a source, whose pass would otherwise cost a round's validation
_MOST_FEATURES = 2048  # images
_MOST_COUNTERFACTUALS = 128
_MOST_CLASS_VALUES = 2**22
_TEXTURE = 0.5


def spaced(split: Split, most: int) -> Split:
    return split.take(np.arange(0, len(split), math.ceil(len(split) / most)))


def counterfactuals(pixels: NDArray[Any], device: torch.device) -> NDArray[np.uint8]:
    images = to_inputs(pixels[:, 0] if pixels.ndim == 5 else pixels, device)
    altered = counterfactual_view(images, 1, _TEXTURE).clamp(0, 1)
    return (255 * altered).round().to(torch.uint8).cpu().numpy()


class Examination:
    """Classes with fewer than `least` images enter no sum by class, nor one of features."""

    def __init__(
        self,
        model: Classifier,
        views: Views,
        split: Split,
        adapt: bool = False,
        least: int = 1,
        batch: int | None = None,
    ) -> None:
        self._model, self._views, self._split, self._least = model, views, split, least
        self._is_adapted = adapt
        self._is_cached = isinstance(model.backbone, CachedBackbone)
        self._batch = chunk_size(model.backbone, batch)
        stride = math.ceil(len(split) / _MOST_FEATURES)
        found = model.infer(split.chunks(self._batch), views, adapt, stride)
        assert found.features is not None
        self.log_probabilities, self._classes = (
            found.log_probabilities,
            found.log_probabilities.shape[1],
        )
        with torch.no_grad():
            parts = {"features": found.features, **model.parts(found.features)}
        self.parts = {
            name: values.float().cpu().nan_to_num(0, 0, 0) for name, values in parts.items()
        }
        self.labels = split.labels[::stride]  # of the images in `parts`

    def prediction_sums(self, temperatures: NDArray[Any]) -> Arrays:
        """Sums of the predictions alone."""
        labels = self._split.labels
        return sums.prediction_sums(self.log_probabilities, labels, temperatures, self._least)

    def feature_sums(self, calibration: Calibration) -> Arrays:
        """Sums of the features, which tell more about the images than predictions do."""
        found: Arrays = {}
        parts, labels = self._rows(slice(None))
        if self._fits_classes:
            moments: dict[str, Arrays] = {
                name: sums.class_moments(parts[name].numpy(), labels, self._classes)
                for name in ("features", "kept", "inactive")
                if name in parts
            }
            found |= join(moments)
        found["pairs"] = sums.pair_moments(parts.get("kept", parts["features"]).numpy())
        if "mask" in parts:
            found["mask"] = parts["mask"].sum(dim=0).numpy()
        if calibration.familiar:
            flagged = calibration.is_unfamiliar(parts["features"])
            found["unfamiliar"] = np.array([int(flagged.sum()), len(flagged)])
        if not self._is_cached:
            found["shortcut"] = self._shortcut()
        return found

    def to_fit(self) -> Arrays:
        """From every second image: what the server fits the main axes and the probes to."""
        if not self._fits_classes:
            return {}
        parts, labels = self._rows(slice(0, None, 2))
        padded = pad(sketch(parts["features"]), (0, 1), value=1)
        counts = np.bincount(labels, minlength=self._classes)
        found = {"unit": {"counts": counts, "moments": fold(padded.T @ padded).numpy()}}
        members = one_hot(torch.from_numpy(labels), self._classes).float()
        for name in parts.keys() & set(LATENTS):
            inputs = pad(parts[name], (0, 1), value=1)
            found[name] = to_arrays({"zz": fold(inputs.T @ inputs), "zy": inputs.T @ members})
        return join(dict(sorted(found.items())))

    def to_judge(self, fitted: Arrays, domain: int) -> Arrays:
        """From the other images: their distances, and how often each probe is right."""
        parts, labels = self._rows(slice(1, None, 2))
        distances = Calibration(familiar=select(fitted, "familiar")).distance(parts["features"])
        found = {"distances": sums.histogram(distances.numpy(), sums.DISTANCE_EDGES, self._least)}
        for kind, truth in (("class", labels), ("site", np.full(len(labels), domain))):
            for name, head in select(fitted, kind).items():
                guesses = (pad(parts[name], (0, 1), value=1).numpy() @ head.T).argmax(axis=1)
                found[f"{kind}/{name}"] = np.array([(guesses == truth).sum(), len(truth)])
        return found

    @property
    def _fits_classes(self) -> bool:
        return int(self._classes) * self.parts["features"].shape[1] <= _MOST_CLASS_VALUES

    def _common(self, labels: NDArray[Any]) -> NDArray[Any]:
        return np.flatnonzero(np.bincount(labels, minlength=1)[labels] >= self._least)

    def _rows(self, which: slice) -> tuple[dict[str, Tensor], NDArray[Any]]:
        rows = np.arange(len(self.labels))[which][self._common(self.labels[which])]
        return {name: values[rows] for name, values in self.parts.items()}, self.labels[rows]

    def _shortcut(self) -> NDArray[Any]:
        """How many predictions a counterfactual changes, and of how many."""
        sample, model = spaced(self._split, _MOST_COUNTERFACTUALS), self._model
        if len(sample) < self._least:
            return np.zeros(2, np.int64)
        altered = (
            counterfactuals(x, model.backbone.mean.device) for x in sample.chunks(self._batch)
        )
        after = model.log_probabilities(altered, self._views).argmax(axis=1)
        before = self.log_probabilities[:: math.ceil(len(self._split) / _MOST_COUNTERFACTUALS)]
        if self._is_adapted:
            before = model.log_probabilities(sample.chunks(self._batch), self._views)
        return np.array([(before.argmax(axis=1) != after).sum(), len(sample)])
