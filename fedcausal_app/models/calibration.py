"""What a model learns from source validation data beside its weights: when to doubt itself."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedcausal_app.arrays import Arrays

NO_UNFAMILIAR_FLAG = "The model cannot flag unfamiliar images"
_MOST_SKETCHED = 512


def sketch(features: Tensor) -> Tensor:
    """Evenly spaced features, at unit length."""
    return normalize(features[:, :: math.ceil(features.shape[1] / _MOST_SKETCHED)].float())


@dataclass(frozen=True)
class Calibration:
    temperature: float = 1.0
    # The `mean` and the main `axes` of the sources' sketches, and the `limit` of distance within
    # which 99% of their images lie. Empty if they are not known.
    familiar: Arrays = field(default_factory=dict)

    def soften(self, scores: Tensor) -> Tensor:
        """Calibrated log-probabilities, from logits or raw log-probabilities."""
        return (scores / self.temperature).log_softmax(dim=1)

    def distance(self, features: Tensor) -> Tensor:
        """How much of an image lies off the sources' main axes, over how much lies along them."""
        mean, axes = (
            torch.from_numpy(np.array(self.familiar[key], np.float32)).to(features.device)
            for key in ("mean", "axes")
        )
        centred = sketch(features) - mean
        along = (centred @ axes.T).square().sum(dim=1)
        return (centred.square().sum(dim=1) - along).clamp(min=0) / (along + 1e-12)

    def is_unfamiliar(self, features: Tensor) -> Tensor:
        return self.distance(features) > float(self.familiar["limit"])
