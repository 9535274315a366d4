"""A running average of the shared weights, which is scored and kept in place of the latest."""

from dataclasses import replace

import numpy as np

from fedcausal_app.common.arrays import join, select
from fedcausal_app.methods.rounds import ServerState


def with_latest_weights(state: ServerState) -> ServerState:
    """The state that sites train from. The average waits in `memory`."""
    latest = state.weights | select(state.memory, "latest")
    return replace(state, weights=latest, memory=join({"average": state.weights}) | state.memory)


def with_averaged_weights(state: ServerState, share: float) -> ServerState:
    """Move the average toward the state's weights by this `share`, and give the state that."""
    before = select(state.memory, "average") or state.weights
    average = state.weights | {
        name: np.asarray(before[name] + share * (new - before[name]))
        for name, new in state.weights.items()
        if new.dtype.kind == "f"  # batch norm also counts its batches
    }
    memory = state.memory | join({"latest": state.weights, "average": average})
    return replace(state, weights=average, memory=memory)
