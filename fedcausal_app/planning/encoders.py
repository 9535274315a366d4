"""Which encoder a run takes where the user has named none."""

from collections.abc import Mapping
from typing import Any

from fedcausal_app.methods import registry
from fedcausal_app.methods.fedavg import may_read_depths
from fedcausal_app.models import DINOV2_BASE, DINOV2_SMALL
from fedcausal_app.planning.survey import Survey
from fedcausal_app.settings import Settings


def is_default(settings: Settings) -> bool:
    """Whether the backbone is the default for a CPU, and not the user's own choice."""
    return settings.backbone == DINOV2_SMALL and "backbone" not in settings.given()


def for_hardware(survey: Survey) -> tuple[dict[str, Any], str]:
    """The settings that the slowest source calls for, and the reason."""
    if "cpu" in survey.devices:
        return {}, f"backbone={DINOV2_SMALL}: a CPU can tune it in minutes, and no larger one."
    if survey.is_deployed:  # a site without a network would have to leave
        return {}, (
            f"backbone={DINOV2_SMALL}: the sites hold it. Their GPUs could tune the larger "
            f"--backbone {DINOV2_BASE}."
        )
    return {"backbone": DINOV2_BASE}, f"backbone={DINOV2_BASE}: a GPU can tune this larger one."


def like_start(settings: Settings, start: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of `start-from`'s model, where the defaults would not fit its weights."""
    keys = ["backbone", "image-size"] if is_default(settings) else []
    if may_read_depths(registry.load(settings.algorithm), settings):
        keys.append("depths")
    return {key: start[key] for key in keys if key not in settings.given()}
