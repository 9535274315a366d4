"""Server rules: how the sites' weights become the next model. Any method can take any rule."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from torch import Tensor

from fedcausal_app.arrays import Arrays, weighted_mean
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState, Update
from fedcausal_app.settings import Options, Settings


class Mean:
    """The weighted mean, and the base class of every rule."""

    name: ClassVar[str] = "mean"  # the prefix of the rule's own settings
    options_type: ClassVar[type[Options]] = Options

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.options = self.options_type.parse(settings.options_of(self.name), f"{self.name}.")

    def before_training(self, local: LocalRound) -> None:
        """At a site, while the model still has the server's weights."""

    def after_training(self, local: LocalRound) -> dict[str, Tensor]:
        """At a site: what to send beside the method's own extras."""
        return {}

    def average(self, items: Sequence[Arrays], weights: Sequence[float]) -> Arrays:
        return weighted_mean(items, weights)

    def combine(
        self, before: Arrays, trained: Sequence[Arrays], weights: Sequence[float]
    ) -> Arrays:
        return self.average(trained, weights)

    def aggregate(
        self,
        state: ServerState,
        updates: Sequence[Update],
        weights: Sequence[float],
        server: ServerRound,
    ) -> ServerState:
        """`weights` are those that the method gives to the updates."""
        trained = [update.weights for update in updates]
        return replace(state, weights=self.combine(state.weights, trained, weights))
