"""The Flower strategy that runs any of our methods."""

import uuid
from collections.abc import Mapping
from dataclasses import replace
from logging import getLogger
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedcausal_app._flower.grids import is_remote
from fedcausal_app.common.arrays import Arrays, total
from fedcausal_app.common.events import tell
from fedcausal_app.common.names import some_of, spellings
from fedcausal_app.common.seeds import derive_seed
from fedcausal_app.common.windows import Scale, distinct_scales
from fedcausal_app.errors import InputError
from fedcausal_app.evaluation.metrics import Metrics
from fedcausal_app.methods import registry
from fedcausal_app.methods.decisions import (
    COLD,
    Decisions,
    continue_from,
    decide,
    open_settings,
    scout_settings,
)
from fedcausal_app.methods.prompts import described
from fedcausal_app.methods.rounds import ServerState
from fedcausal_app.methods.scouting import Scout
from fedcausal_app.models.classifier import frozen_names
from fedcausal_app.models.seeding import seeded
from fedcausal_app.planning.plan import Plan, make_plan
from fedcausal_app.planning.presets import resolve
from fedcausal_app.privacy.budget import Budget, check_outweighs_noise
from fedcausal_app.protocol.packing import from_record, to_record
from fedcausal_app.protocol.replies import ClassCounts, InitialWeights, SiteInfo
from fedcausal_app.protocol.requests import CountRequest, InitialWeightsRequest, SiteRequest
from fedcausal_app.server.exchange import Exchange
from fedcausal_app.server.federation import Federation, Origin
from fedcausal_app.server.history import History
from fedcausal_app.server.round_loop import EvaluateFn, RoundLoop
from fedcausal_app.server.scoring import score_at_targets
from fedcausal_app.server.strategy_adapter import StrategyAdapter
from fedcausal_app.settings import Settings
from fedcausal_app.settings.schema import AT_SITES, IF_TUNED, OWN, REFERENCE_METHODS


class _LoneSourceError(InputError):
    """Secure aggregation is on, and only one site trains."""

    def __init__(self, declined: dict[str, str]) -> None:
        super().__init__(
            "Secure aggregation hides a site among others, so two or more must train in each "
            "round. Add sites, or unset 'secure-aggregation'."
        )
        self.declined = declined


class _NewClassError(Exception):
    """A run that was to go on from a model has classes that the model lacks."""


def _call_roll(grid: Grid, plan: Plan, origin: Origin) -> Federation:
    """The run's sites. Deployed targets are told the sources' scale of deep images."""

    def with_scales(sites: Mapping[str, SiteInfo]) -> Plan:
        scales = [Scale(*s.scale) for s in sites.values() if s.scale and s.role == "source"]
        is_told = plan.settings.window == "auto"
        return replace(plan, scales=distinct_scales(scales) if is_told else ())

    federation = Federation(grid, with_scales(origin.sites or {}), origin)
    told = with_scales(federation.sites)
    if federation.is_deployed and federation.targets and told != federation.plan:
        federation = Federation(grid, told, replace(origin, declined=federation.declined))
    if plan.settings.secure_aggregation and len(federation.sources) < 2:
        raise _LoneSourceError(federation.declined)
    return federation


