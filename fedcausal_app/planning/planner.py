"""`make_plan`: from what was asked and what the survey found, to what the run does, and why."""

import math
from dataclasses import replace
from typing import Any

from fedcausal_app.common.names import counted, some_of
from fedcausal_app.errors import InputError
from fedcausal_app.methods import registry
from fedcausal_app.models import reads_feature_files
from fedcausal_app.planning import encoders
from fedcausal_app.planning.defaults import with_defaults
from fedcausal_app.planning.plan import Plan
from fedcausal_app.planning.survey import Survey
from fedcausal_app.settings import Settings
from fedcausal_app.settings.families import ASPECTS, write_strengths

_LEAST_IMAGES = 200  # on fewer, validation could not tell a tuned model from an overfitted one
_MOST_SECONDS = 20 * 60  # of training at the slowest site
# FLOPS of a modest machine of each kind. Measured times would let one seed give two models.
_NOMINAL_SPEED = {"cpu": 5e10, "mps": 1e12, "cuda": 1e13}
_PASSES_IN_A_STEP = 3  # the backward pass costs about two forward passes
_UNDER_NOISE = (
    "Under differential privacy the encoder stays frozen and gives only its output, which costs "
    "accuracy before any noise does."
)


def make_plan(asked: Settings, survey: Survey) -> Plan:
    """Decide what `asked` leaves open. Until the survey has all that this needs, it is a draft."""
    given, reasons = asked.given(), []
    if survey.task not in (None, asked.task_name):
        if asked.task != "auto":
            raise InputError(f"The sites' data is for task={survey.task}. Unset 'task'.")
        given["task"] = survey.task
    if survey.features:
        given |= {"backbone": survey.features, "pretrained": False}
        reasons.append(f"backbone={survey.features}: the files hold features, and no images.")
    elif survey.task and reads_feature_files(asked.backbone):
        raise InputError("The data has images, and no files of features. Unset 'backbone'.")
    settings = with_defaults(given)
    encoder: dict[str, Any] = {}
    if survey.start:
        encoder = encoders.like_start(settings, survey.start)
    elif survey.devices and encoder_is_open(settings):
        encoder, why = encoders.for_hardware(survey)
        reasons.append(why)
    if encoder:
        given |= encoder
        settings = with_defaults(given)
    if survey.encoder not in (None, settings.backbone):  # what it measured was of another
        survey = replace(survey, training_images=None, strengths=None)
    shown = approvable(settings)
    start = survey.start if settings.continuation else {}

    is_undecided = tuning_is_open(settings)
    if is_undecided and (start or survey.training_images is not None):
        tune, why = (start["tune"], "the old run's") if start else _choose_tuning(given, survey)
        settings, is_undecided = with_defaults(given | {"tune": tune}), False
        reasons.append(f"tune={tune}: {why}.")

    if start and survey.new_classes and not settings.frozen:
        reason = (
            f"The old model does not know {some_of(survey.new_classes)}, so this starts afresh."
        )
        afresh = asked.model_copy(update={"start_from": None, "continuation": False})
        plan = make_plan(afresh, survey)
        return replace(plan, reasons=(reason, *plan.reasons))
    if start and settings.frozen:
        reasons.append("The head is fitted anew from the cached features.")
    elif start:
        settings = settings.changed({"rounds": math.ceil(settings.rounds / 2)})
        reasons.append(f"It goes on from the old model, for {counted(settings.rounds, 'round')}.")

    vets = interventions_are_open(settings)
    families = {name.partition(":")[0] for name in start.get("interventions", ())}
    if vets and families and not any(map(settings.preserves, families & ASPECTS.keys())):
        settings, vets = settings.changed({"interventions": start["interventions"]}), False
    elif vets and survey.strengths is not None:
        names = write_strengths(survey.strengths)
        settings, vets = settings.changed({"interventions": names}), False
        reasons.append(f"interventions={','.join(names)}: {_vetoes(settings, survey.strengths)}.")
    is_plain = settings.is_pretrained and settings.frozen and not settings.depths
    if settings.dp and is_plain and _chooses_tuning(settings):
        reasons.append(_UNDER_NOISE)

    is_auto = survey.is_deployed and settings.secure_aggregation is None and settings.is_federated
    if is_auto:
        settings = settings.changed({"secure-aggregation": survey.sources != 1})
        if survey.sources == 1:
            reasons.append("secure-aggregation=false: one site trains, so no sum can hide it.")
    try:
        settings = registry.create(settings).settings
    except InputError:
        if not is_auto or survey.sources:
            raise
        is_undecided = True  # a method that refuses secure sums may yet have a lone source
    return Plan(
        settings,
        scales=survey.scales,
        asked=shown if survey.is_deployed else {},
        reasons=tuple(reasons),
        is_draft=is_undecided or vets,
        vets_interventions=vets,
    )


