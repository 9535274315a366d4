"""A model's confidence: temperature scaling, and a flag for images unlike the sources'."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.tasks import SingleLabel, Task

NOT_CALIBRATED = "The model's confidence is not calibrated"
NO_UNFAMILIAR_FLAG = "The model cannot flag unfamiliar images"
# Without this key in `familiar`, a distance is relative to the length within the subspace.
IS_ABSOLUTE = "absolute"
IMAGES_FOR_AN_AXIS = 4  # at least
_MOST_SKETCHED = 512


def sketch(features: Tensor) -> Tensor:
    """At most 512 evenly spaced features of each image, scaled to unit length."""
    return normalize(features[:, :: math.ceil(features.shape[1] / _MOST_SKETCHED)].float())


@dataclass(frozen=True)
class Calibration:
    """The softmax temperature and the sources' feature subspace, fitted on validation data."""

    temperature: float = 1.0
    # The `mean` and the main `axes` of the sources' sketches, and the `limit` of distance within
    # which 99% of their images lie. Empty if they are not known.
    familiar: Arrays = field(default_factory=dict)
    task: Task = field(default_factory=SingleLabel)
    prevalence: tuple[float, ...] = ()  # of each finding at the sources, in a multi-label task

    def of_logits(self, logits: Tensor) -> Tensor:
        """Calibrated log-probabilities."""
        scaled = logits / self.temperature
        if self.prevalence:
            scaled = scaled + logits.new_tensor([math.log(p / (1 - p)) for p in self.prevalence])
        return self.task.log_probabilities(scaled)

    def soften(self, log_probabilities: Tensor) -> Tensor:
        """Calibrated log-probabilities, from raw ones."""
        return self.of_logits(self.task.logits(log_probabilities))

    def unexplained(self, features: Tensor) -> Tensor:
        """The PCA residual: the part of each image's sketch outside the sources' subspace."""
        centred, axes = self._centred_and_axes(features)
        return centred - centred @ axes.T @ axes

    def distance(self, features: Tensor) -> Tensor:
        """The squared length of each image's residual."""
        if IS_ABSOLUTE in self.familiar:
            return self.unexplained(features).square().sum(dim=1)
        centred, axes = self._centred_and_axes(features)
        along = (centred @ axes.T).square().sum(dim=1)
        return (centred.square().sum(dim=1) - along).clamp(min=0) / (along + 1e-12)

    def _centred_and_axes(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, axes = (
            torch.from_numpy(np.array(self.familiar[key], np.float32)).to(features.device)
            for key in ("mean", "axes")
        )
        return sketch(features) - mean, axes

    def is_unfamiliar(self, features: Tensor) -> Tensor:
        """Whether each image's `distance` is above the limit that 99% of source images keep."""
        return self.distance(features) > float(self.familiar["limit"])