class SiteStrategy(RoundLoop):
    """Runs any method over named sites: `start(grid, strategy.connect(grid), num_rounds)`.

    Keyword arguments are settings, such as `method="fedprox"`. `aggregator` is a stock or
    third-party strategy that joins the sites' weights in place of the method's mean.
    """

    go_on = RoundLoop.run_rounds  # its name in release 0.1

    def __init__(
        self, settings: Settings | None = None, /, aggregator: Strategy | None = None, **flags: Any
    ) -> None:
        self._aggregator = aggregator
        self._adopt(settings or resolve(flags))
        self.after_round = lambda history: None
        self.asked: dict[str, Any] = {}  # the settings that sites decide on, if not its own
        self.decisions = Decisions()  # what the sources decided, once it has connected

    def connect(self, grid: Grid, origin: Origin | None = None) -> ArrayRecord:
        """Call the roll, and return the initial weights for the classes that it finds.

        `origin` is that of a run that is resumed.
        """
        origin = origin or Origin()
        self.method.check_backbone()
        if self.settings.start_from and not (self.warm_start or origin.sites):
            raise InputError("A strategy reads no 'start-from'. Give `start` the initial arrays.")
        has_profiles = self.settings.backbone != OWN and self.settings.data == AT_SITES
        is_deployed = has_profiles or is_remote(grid)
        if is_deployed and origin.sites and not self.settings.classes:  # as it began with
            names = spellings(name for site in origin.sites.values() for name in site.classes)
            self._adopt(self.settings.model_copy(update={"classes": tuple(names.values())}))
        self.asked = self.asked or self.settings.to_flat()
        settings = self.settings
        is_alone = settings.alone or settings.method in REFERENCE_METHODS
        is_auto = is_deployed and settings.secure_aggregation is None and not is_alone
        # What only the roll call shows can change the settings. It is then called again.
        while True:
            self._adopt(
                settings.model_copy(update={"secure_aggregation": True}) if is_auto else settings
            )
            try:
                return self._connect(grid, origin)
            except _LoneSourceError as lone:
                if not is_auto:
                    raise
                tell(
                    "note",
                    "One site trains, so there is no sum for secure aggregation to hide it in.",
                )
                is_auto, origin = False, replace(origin, declined=lone.declined)
            except _NewClassError as new:
                tell("note", f"The old model does not know {new}, so training begins afresh.")
                settings, self.warm_start = settings.model_copy(update=COLD), None
                self.asked = settings.to_flat()

    def _connect(self, grid: Grid, origin: Origin) -> ArrayRecord:
        self.decisions = Decisions()
        origin, scouted = self._decide(grid, origin)
        settings = self.settings
        run_id = origin.run_id or uuid.uuid4().hex
        plan, backbone = make_plan(run_id, settings, is_remote(grid))
        if plan.encoder and origin.encoder_sha256 not in (None, plan.encoder.weights_sha256):
            raise InputError(f"The weights of {plan.encoder.name} have changed. Restore them.")
        plan = replace(plan, asked=self.asked if is_remote(grid) else {})
        self.federation = _call_roll(grid, plan, origin)
        if settings.secure_aggregation and scouted not in ([], self.federation.sources):
            raise InputError(
                "A source has left since the run's first sums, and the next would show its part "
                "as their difference. Ask it to take part again."
            )
        if (
            settings.continuation
            and self.warm_start
            and not settings.frozen
            and (new := self.warm_start.new_among(self.federation.classes))
        ):
            raise _NewClassError(some_of(new))
        described(settings, self.federation.classes)  # refuses a description of no class
        policy = self.federation.policy
        self.budget = Budget(policy.dp) if policy.dp else None
        if policy.dp and policy.dp.unit == "site" and not origin.sites:
            check_outweighs_noise(policy.dp, settings.fraction_train * len(self.federation.sources))
        self._frozen: list[str] = []
        self.exchange = self._new_exchange(None)
        if not policy.reveals(SiteInfo, "counts") and policy.allows(ClassCounts):
            self.federation.adopt_pooled(origin.class_counts or self._count_classes(grid))
        if backbone:
            with seeded(derive_seed(settings.seed, "model")):
                model = self.method.build_model(backbone, self.federation.classes)
            weights, self._frozen = model.get_weights(), frozen_names(model)
        else:  # the sites bring their own network
            first: InitialWeights
            (first,) = self._ask_all(grid, self.federation.sources[:1], InitialWeightsRequest())
            weights, self._frozen = first.weights, first.frozen
        if self.warm_start and settings.continuation and settings.frozen:
            self.warm_start = None  # a head is fitted in seconds, and best from its own start
        if self.warm_start:
            self.warm_start = self.warm_start.fitted_to(weights, self.federation.classes, plan)
        self.exchange, self.history = self._new_exchange(None), History(ServerState(weights))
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
            options = dict(self.settings.options)
            options.pop(f"{IF_TUNED}.rounds", None)
            self._adopt(self.settings.model_copy(update={"rounds": num_rounds, "options": options}))
        if not hasattr(self, "federation") or self.history.records or self.history.unscored:
            self.connect(grid)  # a new run id, so that no earlier private state is used
        self.federation.plan = replace(self.federation.plan, settings=self.settings)
        self.exchange = self._new_exchange(timeout)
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

    def _decide(self, grid: Grid, origin: Origin) -> tuple[Origin, list[str]]:
        """Fill in the settings that are left to the sources, and note the sites that decline.

        A resumed run keeps its choices. It also returns the sources that were asked, if any were.
        """
        keys, asked = open_settings(self.method), []
        if origin.sites:
            self.decisions = origin.decisions
        elif self.warm_start and self.settings.continuation:
            self.decisions = continue_from(self.settings, keys, self.warm_start.settings)
        elif keys:
            tell("note", f"The sources are choosing: {', '.join(sorted(keys))}.")
            scouting = SiteStrategy(scout_settings(self.settings, keys))
            scouting.asked = self.asked
            scouting.begin(grid, ServerState(from_record(scouting.connect(grid))))
            assert isinstance(scouting.method, Scout)
            origin = replace(origin, declined=scouting.federation.declined)
            asked = scouting.federation.sources
            examples = list(scouting.federation.examples.values())
            self.decisions = decide(self.settings, keys, scouting.method.findings, examples)
        if keys or (self.decisions.settings and not origin.sites):
            self._adopt(self.settings.decided(self.decisions.settings))
        settings = self.settings
        wants_families = settings.augment == "interventions" or settings.average_views
        if wants_families and not settings.interventions and settings.method != "local":
            raise InputError(
                "Only a pretrained backbone, without differential privacy, can choose the "
                "interventions. Name them, as in interventions=stain,zoom:0.5."
            )
        return origin, asked

    def _adopt(self, settings: Settings) -> None:
        if not registry.load(settings.algorithm).trains:
            settings = settings.model_copy(update={"rounds": 0})
        self.method = registry.create(settings)
        self.settings = self.method.settings
        if settings.secure_aggregation and settings.fraction_train < 1 and not settings.dp:
            raise InputError(
                "Under secure aggregation, sums over changing sets of sites would show single "
                "sites as their differences. Unset 'fraction-train', or set "
                "secure-aggregation=false."
            )
        if self._aggregator:
            if settings.is_private:
                raise InputError(
                    "The privacy modes hide the updates that 'aggregator' needs. Give "
                    "secure_aggregation=False, and no 'dp'."
                )
            self.method.server_rule = StrategyAdapter(self.method, self._aggregator)

    def _new_exchange(self, timeout: float | None) -> Exchange:
        if not self.settings.is_private:
            return Exchange(self.federation, self._frozen, timeout)
        from fedcausal_app.server.privacy_exchange import PrivacyExchange  # slow to import

        return PrivacyExchange(self.federation, self._frozen, timeout, self.method, self.budget)

    def _count_classes(self, grid: Grid) -> list[int]:
        found: list[ClassCounts] = self._ask_all(grid, self.federation.sources, CountRequest())
        return [round(count) for count in total(reply.sums for reply in found)["counts"]]

    def _ask_all(self, grid: Grid, sites: list[str], request: SiteRequest) -> list[Any]:
        found = self.exchange.gather(grid, dict.fromkeys(sites, request), ServerState({}))
        found.require(len(sites), sites, "The start")
        return list(found.good.values())
