"""FedSR (Nguyen et al., NeurIPS 2022): a Gaussian representation that is small, and that says
little beyond the class."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus

from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.options import FedSROptions
from fedcausal_app.methods.rounds import LocalRound
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.causal import Gaussian
from fedcausal_app.models.classifier import Classifier
from fedcausal_app.models.heads import zero_linear


class GaussianClassifier(Classifier):
    """Encodes the features as a Gaussian, and averages its predictions over fixed draws."""

    noise: Tensor

    def __init__(self, backbone: Backbone, classes: int, options: FedSROptions) -> None:
        width = options.width or backbone.width
        super().__init__(backbone, zero_linear(width, classes))
        self.encode = nn.Linear(backbone.width, 2 * width)
        # A Gaussian for each class. They are averaged, so that all sites align to the same ones.
        reference = torch.tensor([0.0, 1.0]).repeat_interleave(width)
        self.references = nn.Parameter(reference.repeat(classes, 1))
        # The same draws for every image, so that a prediction does not depend on its batch.
        self.register_buffer("noise", torch.randn(options.draws, 1, width))

    def classify(self, features: Tensor) -> Tensor:
        mean, log_variance = as_gaussian(self.encode(features))
        logits = super().classify(mean + (log_variance / 2).exp() * self.noise)
        return logits.log_softmax(dim=2).logsumexp(dim=0) - math.log(len(logits))


class FedSR(FedAvg):
    """Adds penalties on the representation's length and its divergence from its class's."""

    name = "fedsr"
    options: FedSROptions

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        return GaussianClassifier(backbone, len(classes), self.options)

    def start(self, local: LocalRound) -> None:
        super().start(local)
        self.random = local.random("latents")

    def loss(self, local: LocalRound, images: Tensor, labels: Tensor) -> Tensor:
        model = local.model
        assert isinstance(model, GaussianClassifier)
        posterior = as_gaussian(model.encode(model.backbone(images)))
        z = posterior.sample(self.random)
        divergence = z.shape[1] * posterior.divergence(as_gaussian(model.references[labels]))
        penalties = self.options.l2r * z.norm(dim=1).mean() + self.options.cmi * divergence
        loss: Tensor = cross_entropy(model.head(z), labels) + penalties
        return loss


def as_gaussian(values: Tensor) -> Gaussian:
    """Read the first half of each row as means, and the softplus of the rest as deviations."""
    mean, raw = values.float().chunk(2, dim=1)
    return Gaussian(mean, 2 * softplus(raw).clamp(min=1e-8).log())
