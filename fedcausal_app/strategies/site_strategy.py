"""The one round loop. What differs between methods is in `fedcausal_app.methods`."""

import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace
from logging import getLogger
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from flwr.superlink.grid import HttpGrid

from fedcausal_app import wire
from fedcausal_app.arrays import Arrays, clip_change, select, total
from fedcausal_app.errors import InputError
from fedcausal_app.evaluation.metrics import Metrics
from fedcausal_app.evaluation.selection import mean_over_sites
from fedcausal_app.events import tell
from fedcausal_app.hardware import using_threads
from fedcausal_app.methods import registry
from fedcausal_app.methods.prompts import described
from fedcausal_app.methods.rounds import ServerRound, ServerState, Shapes, Update
from fedcausal_app.models.seeding import seeded
from fedcausal_app.plan import make_plan
from fedcausal_app.privacy.budget import Budget
from fedcausal_app.resolution import resolve
from fedcausal_app.seeds import derive_rng, derive_seed
from fedcausal_app.server.exchange import Exchange
from fedcausal_app.server.federation import Federation, Origin
from fedcausal_app.server.history import History
from fedcausal_app.server.replies import Replies
from fedcausal_app.server.strategy_adapter import StrategyAdapter
from fedcausal_app.settings import Settings
from fedcausal_app.wire import from_record, to_record

EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]


class _SiteLostError(Exception):
    """A method's start has lost a site, and must begin again with the rest."""


