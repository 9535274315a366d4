"""The weights and choices of an earlier model, with which a run begins under `start-from`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.common.events import tell
from fedcausal_app.common.names import name_key, some_of
from fedcausal_app.errors import InputError
from fedcausal_app.methods.rounds import ServerState
from fedcausal_app.planning.plan import Plan


@dataclass(frozen=True)
class WarmStart:
    """What a run may take over from a model."""

    weights: Arrays
    broadcast: Arrays  # what its run learnt outside the weights, such as a prompt
    classes: list[str]
    encoder_sha256: str | None
    settings: dict[str, Any]  # those that shape its network, as users write them
    trained_on: list[str]
    has_head: bool = True  # if not, the method fits one to this model's backbone

    def fitted_to(self, initial: Arrays, classes: Sequence[str], plan: Plan) -> "WarmStart":
        """With just the weights that the run's model has, and the head's rows in its order.

        Raises `InputError` if they are of another backbone.
        """
        weights = {
            name: self._by_class(name, array, initial[name], classes)
            for name, array in self.weights.items()
            if name in initial
        }
        weights = {name: old for name, old in weights.items() if old.shape == initial[name].shape}
        is_read_alike = self.settings["depths"] == plan.settings.depths
        if not is_read_alike:  # then no part of its head means the same
            weights = {name: old for name, old in weights.items() if name.startswith("backbone.")}
        lost = self.weights.keys() - weights.keys()
        pins = {self.encoder_sha256, plan.encoder and plan.encoder.weights_sha256} - {None}
        if len(pins) > 1 or not weights or any(name.startswith("backbone.") for name in lost):
            keys = "backbone", "image-size", "depths"
            shape = ", ".join(f"{key}={self.settings[key]}" for key in keys)
            raise InputError(
                f"The model in 'start-from' does not fit this run's. It has {shape} and "
                f"{self.settings['trains']}. Set the same, or unset 'start-from'."
            )
        if lost:
            tell("note", f"The run has no place for {some_of(lost, 3)} of 'start-from'.")
        if new := self.new_among(classes):  # beside trained rows, an empty one would never win
            tell("note", f"'start-from' does not know {some_of(new)}, so the head begins afresh.")
            weights = {name: old for name, old in weights.items() if not name.startswith("head.")}
        return replace(self, weights=weights, has_head=is_read_alike and not new)

    def new_among(self, classes: Sequence[str]) -> list[str]:
        """Those of the classes that the model does not know."""
        known = set(map(name_key, self.classes))
        return [name for name in classes if name_key(name) not in known]

    def _by_class(self, name: str, array: Any, initial: Any, classes: Sequence[str]) -> Any:
        is_by_class = name.startswith("head.") and array.shape[:1] == (len(self.classes),)
        if not is_by_class or initial.shape != (len(classes), *array.shape[1:]):
            return array
        rows, known = initial.copy(), {name_key(old): n for n, old in enumerate(self.classes)}
        for number, key in enumerate(map(name_key, classes)):
            if key in known:
                rows[number] = array[known[key]]
        return rows

    def over(self, state: ServerState, learnt: Sequence[str]) -> ServerState:
        """The method's own start, with these weights and with the `learnt` broadcast arrays."""
        broadcast = {
            name: array
            for name, array in self.broadcast.items()
            if name in learnt and name in state.broadcast
            if array.shape == state.broadcast[name].shape
        }
        weights = state.weights | self.weights
        return replace(state, weights=weights, broadcast=state.broadcast | broadcast)
