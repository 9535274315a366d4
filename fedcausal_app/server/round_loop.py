"""The one round loop. What differs between methods is in `fedcausal_app.methods`."""

import time
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedcausal_app.common.arrays import Arrays, clip_change
from fedcausal_app.common.events import tell
from fedcausal_app.common.hardware import using_threads
from fedcausal_app.common.seeds import derive_rng
from fedcausal_app.errors import RunError
from fedcausal_app.evaluation.metrics import Metrics
from fedcausal_app.evaluation.selection import mean_over_sites
from fedcausal_app.methods.configurable import call_hook
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.rounds import ServerRound, ServerState, Shapes, Update
from fedcausal_app.privacy.budget import Budget
from fedcausal_app.protocol.packing import from_record, to_record
from fedcausal_app.protocol.replies import Answer, TrainReply, ValidationReply
from fedcausal_app.protocol.requests import (
    Question,
    StatefulRequest,
    TrainRequest,
    ValidationRequest,
)
from fedcausal_app.server.checks import fault_in_layout, layout_of
from fedcausal_app.server.exchange import Exchange, Requests
from fedcausal_app.server.federation import Federation
from fedcausal_app.server.history import History
from fedcausal_app.server.replies import Replies
from fedcausal_app.server.warm_start import WarmStart
from fedcausal_app.settings import Settings

EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]


class _SiteLostError(Exception):
    """A method's start has lost a site, and must begin again with the rest."""


