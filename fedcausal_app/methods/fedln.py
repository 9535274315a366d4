"""FedLN: FedAvg on LogitNorm's loss (Wei et al., ICML 2022), which ignores the logits' length."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.options import FedLNOptions
from fedcausal_app.methods.rounds import LocalRound
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import Classifier


class FedLN(FedAvg):
    """FedAvg with `logit_norm_loss`, and a head that starts at random."""

    name = "fedln"
    options: FedLNOptions

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        # Logits that start at zero would have no direction, and an enormous gradient.
        return Classifier(backbone, nn.Linear(backbone.width, len(classes)))

    def loss(self, local: LocalRound, images: Tensor, labels: Tensor) -> Tensor:
        return logit_norm_loss(local.model(images).float(), labels, self.options.temperature)


def logit_norm_loss(logits: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """The cross-entropy of logits that are scaled to the length 1 / `temperature`."""
    return cross_entropy(logits / (temperature * (logits.norm(dim=1, keepdim=True) + 1e-7)), labels)