def with_tuning(
    settings: Settings, sources: int, images: int, device: str, flops: float
) -> Settings:
    """The settings with `tune=auto` decided as a run would, from its facts in place of a survey."""
    survey = Survey(
        sources=sources, training_images=images, devices=frozenset({device}), encoder_flops=flops
    )
    return make_plan(settings, survey).settings


def approvable(settings: Settings) -> dict[str, Any]:
    """The flat settings as a site's owner sees them, with `auto` where the plan decides."""
    flat = registry.create(settings).settings.to_flat()
    undecided = ["secure-aggregation"] if settings.secure_aggregation is None else []
    if interventions_are_open(settings):
        undecided.append("interventions")
    if tuning_is_open(settings):
        tuned = with_defaults(settings.given() | {"tune": "lora"}).to_flat()
        undecided += [key for key, value in tuned.items() if flat.get(key) != value]
    return flat | dict.fromkeys(undecided, "auto")


def _can_survey(settings: Settings) -> bool:
    """Under differential privacy, every sum would cost budget."""
    return settings.is_pretrained and not settings.dp


def tuning_is_open(settings: Settings) -> bool:
    """Whether `tune=auto` may mean LoRA for this run."""
    may_tune = settings.tune == "auto" and settings.frozen and not settings.predict_views
    chooses = _chooses_tuning(settings) and not settings.has_cases
    return bool(may_tune and chooses and settings.rounds and _can_survey(settings))


def _chooses_tuning(settings: Settings) -> bool:
    return registry.load(settings.algorithm).chooses_tuning


def encoder_is_open(settings: Settings) -> bool:
    """Whether `backbone=auto` follows the hardware. A preset fixes it with the budget."""
    return encoders.is_default(settings) and not settings.preset and tuning_is_open(settings)


def interventions_are_open(settings: Settings) -> bool:
    """Whether the survey is to vet the families. Under `local`, each site's own run does that."""
    if settings.interventions or settings.method == "local" or settings.has_cases:
        return False
    if not _can_survey(settings) and (
        settings.augment == "interventions" or settings.average_views
    ):
        raise InputError(
            "Only a pretrained backbone, without differential privacy, can vet the "
            "interventions. Name them, as in interventions=stain,zoom:0.5."
        )
    return _can_survey(settings) and registry.create(settings).wants_interventions


def _choose_tuning(given: dict[str, Any], survey: Survey) -> tuple[str, str]:
    assert survey.training_images is not None
    assert survey.sources
    assert survey.encoder_flops is not None
    if survey.training_images < _LEAST_IMAGES:
        return "head", f"{counted(survey.training_images, 'training image')} are too few for LoRA"
    tuned = with_defaults(given | {"tune": "lora"})
    in_a_round = survey.training_images / survey.sources * (tuned.local_epochs or 1)
    if tuned.local_steps:
        in_a_round = tuned.local_steps * tuned.batch_size
    flops = _PASSES_IN_A_STEP * tuned.rounds * in_a_round * survey.encoder_flops
    slowest = min(survey.devices, key=_NOMINAL_SPEED.__getitem__)
    if flops / _NOMINAL_SPEED[slowest] > _MOST_SECONDS:
        return "head", f"LoRA on this encoder is slow on a {slowest}; tune=lora does it anyway"
    return "lora", f"there are enough images, and a {slowest} can tune this encoder in minutes"


def _vetoes(settings: Settings, strengths: dict[str, float]) -> str:
    if not strengths:
        return "the frozen encoder sees too little of the label to show which are safe"
    vetoed = [name for name in ASPECTS if strengths.get(name) != 1 and not settings.preserves(name)]
    if not vetoed:
        return "the label survives them all"
    return f"at full strength, {', '.join(vetoed)} would destroy the label or the upright"
