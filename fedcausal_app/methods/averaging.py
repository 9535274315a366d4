"""A running average of the shared weights, which is scored and kept in place of the latest."""

from dataclasses import replace

from fedcausal_app.common.arrays import join, select
from fedcausal_app.methods.rounds import ServerState


def with_latest_weights(state: ServerState) -> ServerState:
    """The state that sites train from. The average waits in `memory`."""
    latest = select(state.memory, "latest") or state.weights
    weights = {name: latest[name] for name in state.weights}  # in the model's order
    return replace(state, weights=weights, memory=state.memory | join({"average": state.weights}))


def with_averaged_weights(state: ServerState, number: int) -> ServerState:
    """Take round `number` into the average, in which round n counts as n(n + 1).

    That needs no knowledge of the last round, so a run can be extended.
    """
    before, share = select(state.memory, "average") or state.weights, 3 / (number + 2)
    average = {
        name: before[name] + share * (new - before[name]) for name, new in state.weights.items()
    }
    memory = {
        name: array for name, array in state.memory.items() if not name.startswith("average/")
    }
    return replace(state, weights=average, memory=memory | join({"latest": state.weights}))