class SiteStrategy(Strategy):
    """Runs any method over named sites: `start(grid, strategy.connect(grid), num_rounds)`.

    A round is one message for each site, which scores the incoming weights and then trains.
    `aggregator` is a stock or third-party strategy that joins the sites' weights.
    """

    federation: Federation
    history: History

    def __init__(
        self, settings: Settings | None = None, /, aggregator: Strategy | None = None, **flags: Any
    ) -> None:
        self._aggregator = aggregator
        self._adopt(settings or resolve(flags))
        self.after_round: Callable[[History], None] = lambda history: None

    def connect(self, grid: Grid, origin: Origin | None = None) -> ArrayRecord:
        """Call the roll, and return the initial weights for the classes that it finds.

        `origin` is that of a run that is resumed.
        """
        origin, settings = origin or Origin(), self.settings
        self.method.check_backbone()
        run_id = origin.run_id or uuid.uuid4().hex
        plan, backbone = make_plan(run_id, settings, isinstance(grid, HttpGrid))
        if plan.encoder and origin.encoder_sha256 not in (None, plan.encoder.weights_sha256):
            raise InputError(f"The weights of {plan.encoder.name} have changed. Restore them.")
        self.federation = Federation(grid, plan, origin.sites)
        described(settings, self.federation.classes)  # refuses a description of no class
        self.budget = Budget(settings.dp) if settings.dp else None
        self.exchange, self.history = self._new_exchange(None), History(ServerState({}))
        if settings.secure_aggregation and not settings.dp:
            self.federation.adopt_pooled(origin.class_counts or self._count_classes(grid))
        if backbone:
            with seeded(derive_seed(self.settings.seed, "model")):
                weights = self.method.build_model(backbone, self.federation.classes).get_weights()
        elif settings.is_private:  # a site's own network may have learnt from its images
            weights = {}
        else:  # the sites bring their own network
            first = self.federation.sources[:1]
            replies = self.gather(grid, dict.fromkeys(first, wire.INITIAL), 0, self.history.state)
            replies.require(1, first, "The start")
            weights = replies.parcels[first[0]].arrays
        self.history = History(ServerState(weights))
        return to_record(weights)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int | None = None,
        timeout: float | None = None,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: EvaluateFn | None = None,
    ) -> Result:
        """Train. Sites follow the settings, so the two config records are not sent.

        With empty `initial_arrays`, the weights are those that `connect` gives.
        """
        if self.settings.method == "local":
            raise InputError("local is a run for each source. Start each with the setting 'alone'.")
        if num_rounds is not None:
            self._adopt(self.settings.model_copy(update={"rounds": num_rounds}))
        if not hasattr(self, "federation") or self.history.records or self.history.unscored:
            self.connect(grid)  # a new run id, so that no earlier private state is used
        self.federation.plan = replace(self.federation.plan, settings=self.settings)
        self.exchange = self._new_exchange(timeout)
        if not (weights := from_record(initial_arrays) or self.history.state.weights):
            raise InputError(
                "A privacy mode takes no weights from a site. Give `start` the initial arrays: "
                "ArrayRecord(site.classifier(strategy).state_dict()), after `connect`."
            )
        self._begin(grid, ServerState(weights))
        return self.run_rounds(grid, evaluate_fn)

    def run_rounds(self, grid: Grid, evaluate_fn: EvaluateFn | None = None) -> Result:
        """Do the rounds that `history` lacks."""
        result, done = (
            Result(arrays=to_record(self.history.state.weights)),
            self.history.rounds_done,
        )
        for number in range(done, self.settings.rounds + 1):
            if number > done:
                if self.budget and not self.budget.left and (number > 1 or self.history.unscored):
                    tell(
                        "warning",
                        f"The privacy budget went on a lost round {number}. It ends here.",
                    )
                    break
                messages = self.configure_train(number, result.arrays, ConfigRecord(), grid)
                result.arrays, result.train_metrics_clientapp[number] = self.aggregate_train(
                    number, self.exchange.send(grid, messages)
                )
                self.after_round(self.history)
            if evaluate_fn and (metrics := evaluate_fn(number, result.arrays)) is not None:
                result.evaluate_metrics_serverapp[number] = metrics

        if self.budget:  # scores are withheld, so none can pick a round
            self.history.keep_latest()
            self.after_round(self.history)
        elif self.history.unscored is not None:
            messages = self.configure_evaluate(number, result.arrays, ConfigRecord(), grid)
            self.aggregate_evaluate(number, self.exchange.send(grid, messages))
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
        history, sources = self.history, self.federation.sources
        self._started, self._round = time.monotonic(), self._open(grid, server_round, sources)
        history.state = replace(history.state, weights=from_record(arrays))
        if self.budget or (server_round - 1) % self.settings.validate_every:
            history.add_scores({})
        with using_threads(self.settings.threads):
            self._prepared = self.method.prepare(history.state, self._round)
        # Scores need a pass of their own if the sites are about to get other weights than those
        # that await them, or if a secure sum would mix sites that train with sites that do not.
        is_mixed = self.settings.secure_aggregation and self._round.sampled != sources
        if history.unscored and (is_mixed or self._prepared.weights is not history.state.weights):
            kinds = dict.fromkeys(sources, wire.VALIDATE)
            self._add_scores(self.gather(grid, kinds, server_round, history.state))

        self._is_scored = history.unscored is not None
        self._kinds = dict.fromkeys(sources if self._is_scored else [], wire.VALIDATE)
        self._kinds |= dict.fromkeys(self._round.sampled, wire.TRAIN)
        return self.exchange.requests(
            grid, self._kinds, server_round, self._prepared, history, validate=self._is_scored
        )

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        before, sampled = self._prepared.weights, self._round.sampled
        checked = self.exchange.read(replies, self._kinds, before, self._is_scored)
        checked.require(self.exchange.quorum_of(len(sampled)), sampled, f"Round {server_round}")
        if self._is_scored:
            self._add_scores(checked)

        trained = {site: checked.parcels[site] for site in sampled if site in checked.parcels}
        is_pooled = self.settings.secure_aggregation
        updates = [
            Update(
                site,
                clip_change(select(parcel.arrays, "weights"), before, self.settings.clip_norm),
                parcel.info["examples"] if is_pooled else self.federation.examples[site],
                select(parcel.arrays, "extras"),
            )
            for site, parcel in trained.items()
        ]
        with using_threads(self.settings.threads):
            self.history.state = self.method.aggregate(self._prepared, updates, self._round)
        self.history.with_state |= {site for site, p in trained.items() if p.info.get("saved")}
        losses = {site: parcel.info["train"] for site, parcel in trained.items()}
        logs = {site: {"train": {} if is_pooled else loss} for site, loss in losses.items()}
        self._close(server_round, logs, sum(p.info.get("seconds", 0) for p in trained.values()))
        mean_losses = MetricRecord(mean_over_sites(losses.values()))
        return to_record(self.history.state.weights), mean_losses

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        state = replace(self.history.state, weights=from_record(arrays))
        self._kinds = dict.fromkeys(self.federation.sources, wire.VALIDATE)
        return self.exchange.requests(grid, self._kinds, server_round + 1, state, self.history)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        checked, sources = self.exchange.read(replies, self._kinds, {}), self.federation.sources
        checked.require(self.exchange.quorum_of(len(sources)), sources, "The last validation")
        if record := self.history.unscored:
            for key, faults in (("absent", checked.absent), ("rejected", checked.rejected)):
                record[key] = faults | record.get(key, {})
        return MetricRecord(mean_over_sites(self._add_scores(checked).values()))

    def test(self, grid: Grid, weights: Arrays) -> dict[str, Metrics]:
        """Have every target score `weights`. One that is absent has no entry."""
        return {
            name: scores for name, (scores, _) in self.examine(grid, ServerState(weights)).items()
        }

    def examine(
        self, grid: Grid, state: ServerState, **info: Any
    ) -> dict[str, tuple[Metrics, Arrays]]:
        """Each test's scores, and its sums for the report."""
        kinds = dict.fromkeys(self.federation.targets, wire.TEST)
        replies = self.gather(grid, kinds, 0, state, **info)
        if not self.federation.is_deployed:
            replies.require(len(kinds), list(kinds), "The test")
        return {
            name: (scores, select(parcel.arrays, str(number)))
            for site, parcel in replies.parcels.items()
            for number, (name, scores) in enumerate(parcel.info["tests"].items())
            if name == site or not self.federation.is_deployed
        }

    def summary(self) -> None:
        getLogger("flwr").info("\t└──> Settings: %s", self.settings.to_flat())

    def _adopt(self, settings: Settings) -> None:
        if not registry.load(settings.algorithm).trains:
            settings = settings.model_copy(update={"rounds": 0})
        self.method = registry.create(settings)
        self.settings = self.method.settings
        if self._aggregator:
            if settings.is_private:
                raise InputError("The privacy modes hide the updates that 'aggregator' needs.")
            self.method.server_rule = StrategyAdapter(self.method, self._aggregator)

    def _new_exchange(self, timeout: float | None) -> Exchange:
        if not self.settings.is_private:
            return Exchange(self.federation, timeout)
        from fedcausal_app.server.privacy_exchange import PrivacyExchange

        return PrivacyExchange(self.federation, timeout, self.method, self.budget)

    def _count_classes(self, grid: Grid) -> list[int]:
        sources = self.federation.sources
        replies = self.gather(grid, dict.fromkeys(sources, wire.COUNT), 0, ServerState({}))
        replies.require(len(sources), sources, "The start")
        return [round(n) for n in total(p.arrays for p in replies.parcels.values())["counts"]]

    def _begin(self, grid: Grid, state: ServerState) -> None:
        self._started, present = time.monotonic(), list(self.federation.sources)
        self.history = History(state)
        while True:
            try:
                with using_threads(self.settings.threads):  # their number changes how sums round
                    self.history.state = self.method.begin(state, self._open(grid, 0, present))
                break
            except _SiteLostError as lost:
                present = [site for site in present if site not in lost.args]
        if self.method.starts_ready:
            self._close(0, {})
            self.after_round(self.history)

    def _open(self, grid: Grid, number: int, present: list[str]) -> ServerRound:
        federation = self.federation

        def ask(
            sites: Iterable[str], question: str, state: ServerState, shapes: Shapes | None = None
        ) -> dict[str, Arrays]:
            kinds = dict.fromkeys(sites, wire.ASK)
            replies = self.gather(grid, kinds, number, state, shapes, question=question)
            lost = kinds.keys() - replies.parcels.keys()
            if number or self.budget:
                replies.require(self.exchange.quorum_of(len(kinds)), list(kinds), f"Round {number}")
            elif lost:  # a start's questions build on each other
                is_few = len(present) - len(lost) < self.exchange.quorum_of(len(federation.sources))
                if is_few or self.settings.is_private:  # two sums would differ by the lost site's
                    replies.require(len(kinds), list(kinds), "The start")
                raise _SiteLostError(*lost)
            return {site: parcel.arrays for site, parcel in replies.parcels.items()}

        return ServerRound(
            number,
            federation.classes,
            federation.class_counts,
            {site: federation.sites[site].domain for site in present},
            {site: federation.examples[site] for site in present},
            self.sample(number),
            ask,
            lambda: self.budget.releases[-1][0] if self.budget else 0.0,
        )

    def _close(self, number: int, sites: dict[str, Any], at_sites: float = 0) -> None:
        times = {"seconds": time.monotonic() - self._started, "compute_seconds": at_sites}
        times = {name: round(seconds, 3) for name, seconds in times.items()}
        log = self.exchange.take_log()
        self.history.unscored = {"round": number, **times, **log, "sites": sites}

    def _add_scores(self, replies: Replies) -> dict[str, Metrics]:
        scores = {site: parcel.info["validation"] for site, parcel in replies.parcels.items()}
        self.history.add_scores(scores, self.settings.secure_aggregation, self.settings.select_by)
        return scores

    def gather(
        self,
        grid: Grid,
        kinds: dict[str, str],
        number: int,
        state: ServerState,
        shapes: Shapes | None = None,
        **info: Any,
    ) -> Replies:
        """Ask each site in `kinds`, outside a round's training, and check the replies."""
        messages = self.exchange.requests(grid, kinds, number, state, self.history, **info)
        return self.exchange.read(
            self.exchange.send(grid, messages), kinds, state.weights, False, shapes
        )
