"""The one round loop. What differs between methods is in `fedcausal_app.methods`."""

import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace
from logging import getLogger
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedcausal_app import wire
from fedcausal_app.arrays import Arrays, join, select
from fedcausal_app.clients.hardware import using_threads
from fedcausal_app.evaluation.metrics import Metrics
from fedcausal_app.evaluation.selection import mean_over_sites
from fedcausal_app.methods import registry
from fedcausal_app.methods.rounds import ServerRound, ServerState, Update
from fedcausal_app.models.backbones import Backbone, build_backbone
from fedcausal_app.models.frozen import CachedBackbone, Encoder, describe_encoder
from fedcausal_app.models.seeding import seeded
from fedcausal_app.plan import Plan
from fedcausal_app.seeds import derive_rng, derive_seed
from fedcausal_app.settings import Settings, resolve
from fedcausal_app.strategies.checks import check_finite, check_layout
from fedcausal_app.strategies.federation import Federation
from fedcausal_app.strategies.history import History
from fedcausal_app.wire import Parcel


class SiteStrategy(Strategy):
    """Runs any method over named sites: `start(grid, strategy.connect(grid), num_rounds)`.

    A round is one message for each site, which scores the incoming weights and then trains.
    """

    federation: Federation
    history: History

    def __init__(self, settings: Settings | None = None, /, **flags: Any) -> None:
        self._adopt(settings or resolve(flags))
        self.after_round: Callable[[History], None] = lambda history: None
        self._timeout: float | None = None
        self._bytes = {"down": 0, "up": 0}

    def connect(self, grid: Grid) -> ArrayRecord:
        """Call the roll, and return the initial weights for the classes that it finds."""
        settings = self.settings
        backbone, encoder = initial_backbone(settings)
        plan = Plan(uuid.uuid4().hex, settings, backbone.preprocessing, encoder)
        self.federation = Federation(grid, plan)
        with seeded(derive_seed(settings.seed, "model")):
            model = self.method.build_model(backbone, self.federation.classes)
        self.history = History(ServerState(model.get_weights()))
        return _to_record(self.history.state.weights)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int | None = None,
        timeout: float | None = None,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Train. Sites follow the settings, so the two config records are not sent."""
        if not hasattr(self, "federation") or self.history.records or self.history.unscored:
            self.connect(grid)  # a new run id, so that no earlier private state is used
        if num_rounds is not None:
            self._adopt(self.settings.model_copy(update={"rounds": num_rounds}))
        self.federation.plan = replace(self.federation.plan, settings=self.settings)
        self._timeout = timeout
        self._begin(grid, ServerState(_from_record(initial_arrays)))

        result = Result(arrays=_to_record(self.history.state.weights))
        for number in range(self.settings.rounds + 1):
            if number > 0:
                messages = self.configure_train(number, result.arrays, ConfigRecord(), grid)
                result.arrays, result.train_metrics_clientapp[number] = self.aggregate_train(
                    number, grid.send_and_receive(messages, timeout=timeout)
                )
                self.after_round(self.history)
            if evaluate_fn and (metrics := evaluate_fn(number, result.arrays)) is not None:
                result.evaluate_metrics_serverapp[number] = metrics

        messages = self.configure_evaluate(number, result.arrays, ConfigRecord(), grid)
        self.aggregate_evaluate(number, grid.send_and_receive(messages, timeout=timeout))
        self.after_round(self.history)
        for record in self.history.records:
            if scores := record["validation"]:
                result.evaluate_metrics_clientapp[record["round"]] = MetricRecord(scores)
        return result

    def sample(self, number: int) -> list[str]:
        """The sources that train in a round."""
        sources = self.federation.sources
        count = max(1, round(self.settings.fraction_train * len(sources)))
        rng = derive_rng(self.settings.seed, number, "sample")
        return [sources[index] for index in sorted(rng.permutation(len(sources))[:count])]

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._round = self._open_round(grid, server_round)
        self.history.state = replace(self.history.state, weights=_from_record(arrays))
        if (server_round - 1) % self.settings.validate_every:
            self.history.add_scores({})
        with using_threads(self.settings.threads):
            self._prepared = self.method.prepare(self.history.state, self._round)
        if self._prepared.weights is not self.history.state.weights:
            # The sites are about to get other weights than those that await their score.
            self._score(grid, server_round - 1)

        validate = self.history.unscored is not None
        self._kinds = dict.fromkeys(self.federation.sources if validate else [], wire.VALIDATE)
        self._kinds |= dict.fromkeys(self._round.sampled, wire.TRAIN)
        return self._messages(self._kinds, server_round, self._prepared, validate=validate)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        parcels = self._read(replies, self._kinds)
        self._add_scores(server_round - 1, parcels)

        updates, losses = [], {}
        for site in self._round.sampled:
            arrays, losses[site] = parcels[site].arrays, parcels[site].info["train"]
            weights, extras = select(arrays, "weights"), select(arrays, "extras")
            check_layout(site, weights, self._prepared.weights)
            check_finite(site, server_round, arrays, losses[site])
            updates.append(Update(site, weights, self.federation.examples[site], extras))

        with using_threads(self.settings.threads):
            self.history.state = self.method.aggregate(self._prepared, updates, self._round)
        self._close_round(server_round, {site: {"train": loss} for site, loss in losses.items()})
        mean_losses = MetricRecord(mean_over_sites(losses.values()))
        return _to_record(self.history.state.weights), mean_losses

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        state = replace(self.history.state, weights=_from_record(arrays))
        kinds = dict.fromkeys(self.federation.sources, wire.VALIDATE)
        return self._messages(kinds, server_round + 1, state)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        scores = self._add_scores(server_round, self._read(replies, self.federation.sources))
        return MetricRecord(mean_over_sites(scores.values()))

    def test(self, grid: Grid, weights: Arrays) -> dict[str, Metrics]:
        """Have every target score `weights`."""
        kinds = dict.fromkeys(self.federation.targets, wire.TEST)
        parcels = self._exchange(grid, kinds, 0, ServerState(weights)).values()
        return {name: test for parcel in parcels for name, test in parcel.info["tests"].items()}

    def summary(self) -> None:
        getLogger("flwr").info("\t└──> Settings: %s", self.settings.to_flat())

    def _adopt(self, settings: Settings) -> None:
        if not registry.load(settings.method).trains:
            settings = settings.model_copy(update={"rounds": 0})
        self.settings, self.method = settings, registry.create(settings)

    def _begin(self, grid: Grid, state: ServerState) -> None:
        with using_threads(self.settings.threads):  # their number changes how sums round
            self.history = History(self.method.begin(state, self._open_round(grid, 0)))
        if self.method.starts_ready:
            self._close_round(0, {})
            self.after_round(self.history)

    def _open_round(self, grid: Grid, number: int) -> ServerRound:
        self._started, self._bytes = time.monotonic(), {"down": 0, "up": 0}

        def ask(sites: Iterable[str], question: str, state: ServerState) -> dict[str, Arrays]:
            kinds = dict.fromkeys(sites, wire.ASK)
            answers = self._exchange(grid, kinds, number, state, question=question)
            for site, answer in answers.items():
                check_finite(site, number, answer.arrays, {})
            return {site: answer.arrays for site, answer in answers.items()}

        federation = self.federation
        domains = {site: federation.sites[site].domain for site in federation.sources}
        return ServerRound(
            number,
            federation.classes,
            federation.class_counts,
            domains,
            federation.examples,
            self.sample(number),
            ask,
        )

    def _close_round(self, number: int, sites: dict[str, Any]) -> None:
        self.history.unscored = {
            "round": number,
            "seconds": round(time.monotonic() - self._started, 3),
            "bytes": dict(self._bytes),
            "sites": sites,
        }

    def _score(self, grid: Grid, number: int) -> None:
        if self.history.unscored is not None:
            kinds = dict.fromkeys(self.federation.sources, wire.VALIDATE)
            self._add_scores(number, self._exchange(grid, kinds, number + 1, self.history.state))

    def _add_scores(self, number: int, parcels: dict[str, Parcel]) -> dict[str, Metrics]:
        scores = {site: p.info["validation"] for site, p in parcels.items() if p.info["validation"]}
        for site, metrics in scores.items():
            check_finite(site, number, {}, metrics)
        self.history.add_scores(scores)
        return scores

    def _exchange(
        self, grid: Grid, kinds: dict[str, str], number: int, state: ServerState, **info: Any
    ) -> dict[str, Parcel]:
        messages = self._messages(kinds, number, state, **info)
        return self._read(grid.send_and_receive(messages, timeout=self._timeout), kinds)

    def _messages(
        self, kinds: dict[str, str], number: int, state: ServerState, **info: Any
    ) -> list[Message]:
        arrays = join({"weights": state.weights, "broadcast": state.broadcast})
        messages = self.federation.messages(kinds, number, arrays, **info)
        self._bytes["down"] += wire.size_in_bytes(messages)
        return messages

    def _read(self, replies: Iterable[Message], sites: Iterable[str]) -> dict[str, Parcel]:
        replies = list(replies)
        self._bytes["up"] += wire.size_in_bytes(replies)
        return self.federation.read(replies, sites)


def initial_backbone(settings: Settings) -> tuple[Backbone, Encoder | None]:
    """The backbone that a run starts from, or the stand-in for a frozen one and its pin."""
    chosen = settings.backbone, settings.image_size, settings.pretrained
    if settings.frozen:
        encoder = describe_encoder(*chosen)
        return CachedBackbone(encoder), encoder
    with seeded(derive_seed(settings.seed, "backbone")):
        return build_backbone(*chosen), None


def _to_record(arrays: Arrays) -> ArrayRecord:
    return ArrayRecord({name: Array(array) for name, array in arrays.items()})


def _from_record(record: ArrayRecord) -> Arrays:
    return {name: array.numpy() for name, array in record.items()}
