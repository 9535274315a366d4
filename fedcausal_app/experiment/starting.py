"""Read the run or model that `start-from` names. None of its code is imported."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedcausal_app.common.events import tell
from fedcausal_app.common.names import name_key
from fedcausal_app.datasets.checks.seen import SEEN, find_seen, inherit_seen
from fedcausal_app.errors import InputError
from fedcausal_app.experiment import checkpoint
from fedcausal_app.inference import model_files
from fedcausal_app.server.warm_start import WarmStart
from fedcausal_app.stored.result import read_result

UNRECORDED = "an earlier model's sites"


def read_warm_start(path: Path) -> WarmStart:
    """The model's weights, and what its run learnt beside them if that is still there."""
    file = model_files.find_description(path)
    description, run = model_files.read_description(file), file.parent.parent
    weights = model_files.read_pinned(
        file.with_name("model.safetensors"), description["weights_sha256"]
    )
    if description.get("site"):
        tell("note", "'start-from' takes the model's weights, and not its calibration to a site.")
    broadcast = {}
    if file.parent.name == "model" and (run / "checkpoint" / "state.json").exists():
        broadcast = checkpoint.kept_broadcast(run / "checkpoint")
    encoder, settings = description["encoder"], description.get("settings", {})
    is_tuned = settings.get("tune") in ("lora", "last-blocks")
    tune = settings["tune"] if is_tuned else "head"
    own: dict[str, Any] = {
        "backbone": description["backbone"],
        "image-size": description["preprocessing"]["size"],
        "trains": f"tune={tune}" if encoder else "frozen=false",
        "tune": tune,
        "interventions": settings.get("interventions", []),
        "average-views": settings.get("average-views") or 0,
    }
    pin = encoder and encoder["weights_sha256"]
    return WarmStart(weights, broadcast, description["classes"], pin, own, trained_on(file))


def trained_on(description: Path) -> list[str]:
    """Whose data is in a model. Release 0.1 noted that only in the run's result."""
    if names := model_files.read_description(description).get("trained_on"):
        return list(names)
    with suppress(InputError):
        return read_result(description.parent.parent)["trained_on"]
    return [UNRECORDED]


def check_unseen(targets: Iterable[str], inherited: Iterable[str]) -> None:
    """Refuse a target whose data is in the model that the run starts from."""
    trained = set(map(name_key, inherited))
    if seen := [name for name in targets if name_key(name) in trained]:
        raise InputError(
            f"The model in 'start-from' was trained on {seen[0]!r}, so that is no unseen site. "
            "Hold out another, or unset 'start-from'."
        )


def inherit_images(start: Path, run: Path) -> None:
    """Note in the run's folder which images the model that it starts from has seen."""
    file = model_files.find_description(start)
    pin = model_files.read_description(file)["weights_sha256"]
    if earlier := find_seen(file.parent, pin):
        inherit_seen(earlier, run / SEEN, pin)
