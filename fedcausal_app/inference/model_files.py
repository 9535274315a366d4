"""A model's folder: how it is written, found and checked."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError
from torch import nn

from fedcausal_app.common.arrays import Arrays, join, select, sha256
from fedcausal_app.common.windows import Scale
from fedcausal_app.datasets.images.reader import Reader
from fedcausal_app.errors import InputError, as_input_error
from fedcausal_app.inference.model_spec import (
    RUN_SETTINGS,
    HeadSpec,
    ModelSpec,
    NumberFormat,
    ReaderSpec,
    TrainedPart,
)
from fedcausal_app.inference.site_fit import SiteFit
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.calibration import Calibration
from fedcausal_app.models.libraries.hub import from_hub, revision_of
from fedcausal_app.models.refit import Refit
from fedcausal_app.models.seeding import seeded
from fedcausal_app.planning.plan import Plan
from fedcausal_app.settings.layers import hub_model
from fedcausal_app.settings.schema import DataSettings
from fedcausal_app.stored import migrations
from fedcausal_app.stored.arrays import read_arrays, write_arrays
from fedcausal_app.stored.files import damaged, read_json, write_json
from fedcausal_app.stored.migrations import CHANGED, MODEL_FORMAT, model_checksum
from fedcausal_app.tasks import task_of

# Those that may leave a site, beside `model.json`. They hold no code.
SHARED_FILES = ("model.safetensors", "familiar.safetensors", "scores.json", "README.md")


def save_model(
    folder: Path,
    method: FedAvg,
    plan: Plan,
    *,
    classes: Sequence[str],
    weights: Arrays,
    calibration: Calibration,
    skipped: Sequence[str],
    reader: ReaderSpec,
    trained_on: Sequence[str],
    precision: str,
) -> None:
    """Write the weights, the calibration and `model.json`, which describes and pins both."""
    if calibration.familiar:
        write_arrays(folder / "familiar.safetensors", calibration.familiar)
    write_arrays(folder / "model.safetensors", weights)
    settings, is_users = plan.settings, ":" in plan.settings.algorithm
    stored = {key: value for key, value in settings.to_flat().items() if key in RUN_SETTINGS}
    stored["rounds"] = settings.rounds or 1  # without its `start-from`, 0 would be refused
    spec = ModelSpec(
        classes=list(classes),
        task=task_of(settings),
        method=settings.algorithm,
        options=method.flat_options(),
        run_settings=stored if is_users else {},
        head=None if is_users else _head_of(method, plan, classes),
        backbone=settings.backbone,
        image_tower_only=plan.image_tower_only,
        encoder=plan.encoder,
        trains=cast(TrainedPart, settings.trained_part),
        lora_rank=settings.lora_rank,
        tuned_blocks=settings.tuned_blocks,
        precision=cast(NumberFormat, precision),
        reader=reader,
        preprocessing=plan.preprocessing,
        interventions=settings.interventions,
        views=method.views,
        adapt=settings.adapt,
        weights_sha256=sha256(weights),
        temperature=calibration.temperature,
        prevalence=list(calibration.prevalence),
        familiar_sha256=sha256(calibration.familiar) if calibration.familiar else None,
        skipped=list(skipped),
        trained_on=list(trained_on),
    )
    write_description(folder, spec)


def _head_of(method: FedAvg, plan: Plan, classes: Sequence[str]) -> HeadSpec:
    with seeded(0):  # a head's arguments do not depend on its backbone, so an empty one serves
        model = method.build_model(Backbone(nn.Identity(), 1, plan.preprocessing), classes)
    return HeadSpec(kind=model.kind, arguments=model.arguments)


def write_description(folder: Path, spec: ModelSpec) -> None:
    """Write `model.json`, with its checksum."""
    write_json(folder / "model.json", description_of(spec))


def description_of(spec: ModelSpec) -> dict[str, Any]:
    """The content of `model.json`."""
    content = {"format": MODEL_FORMAT, **spec.model_dump(mode="json")}
    return content | {"check": model_checksum(content)}


def read_description(path: Path) -> ModelSpec:
    """Read a `model.json`. Raises `DamagedFileError` if it is invalid or has been edited."""
    content = read_json(path, MODEL_FORMAT)
    try:
        content = migrations.model_description(content)
        spec = ModelSpec.model_validate_json(json.dumps(content), strict=True)
        if content.get("check") != model_checksum(content):
            raise ValueError(CHANGED)
    except ValidationError as error:
        problem = error.errors()[0]
        parts = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
        raise damaged(path, ValueError(": ".join(filter(None, parts)))) from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(path, error) from None
    return spec


def read_as_at_site(folder: Path, settings: DataSettings, scale: Scale | None) -> None:
    """Make a site's copy of a model read images as that site did in the run."""
    spec = read_description(folder / "model.json")
    own = Reader.of(settings)
    reading = {"window": own.window, "ct_window": own.ct_window, "pinned": scale}
    changes = {
        "reader": spec.reader.model_copy(update=reading),
        "preprocessing": replace(spec.preprocessing, fit=settings.fit),
    }
    write_description(folder, spec.model_copy(update=changes))


