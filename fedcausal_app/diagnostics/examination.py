"""A site's step of every analysis: run the kept model on one split, and reduce that to sums."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcausal_app.common.arrays import Arrays, select
from fedcausal_app.datasets import Split
from fedcausal_app.datasets.types import Indices, Pixels
from fedcausal_app.diagnostics import features, predictions
from fedcausal_app.diagnostics.multi_label import finding_sums
from fedcausal_app.diagnostics.sums import in_large_class
from fedcausal_app.models.calibration import Calibration
from fedcausal_app.models.classifier import Classifier, to_inputs
from fedcausal_app.models.frozen import CachedBackbone, chunk_size
from fedcausal_app.models.views import Views, counterfactual_view

MOST_VALIDATED = 256  # images of a source; all of them would cost as much as a round's validation
_MOST_FEATURES = 2048  # images whose features are kept
_MOST_CLASS_VALUES = 2**22  # classes × features, above which no sums by class are made
_MOST_ALTERED = 128  # images, for the shortcut score
_TEXTURE = 0.5


def subsample(split: Split, most: int) -> Split:
    """At most `most` images of `split`, evenly spaced."""
    return split.take(np.arange(0, len(split), math.ceil(len(split) / most)))


def counterfactuals(pixels: Pixels, device: torch.device) -> Pixels:
    """The same images in other colours and textures. The change is the same at every site."""
    images = to_inputs(pixels[:, 0] if pixels.ndim == 5 else pixels, device)
    altered = counterfactual_view(images, 1, _TEXTURE).clamp(0, 1)
    return (255 * altered).round().to(torch.uint8).cpu().numpy()


class Examination:
    """One pass of a model over a split, and the sums that a site may send about it.

    `log_probabilities` has a row for every image. `parts` has the features and the model's own
    `parts` of them for up to 2,048 evenly spaced images, and `labels` has those images' classes.
    A class with fewer than `least` images enters no sum by class, and no sum of features.
    """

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
        self._batch = chunk_size(model.backbone, batch)
        stride = math.ceil(len(split) / _MOST_FEATURES)
        outputs = model.infer(split.chunks(self._batch), views, adapt, stride)
        assert outputs.features is not None
        self.log_probabilities, self.adaptation = outputs.log_probabilities, outputs.adaptation
        # Findings do not divide the images, so for the sums of features all are of one class.
        self._classes = 1 if split.is_multi_label else outputs.log_probabilities.shape[1]
        with torch.no_grad():
            parts = {"features": outputs.features, **model.parts(outputs.features)}
        self.parts = {name: part.float().cpu().nan_to_num(0, 0, 0) for name, part in parts.items()}
        self.labels = (np.zeros(len(split), np.int64) if split.is_multi_label else split.labels)[
            ::stride
        ]
        self._has_class_sums = self._classes * parts["features"].shape[1] <= _MOST_CLASS_VALUES

    def prediction_sums(
        self, temperatures: NDArray[Any], predicted: Indices | None = None
    ) -> Arrays:
        """The sums that need only the predictions: of errors, and of calibration.

        Unless it is `predicted` otherwise, an image gets its likeliest class.
        """
        logs, labels = self.log_probabilities, self._split.labels
        if self._split.is_multi_label:
            return finding_sums(logs, labels, temperatures, self._least)
        sums = predictions.error_sums(logs, labels, self._least, predicted)
        return sums | predictions.calibration_sums(logs, labels, temperatures, self._least)

    def feature_sums(self, calibration: Calibration) -> Arrays:
        """The sums that need the features, which reveal more of the images than predictions do."""
        parts, labels = self._rows(slice(None))
        sums = features.redundancy_sums(parts)
        if self._has_class_sums and self._classes > 1:
            sums |= features.class_moments(parts, labels, self._classes)
        if calibration.familiar:
            flagged = calibration.is_unfamiliar(parts["features"])
            sums["unfamiliar"] = np.array([int(flagged.sum()), len(flagged)])
        if not isinstance(self._model.backbone, CachedBackbone):  # a cache has no pixels to alter
            sums["shortcut"] = self._count_changes()
        return sums

    def _count_changes(self) -> NDArray[Any]:
        """The shortcut score: how many predictions a counterfactual changes, and of how many."""
        rows = np.arange(0, len(self._split), math.ceil(len(self._split) / _MOST_ALTERED))
        if len(rows) < self._least:
            return np.zeros(2, np.int64)
        model, sample, before = self._model, self._split.take(rows), self.log_probabilities[rows]
        device = model.backbone.mean.device
        altered = (counterfactuals(pixels, device) for pixels in sample.chunks(self._batch))
        after = model.log_probabilities(altered, self._views)
        if self._is_adapted:
            before = model.log_probabilities(sample.chunks(self._batch), self._views)
        decided = [model.task.decide(torch.from_numpy(logs)) for logs in (before, after)]
        return np.array([int((decided[0] != decided[1]).sum()), decided[0].numel()])

    def to_fit(self) -> Arrays:
        """From every second image, the sums that the principal axes and probes are fitted to."""
        if not self._has_class_sums:
            return {}
        parts, labels = self._rows(slice(0, None, 2))
        sums = features.pca_sums(parts["features"], labels, self._classes)
        return sums | (
            features.probe_sums(parts, labels, self._classes) if self._classes > 1 else {}
        )

    def to_judge(self, fitted: Arrays, domain: int) -> Arrays:
        """From the other images, their distances from the `fitted` axes and each probe's hits.

        `domain` is this site's label for the site probe.
        """
        parts, labels = self._rows(slice(1, None, 2))
        axes = select(fitted, "familiar")
        distances = features.distance_histogram(parts["features"], axes, self._least)
        return {"distances": distances} | features.probe_hits(parts, labels, domain, fitted)

    def _rows(self, which: slice) -> tuple[dict[str, Tensor], NDArray[Any]]:
        """The parts and labels of these images, without the classes that are too small."""
        rows = np.arange(len(self.labels))[which][in_large_class(self.labels[which], self._least)]
        return {name: values[rows] for name, values in self.parts.items()}, self.labels[rows]
