"""FedCLIP (Lu et al., IEEE Data Engineering Bulletin 2023): a shared mask on CLIP's features."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedcausal_app.compatibility import FIRST
from fedcausal_app.methods.prompts import first_release_rates
from fedcausal_app.methods.rounds import LocalRound
from fedcausal_app.methods.zero_shot import ZeroShot
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import Classifier
from fedcausal_app.models.heads import CosineHead, zero_linear
from fedcausal_app.settings import Settings


class AdaptedClassifier(Classifier):
    """Scores A(x) ⊙ x. The adapter's last layer starts at zero, which is zero-shot CLIP."""

    def __init__(self, backbone: Backbone, classes: int, *hidden: nn.Module) -> None:
        width = backbone.width
        super().__init__(backbone, CosineHead(width, classes))
        self.adapter = nn.Sequential(
            nn.Linear(width, width), *hidden, zero_linear(width, width), nn.Softmax(dim=1)
        )

    def adapt(self, features: Tensor) -> Tensor:
        """The features, times the adapter's mask."""
        mask: Tensor = self.adapter(features)
        return mask * features

    def classify(self, features: Tensor) -> Tensor:
        return super().classify(self.adapt(features))


class FedCLIP(ZeroShot):
    """Trains an adapter on frozen features, with CLIP's contrastive loss."""

    name = "fedclip"
    trains = True
    first_release_settings: ClassVar[dict[str, float]] = {"weight-decay": 0.2}  # as published

    @classmethod
    def default_settings(cls, settings: Settings) -> dict[str, Any]:
        own = cls.first_release_settings if settings.compatibility == FIRST else {}
        return super().default_settings(settings) | first_release_rates(settings) | own

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        return AdaptedClassifier(backbone, len(classes), nn.Tanh())

    def loss(self, local: LocalRound, images: Tensor, labels: Tensor) -> Tensor:
        return pairing_loss(local.model(images), labels)


def pairing_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """CLIP's loss: each image picks its own text out of the batch's, and each text its image."""
    pairs = logits[:, labels]
    own = torch.arange(len(labels), device=labels.device)
    return (cross_entropy(pairs, own) + cross_entropy(pairs.T, own)) / 2
