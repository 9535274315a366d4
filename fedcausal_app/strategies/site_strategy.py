"""The Flower strategy that runs any of our methods."""

from dataclasses import replace
from logging import getLogger
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.common.seeds import derive_seed
from fedcausal_app.errors import InputError
from fedcausal_app.evaluation.metrics import Metrics
from fedcausal_app.methods import registry
from fedcausal_app.methods.configurable import call_hook
from fedcausal_app.methods.prompts import described
from fedcausal_app.methods.rounds import ServerState
from fedcausal_app.models.classifier import frozen_names
from fedcausal_app.models.seeding import seeded
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.privacy.budget import Budget, check_outweighs_noise
from fedcausal_app.protocol.packing import from_record, to_record
from fedcausal_app.protocol.requests import InitialWeightsRequest
from fedcausal_app.server.federation import Origin
from fedcausal_app.server.history import History
from fedcausal_app.server.round_loop import EvaluateFn, RoundLoop
from fedcausal_app.server.scoring import score_at_targets
from fedcausal_app.server.strategy_adapter import StrategyAdapter
from fedcausal_app.server.survey import open_exchange, plan_run
from fedcausal_app.settings import Settings


class SiteStrategy(RoundLoop):
    """Runs any method over named sites: `start(grid, strategy.connect(grid), num_rounds)`.

    Keyword arguments are settings, such as `method="fedprox"`. `aggregator` is a stock or
    third-party strategy that joins the sites' weights in place of the method's mean.
    """

    def __init__(
        self, settings: Settings | None = None, /, aggregator: Strategy | None = None, **flags: Any
    ) -> None:
        self._aggregator, self._asked = aggregator, settings or resolve(flags)
        self._adopt(self._asked)
        self.after_round = lambda history: None

    def connect(
        self, grid: Grid, origin: Origin | None = None, is_dry: bool = False
    ) -> ArrayRecord:
        """Survey the sites, make the plan, and return the initial weights.

        Args:
            grid: Flower's grid of the nodes.
            origin: What a run that is resumed began with.
            is_dry: No round will follow, so the sites prepare nothing.
        """
        origin = origin or Origin()
        self.method.check_backbone()
        if self.settings.start_from and not (self.warm_start or origin.sites):
            raise InputError("A strategy reads no 'start-from'. Give `start` the initial arrays.")
        self.federation, backbone = plan_run(grid, self._asked, origin, self.warm_start, is_dry)
        plan = self.federation.plan
        classes = self.federation.classes
        sources = self.federation.sources
        self._adopt(settings := plan.settings)
        described(settings, classes)  # refuses a description of no class
        self.budget = Budget(settings.dp) if settings.dp else None
        if settings.dp and settings.dp.unit == "site" and not origin.sites:
            check_outweighs_noise(settings.dp, settings.fraction_train * len(sources))

        if backbone:
            with seeded(derive_seed(settings.seed, "model")):
                model = call_hook(self.method.build_model, backbone, classes)
            weights, self._frozen = model.get_weights(), frozen_names(model)
            self.widths = backbone.widths
        else:  # the sites bring their own network
            asked = {sources[0]: InitialWeightsRequest()}
            replies = open_exchange(self.federation).gather(grid, asked, ServerState({}))
            replies.require(1, sources[:1], "The start")
            weights = replies.good[sources[0]].weights
            self._frozen = replies.good[sources[0]].frozen
        if not settings.start_from or (settings.continuation and settings.frozen):
            self.warm_start = None  # a head is fitted in seconds, and best from its own start
        if self.warm_start:
            self.warm_start = self.warm_start.fitted_to(weights, classes, plan)
        self.exchange = open_exchange(self.federation, self._frozen, None, self.budget)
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
            self._asked = self._asked.model_copy(update={"rounds": num_rounds})
            self._adopt(self.settings.model_copy(update={"rounds": num_rounds}))
        if not hasattr(self, "federation") or self.history.records or self.history.unscored:
            self.connect(grid)  # a new run id, so that no earlier private state is used
        self.federation.plan = replace(self.federation.plan, settings=self.settings)
        self.exchange = open_exchange(self.federation, self._frozen, timeout, self.budget)
        if not (weights := from_record(initial_arrays) or self.history.state.weights):
            raise InputError(
                "A privacy mode takes no weights from a site. Give `start` the initial arrays: "
                "ArrayRecord(site.classifier(strategy).state_dict()), after `connect`. In a "
                "deployment, secure aggregation is on unless you give secure_aggregation=False."
            )
        self.begin(grid, ServerState(weights))
        return self.run_rounds(grid, evaluate_fn)

    def test(self, grid: Grid, weights: Arrays) -> dict[str, Metrics]:
        """Have every target score `weights`. One that is absent has no entry."""
        scores, _ = score_at_targets(self.exchange, grid, ServerState(weights))
        return scores

    def summary(self) -> None:
        """Log the settings."""
        getLogger("flwr").info("\t└──> Settings: %s", self.settings.to_flat())

    def _adopt(self, settings: Settings) -> None:
        self.method = registry.create(settings)
        self.settings = self.method.settings
        if self._aggregator:
            if settings.is_private:
                raise InputError(
                    "The privacy modes hide the updates that 'aggregator' needs. Give "
                    "secure_aggregation=False, and no 'dp'."
                )
            self.method.server_rule = StrategyAdapter(self.method, self._aggregator)
