"""FedAvg (McMahan et al., AISTATS 2017), the base class of every method."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor
from torch.nn.functional import cross_entropy

from fedcausal_app.arrays import Arrays
from fedcausal_app.errors import InputError
from fedcausal_app.methods import registry
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState, Update
from fedcausal_app.models import has_text
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import Classifier
from fedcausal_app.models.heads import zero_linear
from fedcausal_app.models.views import Views
from fedcausal_app.settings import Options, Settings


class FedAvg:
    """Sites minimise cross-entropy, and the server averages their weights.

    A method overrides the hooks in which it differs. A site makes a new instance for each message,
    so attributes last one round. What must last longer goes in `local.private` or `ServerState`.
    """

    name: ClassVar[str] = "fedavg"  # the prefix of the method's own settings
    options_type: ClassVar[type[Options]] = Options
    weighting: ClassVar[str] = "examples"  # what `weighting=auto` means
    default_server_rule: ClassVar[str] = "mean"  # what `server-rule=auto` means
    trains: ClassVar[bool] = True  # if not, the run ends after `begin`
    takes_steps: ClassVar[bool] = True  # if not, a site's round is `start` and `finish` alone
    # Whether the server's hooks work when each site's reply is replaced by the mean of all. A
    # method that overrides one of them sets this itself, to be allowed in the privacy modes.
    sums_suffice: ClassVar[bool] = True
    # The share of a privacy budget for each question that `begin` asks, in order.
    budget_shares: ClassVar[dict[str, float]] = {}

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.options = self.options_type.parse(settings.options_of(self.name), f"{self.name}.")
        if settings.rounds == 0 and not self.starts_ready:
            raise InputError(f"{self.name} starts untrained, so 'rounds' must be 1 or more.")
        if settings.predict_views != self.views.predict:
            raise InputError(
                f"{self.name} does not train for 'predict-views'. Unset it, or use fedcausal."
            )
        self.server_rule = registry.create_rule(settings, self)
        self.check_settings()

    def check_settings(self) -> None:
        """Raise `InputError` if the method cannot work with its settings."""

    def check_backbone(self) -> None:
        """Raise `InputError` if it cannot work with its backbone, whose files this may read."""

    @cached_property
    def has_text(self) -> bool:
        """Whether the backbone has a text tower."""
        return has_text(self.settings.backbone, self.settings.compatibility)

    @property
    def wants_text(self) -> bool:
        """Whether the method makes prompts of the class names, given a text tower."""
        return False

    def prepare_for_privacy(self) -> None:
        """Change the options that the run's privacy mode rules out."""

    @property
    def asks_sites(self) -> bool:
        return type(self).answer is not FedAvg.answer

    @property
    def starts_ready(self) -> bool:
        """Whether `begin` gives a model that can be kept, as round 0."""
        return not self.trains

    @property
    def views(self) -> Views:
        return Views()

    def flat_options(self) -> dict[str, Any]:
        """The method's and its rule's settings, defaults included, as users write them."""
        return {
            f"{owner.name}.{key}": value
            for owner in (self, self.server_rule)
            for key, value in owner.options.model_dump(mode="json", by_alias=True).items()
        }

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        # A random head would send noise into a pretrained backbone in the first steps.
        return Classifier(backbone, zero_linear(backbone.width, len(classes)))

    # At a site

    def start(self, local: LocalRound) -> None:
        """Prepare for the round's steps: make optimisers and read private state."""
        self.optimizer = local.optimizer(local.model.parameters())

    def loss(self, local: LocalRound, images: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(local.model(images), labels)

    def adjust_gradients(self, local: LocalRound) -> None:
        """Change the gradients of `loss` before the optimiser uses them."""

    def step(self, local: LocalRound, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Train on one batch, and return the scalars to log."""
        with local.autocast():
            loss = self.loss(local, images, labels)
        local.descend(loss, self.optimizer, lambda: self.adjust_gradients(local))
        return {"loss": loss}

    def finish(self, local: LocalRound) -> dict[str, Tensor]:
        """Update private state, and return what to send beside the weights."""
        return {}

    def answer(self, local: LocalRound, question: str) -> dict[str, Tensor]:
        """Reply to `ServerRound.ask`. Changes to the model or to private state are not kept."""
        raise NotImplementedError(f"{self.name} has no answer to {question!r}")

    # At the server

    def begin(self, state: ServerState, server: ServerRound) -> ServerState:
        """Act once, before the first round."""
        return state

    def prepare(self, state: ServerState, server: ServerRound) -> ServerState:
        """Act before the sites train, for example by asking them something."""
        return state

    def aggregate(
        self, state: ServerState, updates: Sequence[Update], server: ServerRound
    ) -> ServerState:
        """The next state. `updates` have been checked, and are in site order."""
        weights = [self.weight_of_site(update.examples) for update in updates]
        return self.server_rule.aggregate(state, updates, weights, server)

    def choices(self, state: ServerState) -> dict[str, float]:
        """What the method chose for itself, for `result.json`."""
        return {}

    def average(self, updates: Sequence[Update], part: str = "weights") -> Arrays:
        """The mean of the updates' `weights` or `extras`, which a robust rule makes robust."""
        weights = [self.weight_of_site(update.examples) for update in updates]
        return self.server_rule.average([getattr(update, part) for update in updates], weights)

    def weight_of_site(self, examples: int) -> int:
        """How much a site of this many training images counts in an average."""
        rule = self.weighting if self.settings.weighting == "auto" else self.settings.weighting
        return examples if rule == "examples" else 1
