"""What a model learns from source validation data beside its weights: when to doubt itself."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedcausal_app.arrays import Arrays


@dataclass(frozen=True)
class Calibration:
    temperature: float = 1.0
    # `centres` of the classes' unit features, each feature's `spread`, and the `limit` of distance
    # within which 99% of the sources' images lie. Empty if they are not known.
    familiar: Arrays = field(default_factory=dict)

    def soften(self, scores: Tensor) -> Tensor:
        """Calibrated log-probabilities, from logits or raw log-probabilities."""
        return (scores / self.temperature).log_softmax(dim=1)

    def distance(self, features: Tensor) -> Tensor:
        """To the nearest class, in spreads. About 1 for an image like the sources'."""
        centres, spread = (
            torch.from_numpy(np.array(self.familiar[key], np.float32)).to(features.device)
            for key in ("centres", "spread")
        )
        points, centres = normalize(features.float()) / spread, centres / spread
        squares = centres.square().sum(dim=1) - 2 * points @ centres.T
        return (points.square().sum(dim=1) + squares.amin(dim=1)).clamp(min=0) / len(spread)

    def is_unfamiliar(self, features: Tensor) -> Tensor:
        return self.distance(features) > float(self.familiar["limit"])
