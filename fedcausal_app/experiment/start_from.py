"""Read the run or model that `start-from` names. None of its code is imported."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedcausal_app.common.arrays import Arrays, sha256
from fedcausal_app.common.events import tell
from fedcausal_app.common.names import name_key, spellings
from fedcausal_app.datasets.checks.seen import SEEN, find_seen, inherit_seen
from fedcausal_app.errors import InputError
from fedcausal_app.experiment import checkpoint
from fedcausal_app.inference import model_files
from fedcausal_app.protocol.replies import SiteInfo
from fedcausal_app.server.federation import Origin
from fedcausal_app.server.warm_start import WarmStart
from fedcausal_app.settings.schema import AT_SITES, Settings
from fedcausal_app.stored.result import read_result

UNRECORDED = "an earlier model's sites"


def read_warm_start(path: Path) -> WarmStart:
    """The model's weights, and what its run learnt beside them if that is still there."""
    if _is_unfinished(path):
        return _read_checkpoint(path)
    file = model_files.find_description(path)
    spec, stored = model_files.read_description(file), file.parent.parent / "checkpoint"
    weights = model_files.read_pinned(file.with_name("model.safetensors"), spec.weights_sha256)
    if spec.site:
        tell("note", "'start-from' takes the model's weights, and not its calibration to a site.")
    has_checkpoint = file.parent.name == "model" and (stored / "state.json").exists()
    broadcast = checkpoint.kept_state(stored).broadcast if has_checkpoint else {}
    depths = bool(spec.encoder and spec.encoder.depths)
    shape = _shape(spec.backbone, spec.preprocessing.size, spec.trains, spec.interventions, depths)
    pin = spec.encoder.weights_sha256 if spec.encoder else None
    return WarmStart(weights, broadcast, spec.classes, pin, shape, trained_on(path))


def _is_unfinished(run: Path) -> bool:
    return (run / "checkpoint" / "state.json").exists() and not (run / "model").exists()


def _read_checkpoint(run: Path) -> WarmStart:
    origin = checkpoint.load_origin(run / "checkpoint")
    kept, settings = checkpoint.kept_state(run / "checkpoint"), Settings.from_flat(origin.settings)
    classes = spellings(name for site in _sources(origin) for name in site.classes).values()
    network = settings.backbone, settings.image_size, settings.trained_part
    shape = _shape(*network, settings.interventions, settings.depths)
    pin = origin.encoder_sha256
    return WarmStart(kept.weights, kept.broadcast, list(classes), pin, shape, trained_on(run))


def _sources(origin: Origin) -> list[SiteInfo]:
    return [site for site in (origin.sites or {}).values() if site.role == "source"]


def _shape(
    backbone: str, size: int | None, trains: str, interventions: Iterable[str], depths: bool
) -> dict[str, Any]:
    """The settings that shape a network, as users write them."""
    return {
        "backbone": backbone,
        "image-size": size,
        "trains": "frozen=false" if trains == "all" else f"tune={trains}",
        "tune": "head" if trains == "all" else trains,
        "interventions": list(interventions),
        "depths": depths,
    }


def trained_on(start: Path) -> list[str]:
    """Whose data is in this run or model. If a model does not say, its run may."""
    if _is_unfinished(start):
        origin = checkpoint.load_origin(start / "checkpoint")
        is_deployed = origin.settings.get("data") == AT_SITES
        names = {site.name if is_deployed else site.domain for site in _sources(origin)}
        return sorted({*origin.inherited, *names})
    file = model_files.find_description(start)
    if recorded := model_files.read_description(file).trained_on:
        return recorded
    with suppress(InputError):
        return read_result(file.parent.parent)["trained_on"]
    return [UNRECORDED]


def check_unseen(targets: Iterable[str], inherited: Iterable[str]) -> None:
    """Refuse a target whose data is in the model that the run starts from."""
    trained = set(map(name_key, inherited))
    if seen := [name for name in targets if name_key(name) in trained]:
        raise InputError(
            f"The model in 'start-from' was trained on {seen[0]!r}, so that is no unseen site. "
            "Hold out another, or unset 'start-from'."
        )


def inherit_images(start: Path, weights: Arrays, run: Path) -> None:
    """Note in the run's folder which images the `weights` that it starts from have seen."""
    pin = sha256(weights)
    model = start / "model" if _is_unfinished(start) else model_files.find_description(start).parent
    if earlier := find_seen(model, pin):
        inherit_seen(earlier, run / SEEN, pin)
