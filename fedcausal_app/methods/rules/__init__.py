"""Server rules: how the sites' weights become the next model. Any method can take any rule.

Importing this module imports no torch, so that the rules can be listed quickly.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from fedcausal_app.common.arrays import Arrays, weighted_mean
from fedcausal_app.errors import import_named, unknown
from fedcausal_app.methods.configurable import Configurable

if TYPE_CHECKING:
    from torch import Tensor

    from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState, Update

# Each rule's `module:Class` relative to this package, and its line in `fedcausal list rules`.
RULES = {
    "mean": (":Mean", "The weighted mean."),
    "median": (".robust:Median", "The median of each value."),
    "trimmed-mean": (".robust:TrimmedMean", "The mean of each value without its extremes."),
    "fedomg": (".fedomg:Matching", "FedOMG's gradient matching."),
    "feddg-ga": (".feddg_ga:Adjustment", "FedDG-GA's learnt weights."),
}


def load_rule(name: str) -> type[Mean]:
    """The class of the server rule of this name."""
    if name not in RULES:
        raise unknown("server rule", name, RULES)
    rule: type[Mean] = import_named("server rule", name, f"{__package__}{RULES[name][0]}")
    return rule


class Mean(Configurable):
    """The weighted mean, and the base class of every rule."""

    name = "mean"

    def before_training(self, local: LocalRound) -> None:
        """Called at a site before its steps, while the model has the server's weights."""

    def after_training(self, local: LocalRound) -> dict[str, Tensor]:
        """Called at a site after its steps. Returns what to add to the update's `extras`."""
        return {}

    def average(self, items: Sequence[Arrays], weights: Sequence[float]) -> Arrays:
        """Join one dict of arrays from each site into one. Robust rules override this."""
        return weighted_mean(items, weights)

    def combine(
        self, before: Arrays, trained: Sequence[Arrays], weights: Sequence[float]
    ) -> Arrays:
        """The next weights, from the round's starting weights and each site's trained ones."""
        return self.average(trained, weights)

    def aggregate(
        self,
        state: ServerState,
        updates: Sequence[Update],
        weights: Sequence[float],
        server: ServerRound,
    ) -> ServerState:
        """The next state. `weights` says how much the method counts each update."""
        trained = [update.weights for update in updates]
        return replace(state, weights=self.combine(state.weights, trained, weights))
