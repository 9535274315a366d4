"""Which settings a run leaves to its sources, and how a scout's findings fill them in."""

import math
from dataclasses import dataclass, field
from typing import Any

from fedcausal_app.common.events import duration
from fedcausal_app.compatibility import FIRST
from fedcausal_app.evaluation.selection import SCORE_NAMES
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.options import FedCausalOptions
from fedcausal_app.methods.registry import SCOUT
from fedcausal_app.methods.scouting import Findings
from fedcausal_app.models import is_published
from fedcausal_app.settings import Settings
from fedcausal_app.settings.families import ASPECTS, NONE, write_strengths

_GOOD_ENOUGH = 0.95  # a left-out score that leaves tuning little to gain
_LEAST_IMAGES = 200  # on fewer, validation could not tell a tuned model from an overfitted one
_LONGEST = 20 * 60  # seconds of training at the slowest site, on a modest machine of its kind
_PASSES_IN_A_STEP = 3  # the backward pass costs about two forward passes
_TUNED_VIEWS = 3
_CONTINUED_SHARE = 1 / 2  # of a whole run's rounds
COLD: dict[str, Any] = {"start_from": None, "continuation": False}
_JUDGES = {True: "left-out sources", False: "the sources' validation images"}


@dataclass(frozen=True)
class Decisions:
    """The settings that a run chose for itself, as users write them, and why."""

    settings: dict[str, Any] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)


def open_settings(method: FedAvg) -> set[str]:
    """The keys that are unset, and that the sources can decide for this method."""
    settings = method.settings
    # Under differential privacy every question costs budget.
    can_ask = settings.pretrained and is_published(settings.backbone) and not settings.dp
    if not can_ask or settings.compatibility == FIRST or settings.method == "local":
        return set()
    unset = {
        "interventions": not settings.interventions,
        "average-views": settings.average_views is None,
    }
    keys = {key for key in method.leaves_to_sources if unset[key]}
    may_tune = method.chooses_tuning and settings.rounds and not settings.predict_views
    return keys | {"tune"} if may_tune and settings.tune == "auto" and settings.frozen else keys


def scout_settings(settings: Settings, keys: set[str]) -> Settings:
    """The settings of the run that finds out `keys`. In them, just those are unset."""
    own: dict[str, Any] = {"frozen": True, "augment": "none", "server_rule": "auto"}
    own["base_method" if settings.method == "pooled" else "method"] = SCOUT
    own["tune"] = "auto" if "tune" in keys else "head"
    own["average_views"] = None if "average-views" in keys else 0
    if "interventions" not in keys:
        own["interventions"] = settings.interventions or (NONE,)
    shared = ("fedcausal.views", "fedcausal.leave-out")
    own["options"] = {key: settings.options[key] for key in shared if key in settings.options}
    return settings.model_copy(update=own | {"predict_views": 0} | COLD)


def decide(settings: Settings, keys: set[str], found: Findings, examples: list[int]) -> Decisions:
    """Fill in `keys`. `examples` are the sources' numbers of training images."""
    judges = _JUDGES[found.left_out]
    chosen: dict[str, Any] = {}
    reasons = []
    if "tune" in keys:
        chosen["tune"], reason = _choose_tuning(settings, found, examples, judges)
        reasons.append(f"tune={chosen['tune']}: {reason}")
    is_tuned = settings.decided(chosen).is_tuned
    if "interventions" in keys:
        chosen["interventions"] = list(write_strengths(found.strengths))
        why = _describe_families(settings, found, _JUDGES[found.families_left_out])
        reasons.append(f"interventions={','.join(chosen['interventions'])}: {why}")
    if "average-views" in keys:
        cached = FedCausalOptions.parse(settings.options_of("fedcausal")).views
        count = (_TUNED_VIEWS if is_tuned else cached) if found.views_help else 0
        chosen["average-views"] = count
        if found.strengths:
            how = "better" if count else "no better"
            reasons.append(f"average-views={count}: {judges} do {how} with views of each image.")
    return Decisions(chosen, reasons)


def continue_from(settings: Settings, keys: set[str], start: dict[str, Any]) -> Decisions:
    """Fill in `keys` as the `start` of a continuation has them, and shorten the training."""
    chosen = {key: start[key] for key in sorted(keys)}
    if (whole := settings.decided(chosen)).frozen:
        reason = "The head is fitted anew from the cached features, with the old run's choices."
    else:
        chosen["rounds"] = math.ceil(whole.rounds * _CONTINUED_SHARE)
        reason = f"It goes on from the old run's model, for {chosen['rounds']} round(s)."
    return Decisions(chosen, [reason])


def _choose_tuning(
    settings: Settings, found: Findings, examples: list[int], judges: str
) -> tuple[str, str]:
    tuned = settings.decided({"tune": "lora"})
    in_a_round = max(examples) * (tuned.local_epochs or 1)
    if tuned.local_steps:
        in_a_round = tuned.local_steps * tuned.batch_size
    passes = _PASSES_IN_A_STEP * tuned.rounds * in_a_round
    time = f"about {duration(passes * found.measured_seconds)} at the slowest site"
    score = (
        f"the frozen encoder's {SCORE_NAMES[settings.select_by]} is {found.score:.1%} on {judges}"
    )
    if sum(examples) < _LEAST_IMAGES:
        why = f"{sum(examples)} training images are too few to tune on"
    elif found.score >= _GOOD_ENOUGH:
        why = "that leaves little to gain"
    elif passes * found.nominal_seconds > _LONGEST:  # measured times would not repeat
        why = "tuning it is too much work for the sites' hardware"
    else:
        return "lora", f"{score}, which tuning can raise. Training will take {time}."
    return "head", f"{score}, and {why}. The head takes seconds; tune=lora would take {time}."


def _describe_families(settings: Settings, found: Findings, judges: str) -> str:
    if found.is_blind:
        return f"on {judges} the encoder sees too little of the label to show which are safe."
    text = f"on {judges}, the label survives these."
    lost = [one for one in ASPECTS if one not in found.strengths and not settings.preserves(one)]
    return f"{text} It does not survive {', '.join(lost)}." if lost else text