def read_pinned(path: Path, expected_sha256: str | None) -> Arrays:
    """Read a file of arrays, and check it against the hash that `model.json` gives."""
    arrays = read_arrays(path)
    if sha256(arrays) != expected_sha256:
        raise damaged(path, ValueError("its hash is not the one in model.json"))
    return arrays


def read_calibration(folder: Path, spec: ModelSpec) -> Calibration:
    """The model's temperature and its flag for unfamiliar images, where it has them."""
    pinned = spec.familiar_sha256
    familiar = read_pinned(folder / "familiar.safetensors", pinned) if pinned else {}
    if spec.site:  # whose fit has its own temperature and prevalence
        return Calibration(1.0, familiar, spec.task)
    return Calibration(spec.temperature, familiar, spec.task, tuple(spec.prevalence))


def write_site_fit(folder: Path, site: SiteFit) -> dict[str, Any]:
    """Write the arrays of a site's fit, and return its fields of the `ModelSpec`."""
    arrays = join({"refit": site.refit.arrays}) | {"references": site.references}
    write_arrays(folder / "site.safetensors", arrays)
    return {"site": site.summary, "site_sha256": sha256(arrays)}


def read_site_fit(folder: Path, spec: ModelSpec) -> SiteFit | None:
    """What `calibrate` has added to the model, if anything."""
    if not spec.site:
        return None
    arrays = read_pinned(folder / "site.safetensors", spec.site_sha256)
    return SiteFit(spec.site, Refit(select(arrays, "refit")), arrays["references"])


def find_description(path: Path) -> Path:
    """The `model.json` of a run's or a model's folder, of a model's file, or of `hf:ORG/NAME`."""
    if repository := hub_model(path):
        return _download(repository)
    folder = path.parent if path.name in ("model.json", "model.safetensors") else path
    for candidate in (folder / "model" / "model.json", folder / "model.json"):
        if candidate.is_file():
            return candidate
    if alone := sorted(folder.glob("alone/*/model")):
        raise InputError(f"{path} has a model for each site. Give one, such as {alone[0].parent}.")
    raise InputError(f"There is no model in {path}. Give a finished run's folder, or its model/.")


def _download(repository: str) -> Path:
    """A model's files from the hub, all of one commit. Returns the path of its `model.json`."""
    advice = "Check its name, and that `fedcausal export --format hub` wrote it."
    with as_input_error(
        lambda reason: f"Cannot get the model hf:{repository} ({reason}). {advice}"
    ):
        description = from_hub(repository, ["model.json"])
        spec, pinned = read_description(description), revision_of([description])
        from_hub(pinned, ["model.safetensors"])
        if spec.familiar_sha256:
            from_hub(pinned, ["familiar.safetensors"])
    for optional in SHARED_FILES[2:]:
        with suppress(OSError):
            from_hub(pinned, [optional])
    return description
