"""Strategies for stock Flower clients, which send per-tensor `arrays` and `num-examples`."""

from collections.abc import Iterable, Mapping
from logging import getLogger
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from fedcausal_app.common.arrays import Arrays, clip_change, sha256
from fedcausal_app.common.events import warn_once
from fedcausal_app.errors import InputError, RunError, one_line
from fedcausal_app.methods import registry
from fedcausal_app.protocol.packing import from_record, to_record
from fedcausal_app.server import checks
from fedcausal_app.settings import Settings

_RULES = ("mean", "median", "trimmed-mean", "fedomg")
_MOST_FAILED_ROUNDS = 3
_LARGEST_WEIGHT = 1e9


class RobustFedAvg(FedAvg):
    """FedAvg that leaves out and names each bad reply, and keeps integer buffers integers.

    Args:
        rule: How updates are aggregated: `mean`, `median` or `trimmed-mean`.
        trim: The share of the updates that `trimmed-mean` cuts from each end.
        clip_norm: The largest L2 norm of one update. Unset: updates are not clipped.
        quorum: The share of good replies that a round needs, or above 1 their number. A round
            with fewer changes nothing, and the third in a row raises `RunError`.
        *args, **kwargs: Those of Flower's FedAvg.
    """

    _rule_options: Mapping[str, float] = {}

    def __init__(
        self,
        *args: Any,
        rule: str = "mean",
        trim: float = 0.2,
        clip_norm: float | None = None,
        quorum: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if rule not in _RULES:
            raise InputError(f"Unknown rule {rule!r}. Choose from: {', '.join(_RULES)}.")
        values = {"clip-norm": clip_norm, "quorum": quorum, "trimmed-mean.share": trim}
        self._settings = Settings.from_flat({**values, **self._rule_options})
        self._rule = registry.load_rule(rule)(self._settings)
        self._before: Arrays = {}
        self._sent, self._failed_rounds = 0, 0
        self.rejected: dict[int, dict[int, str]] = {}  # round: node: why

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """FedAvg's messages. The weights are remembered, to check the replies against."""
        self._before = from_record(arrays)
        messages = list(super().configure_train(server_round, arrays, config, grid))
        # FedAvg sizes its sample before it waits, and so misses the nodes that it waited for.
        if messages and len(messages) < int(len(list(grid.get_node_ids())) * self.fraction_train):
            messages = list(super().configure_train(server_round, arrays, config, grid))
        self._sent = len(messages)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Join the good replies by the rule. `rejected` says why each other was left out."""
        replies = list(replies)
        good, asked = self._good_replies(server_round, replies, True), self._sent or len(replies)
        if not asked:
            return None, None
        if (quorum := self._settings.quorum or 0) > asked:
            warn_once(f"quorum={quorum:g} is more than the {asked} nodes that train.")
        if len(good) < self._settings.quorum_of(asked):
            self._failed_rounds += 1
            text = f"Round {server_round} has {len(good)} good replies of {asked}"
            if self._failed_rounds >= _MOST_FAILED_ROUNDS:
                raise RunError(f"{text}, and is the third in a row below the quorum.")
            getLogger("flwr").warning("%s, which is below the quorum. The model stays.", text)
            return (to_record(self._before) if self._before else None), None
        self._failed_rounds = 0
        # Node ids and the order of replies change from run to run, and would change the rounding.
        good.sort(key=lambda pair: (self._weight(pair[0]), sha256(pair[1])))
        before, limit = self._before or good[0][1], self._settings.clip_norm
        trained = [clip_change(arrays, before, limit) for _, arrays in good]
        joined = self._rule.combine(before, trained, [self._weight(reply) for reply, _ in good])
        contents = [reply.content for reply, _ in good]
        metrics = self.train_metrics_aggr_fn(contents, self.weighted_by_key)
        return to_record({name: joined[name] for name in before}), metrics

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """The weighted mean of the good replies' metrics."""
        contents = [reply.content for reply, _ in self._good_replies(server_round, replies, False)]
        return self.evaluate_metrics_aggr_fn(contents, self.weighted_by_key) if contents else None

    def _good_replies(
        self, number: int, replies: Iterable[Message], has_arrays: bool
    ) -> list[tuple[Message, Arrays]]:
        opened: list[tuple[Message, Arrays]] = []
        for reply in replies:
            try:
                opened.append((reply, self._open(reply, has_arrays)))
            except Exception as error:  # a client can send anything
                why = str(error) if type(error) is RunError else one_line(error)
                self._reject(number, reply, why)
        odd = checks.odd_ones_out({index: _layout_of(*pair) for index, pair in enumerate(opened)})
        for index in odd:
            self._reject(number, opened[index][0], "its records are unlike the others'")
        return [pair for index, pair in enumerate(opened) if index not in odd]

    def _open(self, reply: Message, has_arrays: bool) -> Arrays:
        if reply.has_error():
            raise RunError(f"it failed ({reply.error.reason})")
        metrics, records = reply.content.metric_records, reply.content.array_records
        if len(metrics) != 1 or (has_arrays and len(records) != 1):
            raise RunError("it must hold one MetricRecord, and after training one ArrayRecord")
        arrays = from_record(next(iter(records.values()))) if has_arrays else {}
        values = {
            f"{name}[{index}]" if isinstance(value, list) else name: number
            for name, value in next(iter(metrics.values())).items()
            for index, number in enumerate(value if isinstance(value, list) else [value])
        }
        fault = checks.fault_in_metrics(values) or checks.fault_in_values(arrays)
        if has_arrays and self._before:
            fault = fault or checks.fault_in_layout(arrays, self._before)
        if not 0 < values.get(self.weighted_by_key, 0) <= _LARGEST_WEIGHT:
            fault = fault or f"{self.weighted_by_key!r} is missing or is no count of examples"
        if fault:
            raise RunError(fault)
        return arrays

    def _weight(self, reply: Message) -> float:
        weight = next(iter(reply.content.metric_records.values()))[self.weighted_by_key]
        assert not isinstance(weight, list)
        return float(weight)

    def _reject(self, number: int, reply: Message, why: str) -> None:
        node = reply.metadata.src_node_id
        self.rejected.setdefault(number, {})[node] = why
        getLogger("flwr").warning("Round %d leaves out node %d: %s", number, node, why)


class FedOMG(RobustFedAvg):
    """`RobustFedAvg` under FedOMG's gradient matching.

    `kappa` is how far the update may lie from the mean one, as a share of that one's norm. `lr` is
    the server's learning rate. Other arguments are those of `RobustFedAvg`.
    """

    def __init__(self, *args: Any, kappa: float = 0.5, lr: float = 1.0, **kwargs: Any) -> None:
        self._rule_options = {"fedomg.kappa": kappa, "fedomg.lr": lr}
        super().__init__(*args, rule="fedomg", **kwargs)


def _layout_of(reply: Message, arrays: Arrays) -> checks.ArrayLayout:
    """A metric that is a list in some replies only cannot be averaged."""
    ((_, metrics),) = reply.content.metric_records.items()
    lists = {(name, "list", (len(v),)) for name, v in metrics.items() if isinstance(v, list)}
    return checks.layout_of(arrays) | lists
