"""FedCLIP (Lu et al., IEEE Data Engineering Bulletin 2023): a shared mask on CLIP's features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedcausal_app.methods.rounds import LocalRound
from fedcausal_app.methods.zero_shot import ZeroShot
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import Classifier
from fedcausal_app.models.heads import CosineHead, zero_linear


class AdaptedClassifier(Classifier):
    """Scores A(x) ⊙ x. The adapter's last layer starts at zero, which is zero-shot CLIP."""

    def __init__(self, backbone: Backbone, classes: int, *hidden: nn.Module) -> None:
        width = backbone.width
        super().__init__(backbone, CosineHead(width, classes))
        self.adapter = nn.Sequential(
            nn.Linear(width, width), *hidden, zero_linear(width, width), nn.Softmax(dim=1)
        )

    def adapt(self, features: Tensor) -> Tensor:
        mask: Tensor = self.adapter(features)
        return mask * features

    def classify(self, features: Tensor) -> Tensor:
        return super().classify(self.adapt(features))


class FedCLIP(ZeroShot):
    name = "fedclip"
    trains = True

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        return AdaptedClassifier(backbone, len(classes), nn.Tanh())

    def loss(self, local: LocalRound, images: Tensor, labels: Tensor) -> Tensor:
        return pairing_loss(local.model(images), labels)


def pairing_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """CLIP's loss: each image picks its own text out of the batch's, and each text its image."""
    pairs, own = logits[:, labels], torch.arange(len(labels), device=labels.device)
    return (cross_entropy(pairs, own) + cross_entropy(pairs.T, own)) / 2
