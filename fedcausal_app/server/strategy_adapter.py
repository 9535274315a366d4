"""A stock or third-party Flower strategy, as the server rule of our methods."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedcausal_app.common.arrays import Arrays, is_statistic, weighted_mean
from fedcausal_app.errors import InputError, RunError
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.rounds import ServerRound, ServerState, Update
from fedcausal_app.methods.rules import Mean
from fedcausal_app.protocol.packing import from_record, to_record
from fedcausal_app.server.checks import fault_in_values


class _Nodes:
    """All of a `Grid` that a strategy needs to sample."""

    def __init__(self, count: int) -> None:
        self._ids = list(range(2, 2 + count))

    def get_node_ids(self) -> Iterable[int]:
        return self._ids


class StrategyAdapter(Mean):
    """A server rule that gives the checked updates to `strategy`, as stock clients would send them.

    Running statistics and counters are averaged, since a server's optimiser would corrupt them.
    """

    def __init__(self, method: FedAvg, strategy: Strategy) -> None:
        super().__init__(method.settings)
        if type(method.server_rule) is not Mean:
            raise InputError(f"{method.server_rule.name} and 'aggregator' are two rules. Keep one.")
        self._strategy = strategy

    def aggregate(
        self,
        state: ServerState,
        updates: Sequence[Update],
        weights: Sequence[float],
        server: ServerRound,
    ) -> ServerState:
        def learnt(arrays: Arrays) -> Arrays:
            return {name: array for name, array in arrays.items() if not is_statistic(name, array)}

        strategy, before = self._strategy, learnt(state.weights)
        # Stock strategies wait for ever for their least number of nodes.
        least = (getattr(strategy, f"min_{what}_nodes", 0) for what in ("available", "train"))
        grid = cast(Grid, _Nodes(max(len(updates), *least)))
        strategy.configure_train(server.number, to_record(before), ConfigRecord(), grid)

        replies, key = [], getattr(strategy, "weighted_by_key", "num-examples")
        for node, update, weight in zip(grid.get_node_ids(), updates, weights, strict=False):
            records = to_record(learnt(update.weights)), MetricRecord({key: weight})
            content = RecordDict(dict(zip(("arrays", "metrics"), records, strict=True)))
            replies.append(Message(content, reply_to=Message(RecordDict(), node, "train")))
        record, _ = strategy.aggregate_train(server.number, replies)

        joined = from_record(record) if record else before
        if fault := fault_in_values(joined):
            raise RunError(f"{type(strategy).__name__} gave weights in which {fault}.")
        mean = weighted_mean([update.weights for update in updates], weights)
        shaped = {n: np.asarray(joined[n], a.dtype).reshape(a.shape) for n, a in before.items()}
        return replace(state, weights=mean | shaped)
