"""FedAvg (McMahan et al., AISTATS 2017), the base class of every method."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor
from torch.nn.functional import cross_entropy

from fedcausal_app.arrays import Arrays, weighted_mean
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState, Update
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import Classifier
from fedcausal_app.settings import Options, Settings


class FedAvg:
    """Sites minimise cross-entropy, and the server averages their weights.

    A method overrides the hooks in which it differs. A site makes a new instance for each message,
    so attributes last one round. What must last longer goes in `local.private` or `ServerState`.
    """

    name: ClassVar[str] = "fedavg"  # the prefix of the method's own settings
    options_type: ClassVar[type[Options]] = Options
    weighting: ClassVar[str] = "examples"  # what `weighting=auto` means

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.options = self.options_type.parse(settings.options_of(self.name), f"{self.name}.")

    def flat_options(self) -> dict[str, Any]:
        """The method's own settings, defaults included, as users write them."""
        values = self.options.model_dump(mode="json", by_alias=True)
        return {f"{self.name}.{key}": value for key, value in values.items()}

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        return Classifier(backbone, len(classes))

    # At a site

    def start(self, local: LocalRound) -> None:
        """Prepare for the round's steps: make optimisers and read private state."""
        self.optimizer = local.optimizer(local.model.parameters())

    def loss(self, local: LocalRound, images: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(local.model(images), labels)

    def step(self, local: LocalRound, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Train on one batch, and return the scalars to log."""
        with local.autocast():
            loss = self.loss(local, images, labels)
        local.descend(loss, self.optimizer)
        return {"loss": loss}

    def finish(self, local: LocalRound) -> dict[str, Tensor]:
        """Update private state, and return what to send beside the weights."""
        return {}

    def answer(self, local: LocalRound, question: str) -> dict[str, Tensor]:
        """Reply to `ServerRound.ask`. Changes to the model or to private state are not kept."""
        raise NotImplementedError(f"{self.name} has no answer to {question!r}")

    # At the server

    def prepare(self, state: ServerState, server: ServerRound) -> ServerState:
        """Act before the sites train, for example by asking them something."""
        return state

    def aggregate(
        self, state: ServerState, updates: Sequence[Update], server: ServerRound
    ) -> ServerState:
        """The next state. `updates` have been checked, and are in site order."""
        return replace(state, weights=self.average(updates))

    def average(self, updates: Sequence[Update]) -> Arrays:
        rule = self.weighting if self.settings.weighting == "auto" else self.settings.weighting
        weights = [update.examples if rule == "examples" else 1 for update in updates]
        return weighted_mean([update.weights for update in updates], weights)
