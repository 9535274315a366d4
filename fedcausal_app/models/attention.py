"""Gated attention over a case's images (Ilse, Tomczak and Welling, ICML 2018)."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fedcausal_app.models.backbones import standardise
from fedcausal_app.models.frozen import CachedBackbone, Encoder
from fedcausal_app.models.views import Mix

_HIDDEN = 64
_IMAGES_AT_ONCE = 2048


class CaseBackbone(CachedBackbone):
    """Takes features as (case, image, feature), and gives each case's weighted mean.

    The weights start equal. Rows of zeros, which fill up the smaller cases of a batch, get none.
    In a loaded model, `network` is the encoder, which `attend` applies first.
    """

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self.gates = nn.Linear(encoder.width, 2 * _HIDDEN)
        self.score = nn.Linear(_HIDDEN, 1, bias=False)
        nn.init.zeros_(self.score.weight)

    def scores(self, features: Tensor) -> Tensor:
        """The logarithm of each image's weight, but for a constant. No other image has a say."""
        value, gate = self.gates(standardise(features)).chunk(2, dim=1)
        scores: Tensor = self.score(value.tanh() * gate.sigmoid())
        return scores[:, 0]

    def forward(self, images: Tensor) -> Tensor:
        """One feature vector for each case."""
        with torch.autocast(images.device.type, enabled=False):
            if len(images) == 1 and not torch.is_grad_enabled():
                return self.pool(images[0].split(_IMAGES_AT_ONCE))[0][None]
            scores = self.scores(images.flatten(0, 1)).view(images.shape[:2])
            weights = scores.masked_fill(~images.any(dim=2), -math.inf).softmax(dim=1)
            return (weights[:, None] @ images)[:, 0]

    def view(self, images: Tensor, number: int, texture: float, mix: Mix | None = None) -> Tensor:
        """A case has no view but itself."""
        return self.forward(images)

    def pool(self, batches: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
        """One case's weighted mean, and its images' weights. Only a batch is in memory at once."""
        scores, mean, total = [], self.mean.new_zeros(self.width), self.mean.new_tensor(-math.inf)
        for features in batches:
            scores.append(self.scores(features))
            before, total = total, total.logaddexp(scores[-1].logsumexp(dim=0))
            mean = (before - total).exp() * mean + (scores[-1] - total).exp() @ features
        return mean, (torch.cat(scores) - total).exp()
