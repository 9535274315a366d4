"""The start of a run: ask the sites what the planner needs, until the plan is final."""

import uuid
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from flwr.serverapp import Grid

from fedcausal_app._flower.grids import is_remote
from fedcausal_app.common.arrays import Arrays, total
from fedcausal_app.common.events import emit
from fedcausal_app.common.hardware import using_threads
from fedcausal_app.common.names import spellings
from fedcausal_app.common.windows import Scale, distinct_scales
from fedcausal_app.errors import InputError
from fedcausal_app.methods import closed_form, registry, vetoes
from fedcausal_app.methods.rounds import ServerState, Shapes
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.planning.plan import Plan, with_backbone
from fedcausal_app.planning.planner import approvable, make_plan, tuning_is_open
from fedcausal_app.planning.survey import Survey, images_to_probe, surviving_strengths
from fedcausal_app.privacy.budget import Budget
from fedcausal_app.protocol.replies import ClassCounts, SiteInfo
from fedcausal_app.protocol.requests import CountRequest, SiteRequest, SurveyRequest
from fedcausal_app.server.exchange import Exchange
from fedcausal_app.server.federation import Federation, Origin
from fedcausal_app.server.warm_start import WarmStart
from fedcausal_app.settings import Settings
from fedcausal_app.settings.families import ASPECTS
from fedcausal_app.settings.schema import AT_SITES, OWN
from fedcausal_app.tasks import task_of


def plan_run(
    grid: Grid, asked: Settings, origin: Origin, start: WarmStart | None, is_dry: bool = False
) -> tuple[Federation, Backbone | None]:
    """The run's sites under its final plan, and the backbone that it starts from.

    What a roll call shows can change the plan, and the roll is then called again. A run that has
    begun has its plan in `origin`. In a dry run the sites prepare nothing for training.
    """
    has_profiles = asked.backbone != OWN and asked.data == AT_SITES
    survey = Survey(has_profiles or is_remote(grid), start=start.settings if start else {})
    plan = _stored_plan(asked, origin, survey) if origin.sites else make_plan(asked, survey)
    run_id = origin.run_id or uuid.uuid4().hex
    summed: list[str] = []  # the sources whose secure sums the server has seen
    while True:
        called = replace(plan, run_id=run_id, is_draft=plan.is_draft or is_dry)
        called, backbone = with_backbone(called, is_remote(grid))
        if called.encoder and origin.encoder_sha256 not in (None, called.encoder.weights_sha256):
            raise InputError(f"The weights of {called.encoder.name} have changed. Restore them.")
        federation = Federation(grid, called, origin)
        if summed not in ([], federation.sources):
            raise InputError(
                "A source has left since the run's first sums, and the next would show its part "
                "as their difference. Ask it to take part again."
            )
        task, features = federation.task, federation.features
        survey = replace(survey, sources=len(federation.sources), task=task, features=features)
        if plan.settings.secure_aggregation and survey.sources == 1:
            if asked.secure_aggregation:
                raise InputError(
                    "Secure aggregation hides a site among others, so two or more must train in "
                    "each round. Add sites, or unset 'secure-aggregation'."
                )
        elif plan.fits(task, features):  # until it does, the sites can answer nothing
            count_classes(grid, federation, origin)
            survey = _completed(survey, grid, federation, start)
            if plan.settings.secure_aggregation:
                summed, counts = federation.sources, federation.class_counts
                origin = replace(origin, class_counts=counts, examples=federation.total_examples)
        planned = plan if origin.sites else make_plan(asked, survey)
        if planned.to_json() == plan.to_json():
            federation.plan = replace(called, reasons=planned.reasons)
            return federation, backbone
        plan, origin = planned, replace(origin, declined=federation.declined)


def _stored_plan(settings: Settings, origin: Origin, survey: Survey) -> Plan:
    sites = (origin.sites or {}).values()
    if survey.is_deployed and not settings.classes:  # the run began without agreed ones
        names = spellings(name for site in sites for name in site.classes)
        settings = settings.model_copy(update={"classes": tuple(names.values())})
    return Plan(
        registry.create(settings).settings,
        preprocessing=origin.preprocessing or Plan.preprocessing,
        scales=_source_scales(settings, sites),
        asked=origin.approved or approvable(settings) if survey.is_deployed else {},
        reasons=tuple(origin.reasons),
        image_tower_only=origin.image_tower_only,
    )