class RoundLoop(Strategy):
    """A method's rounds, as the four hooks of a Flower strategy. `SiteStrategy` sets it up.

    A round is one message for each site, which scores the incoming weights and then trains.
    """

    settings: Settings
    method: FedAvg
    federation: Federation
    exchange: Exchange
    history: History
    budget: Budget | None
    after_round: Callable[[History], None]
    warm_start: WarmStart | None = None
    widths: tuple[int, ...] = ()  # the backbone's

    def begin(self, grid: Grid, state: ServerState) -> None:
        """Start a new history with the method's `begin` hook, which may ask the sites."""
        self._started, present = time.monotonic(), list(self.federation.sources)
        if self.warm_start and not self.warm_start.has_head:
            state = self.warm_start.over(state, ())
        self.history = History(state)
        while True:
            try:
                self.history.state = self._hook(
                    self.method.begin, state, self._server_round(grid, 0, present)
                )
                break
            except _SiteLostError as lost:
                present = [site for site in present if site not in lost.args]
        if (warm := self.warm_start) and warm.has_head:
            self.history.state = warm.over(self.history.state, self.method.learnt_broadcast)
        if warm or self.method.starts_ready:
            self._log_round(0, {})
            self.after_round(self.history)

    def run_rounds(self, grid: Grid, evaluate_fn: EvaluateFn | None = None) -> Result:
        """Do the rounds that `history` lacks, and have the last one scored."""
        result = Result(arrays=to_record(self.history.state.weights))
        done = self.history.rounds_done
        for number in range(done, self.settings.rounds + 1):
            if number > done:
                if self.budget and not self.budget.left and (number > 1 or self.history.unscored):
                    text = f"The privacy budget went on a lost round {number}. It ends here."
                    tell("warning", text)
                    break
                messages = self.configure_train(number, result.arrays, ConfigRecord(), grid)
                result.arrays, result.train_metrics_clientapp[number] = self.aggregate_train(
                    number, self.exchange.send(grid, messages)
                )
                self.after_round(self.history)
            if evaluate_fn and (metrics := evaluate_fn(number, result.arrays)) is not None:
                result.evaluate_metrics_serverapp[number] = metrics

        if not self.federation.policy.allows(ValidationReply):  # no score can pick a round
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
        """A message to train for each sampled source, and to validate for each other."""
        history, sources, policy = self.history, self.federation.sources, self.federation.policy
        self._started = time.monotonic()
        self._round = self._server_round(grid, server_round, sources)
        history.state = replace(history.state, weights=from_record(arrays))
        if not policy.allows(ValidationReply) or (server_round - 1) % self.settings.validate_every:
            history.add_scores({})
        self._prepared = self._hook(self.method.prepare, history.state, self._round)
        # Scores need a pass of their own if the sites are about to get other weights than those
        # that await them, or if a secure sum would mix sites that train with sites that do not.
        is_mixed = policy.is_secure and self._round.sampled != sources
        validation: Requests = dict.fromkeys(sources, ValidationRequest(round=server_round))
        if history.unscored and (is_mixed or self._prepared.weights is not history.state.weights):
            self._add_scores(self.exchange.gather(grid, validation, history.state))

        self._is_scored = history.unscored is not None
        request = TrainRequest(round=server_round, with_validation=self._is_scored)
        asked = self._for_each(self._round.sampled, request)
        if self._is_scored:
            asked = {**validation, **asked}
        return self.exchange.messages(grid, asked, self._prepared)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        """Check the replies, and return the method's next weights and the mean losses."""
        received, sampled = self.exchange.read(replies), self._round.sampled
        received.require(self.exchange.quorum_of(len(sampled)), sampled, f"Round {server_round}")
        if self._is_scored:
            self._add_scores(received)

        trained = {
            site: reply for site, reply in received.good.items() if isinstance(reply, TrainReply)
        }
        updates = [self._update(site, reply) for site, reply in trained.items()]
        self.history.state = self._hook(self.method.aggregate, self._prepared, updates, self._round)
        self.history.with_state |= {
            site for site, reply in trained.items() if reply.has_private_state
        }
        is_own = self.federation.policy.reveals(TrainReply, "losses")
        logs = {site: {"train": reply.losses if is_own else {}} for site, reply in trained.items()}
        self._log_round(server_round, logs, sum(reply.seconds for reply in trained.values()))
        losses = mean_over_sites(reply.losses for reply in trained.values())
        return to_record(self.history.state.weights), MetricRecord(losses)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """A message to validate for each source. Only the last round needs these."""
        state = replace(self.history.state, weights=from_record(arrays))
        asked = dict.fromkeys(self.federation.sources, ValidationRequest(round=server_round + 1))
        return self.exchange.messages(grid, asked, state)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        """Score the last round, and return the mean over the sources."""
        received, sources = self.exchange.read(replies), self.federation.sources
        received.require(self.exchange.quorum_of(len(sources)), sources, "The last validation")
        if record := self.history.unscored:
            for key, faults in (("absent", received.absent), ("rejected", received.rejected)):
                record[key] = faults | record.get(key, {})
        return MetricRecord(mean_over_sites(self._add_scores(received).values()))

    def _hook(
        self, hook: Callable[..., ServerState], state: ServerState, *arguments: object
    ) -> ServerState:
        """Call a server hook, and check that the weights it returns still fit the model."""
        expected = dict(state.weights)
        with using_threads(self.settings.threads):  # their number changes how sums round
            after = call_hook(hook, state, *arguments)
        if layout_of(after.weights) == layout_of(expected):
            return after
        weights = {  # NumPy's own means are float64
            key: np.asarray(array, expected.get(key, array).dtype)
            for key, array in after.weights.items()
        }
        if fault := fault_in_layout(weights, expected):
            name = hook.__name__
            raise RunError(f"The hook `{name}` of {self.settings.algorithm} has a fault: {fault}.")
        return replace(after, weights=weights)

    def _for_each(self, sites: Iterable[str], request: StatefulRequest) -> Requests:
        """The request for each site, naming the private state that it must go on from."""
        return {
            site: request.replace(
                last_round=self.history.last_trained(site),
                has_private_state=site in self.history.with_state,
            )
            for site in sites
        }

    def _update(self, site: str, reply: TrainReply) -> Update:
        before, weights = self._prepared.weights, reply.weights
        if len(weights) < len(before):  # a method sees the whole model, whatever travelled
            weights = cast(Arrays, ChainMap({}, weights, before))
        examples = self.federation.examples[site]
        if self.federation.policy.is_secure:
            examples = max(round(reply.weight), 1)
        clipped = clip_change(weights, before, self.settings.clip_norm)
        return Update(site, clipped, examples, reply.extras)

    def _server_round(self, grid: Grid, number: int, present: list[str]) -> ServerRound:
        """What a method's server hooks get for this round."""
        federation, quorum_of = self.federation, self.exchange.quorum_of

        def ask(
            sites: Iterable[str],
            question: str,
            state: ServerState,
            shapes: Shapes | None = None,
            own: Mapping[str, Arrays] | None = None,
        ) -> dict[str, Arrays]:
            asked = self._for_each(sites, Question(round=number, question=question))
            received: Replies[Answer] = self.exchange.gather(grid, asked, state, shapes, own)
            if number or self.budget:
                received.require(quorum_of(len(asked)), list(asked), f"Round {number}")
            elif lost := asked.keys() - received.good.keys():
                # A start's answers build on each other, so it begins again without the lost.
                is_few = len(present) - len(lost) < quorum_of(len(federation.sources))
                if is_few or federation.policy.is_secure:  # two sums would differ by the lost one's
                    received.require(len(asked), list(asked), "The start")
                raise _SiteLostError(*lost)
            return {site: answer.sums for site, answer in received.good.items()}

        return ServerRound(
            number,
            federation.classes,
            federation.class_counts,
            {site: federation.sites[site].domain for site in present},
            {site: federation.examples[site] for site in present},
            self.sample(number),
            ask,
            self.widths,
            lambda: self.budget.releases[-1][0] if self.budget else 0.0,
        )

    def _log_round(self, number: int, sites: dict[str, Any], at_sites: float = 0) -> None:
        """Log the round. Its scores come with the next."""
        times = {"seconds": time.monotonic() - self._started, "compute_seconds": at_sites}
        times = {name: round(seconds, 3) for name, seconds in times.items()}
        log = self.exchange.take_log()
        self.history.unscored = {"round": number, **times, **log, "sites": sites}

    def _add_scores(self, received: Replies[ValidationReply]) -> dict[str, Metrics]:
        scores = {site: reply.validation or {} for site, reply in received.good.items()}
        is_pooled = not self.federation.policy.reveals(ValidationReply, "validation")
        self.history.add_scores(
            scores, is_pooled, self.settings.select_by, self.method.start_margin
        )
        return scores
