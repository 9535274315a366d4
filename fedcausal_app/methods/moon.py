"""MOON (Li et al., CVPR 2021): features move toward the server's model, and away from the site's
own last one."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy, softplus

from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.local_state import restore, stash
from fedcausal_app.methods.options import MoonOptions
from fedcausal_app.methods.rounds import LocalRound
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import Classifier
from fedcausal_app.models.heads import zero_linear


class ProjectedClassifier(Classifier):
    """A linear head after a two-layer projection, or after none if `outputs` is 0."""

    def __init__(self, backbone: Backbone, classes: int, outputs: int) -> None:
        width = backbone.width
        super().__init__(backbone, zero_linear(outputs or width, classes))
        self.projection = nn.Sequential()
        if outputs:
            self.projection.extend([nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs)])

    def classify(self, features: Tensor) -> Tensor:
        return super().classify(self.projection(features))


class Moon(FedAvg):
    """Adds `model_contrast` to the loss, from a site's second round on."""

    name = "moon"
    options: MoonOptions
    step_cost = 1.7

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        return ProjectedClassifier(backbone, len(classes), self.options.projection)

    def start(self, local: LocalRound) -> None:
        super().start(local)
        self.encoder = nn.Sequential(local.model.backbone, local.model.get_submodule("projection"))
        self.references: list[nn.Module] = []
        # On a first visit there is nothing to move away from.
        if any(key.startswith("last/") for key in local.private):
            self.references = [deepcopy(self.encoder).eval() for _ in ("received", "last")]
            restore(local.private, "last", self.references[1])

    def loss(self, local: LocalRound, images: Tensor, labels: Tensor) -> Tensor:
        projected = self.encoder(images)
        loss = cross_entropy(local.model.head(projected), labels)
        if not self.references:
            return loss
        with torch.no_grad():
            received, last = (reference(images) for reference in self.references)
        contrast = model_contrast(projected, received, last, self.options.temperature)
        return loss + self.options.mu * contrast

    def finish(self, local: LocalRound) -> dict[str, Tensor]:
        if self.options.mu:
            stash(local.private, "last", self.encoder)
        return {}


def model_contrast(own: Tensor, received: Tensor, last: Tensor, temperature: float) -> Tensor:
    """MOON's loss: low where `own` is nearer to `received` than to `last`, by cosine."""
    lead = cosine_similarity(own, last) - cosine_similarity(own, received)
    return softplus(lead / temperature).mean()