def _source_scales(settings: Settings, sites: Iterable[SiteInfo]) -> tuple[Scale, ...]:
    scales = [Scale(*site.scale) for site in sites if site.scale and site.role == "source"]
    return distinct_scales(scales) if settings.window == "auto" else ()


def _completed(
    survey: Survey, grid: Grid, federation: Federation, start: WarmStart | None
) -> Survey:
    """The survey with what the sites show under their plan."""
    plan, sites = federation.plan, federation.sites
    if federation.is_deployed and federation.targets:
        survey = replace(survey, scales=_source_scales(plan.settings, sites.values()))
    if start:
        survey = replace(survey, new_classes=tuple(start.new_among(federation.classes)))
    if plan.is_draft:
        survey = replace(survey, encoder=plan.settings.backbone)
    if plan.encoder and plan.is_draft and tuning_is_open(plan.settings):
        devices = frozenset(sites[name].device.partition(":")[0] for name in federation.sources)
        images, flops = federation.total_examples, plan.encoder.flops
        survey = replace(survey, training_images=images, devices=devices, encoder_flops=flops)
    if plan.vets_interventions:
        emit({"event": "status", "text": "Vetting the interventions"})
        survey = replace(survey, strengths=_vet_interventions(grid, federation))
    return survey


def _vet_interventions(grid: Grid, federation: Federation) -> dict[str, float]:
    settings = federation.plan.settings
    encoder = federation.plan.encoder
    classes = len(federation.classes)
    assert encoder
    task = task_of(settings)
    shapes = closed_form.shapes_of_task(encoder.widths[:1], task.problem_sizes(classes))
    sums = _total(grid, federation, SurveyRequest(), shapes)
    with using_threads(settings.threads):  # their number changes how sums round
        head = closed_form.solve_task(task, sums).numpy()
    most = images_to_probe(len(federation.sources))

    def probe(families: Sequence[str], strength: float) -> Arrays:
        request = SurveyRequest(families=list(families), strength=strength, most_images=most)
        shapes = vetoes.correlation_shapes(1 + len(families), classes)
        shapes |= {"shift": (len(families),), "sites": ()}
        return _total(grid, federation, request, shapes, {"head": head})

    return surviving_strengths([name for name in ASPECTS if not settings.preserves(name)], probe)


def count_classes(grid: Grid, federation: Federation, origin: Origin) -> None:
    """Where the roll call withheld the sources' class counts, take their secure sum."""
    policy = federation.policy
    if not policy.reveals(SiteInfo, "counts") and policy.allows(ClassCounts):
        counts, examples = origin.class_counts, origin.examples
        if not counts:
            shapes: Shapes = {"counts": (len(federation.classes),), "examples": ()}
            sums = _total(grid, federation, CountRequest(), shapes)
            counts, examples = [round(n) for n in sums["counts"]], round(float(sums["examples"]))
        federation.adopt_pooled(counts, examples or sum(counts))


def _total(
    grid: Grid,
    federation: Federation,
    request: SiteRequest,
    shapes: Shapes,
    broadcast: Arrays | None = None,
) -> Arrays:
    """The total of the sources' sums. A secure one needs them all, and any other the quorum."""
    exchange, sources = open_exchange(federation), federation.sources
    state = ServerState({}, broadcast or {})
    replies = exchange.gather(grid, dict.fromkeys(sources, request), state, shapes)
    needed = len(sources) if federation.policy.is_secure else exchange.quorum_of(len(sources))
    replies.require(needed, sources, "The start")
    return total(reply.sums for reply in replies.good.values())


def open_exchange(
    federation: Federation,
    frozen: Collection[str] = (),
    timeout: float | None = None,
    budget: Budget | None = None,
) -> Exchange:
    """The kind of `Exchange` that the plan's privacy mode needs."""
    settings = federation.plan.settings
    if not settings.is_private:
        return Exchange(federation, frozen, timeout)
    from fedcausal_app.server.privacy_exchange import PrivacyExchange  # slow to import

    return PrivacyExchange(federation, frozen, timeout, registry.create(settings), budget)
