"""A model's folder: how it is written, found and checked."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from fedcausal_app.common.arrays import Arrays, join, select, sha256
from fedcausal_app.common.names import spellings
from fedcausal_app.common.preprocessing import Fit, Preprocessing
from fedcausal_app.common.windows import Scale, Window
from fedcausal_app.compatibility import FIRST
from fedcausal_app.datasets.images.reader import Reader
from fedcausal_app.errors import InputError
from fedcausal_app.inference.site_fit import SiteFit, SiteSummary
from fedcausal_app.methods import registry
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.models.backbones import Backbone, build_backbone
from fedcausal_app.models.calibration import NO_UNFAMILIAR_FLAG, Calibration
from fedcausal_app.models.classifier import Classifier
from fedcausal_app.models.frozen import Encoder
from fedcausal_app.models.refit import Refit
from fedcausal_app.models.tuning import TunedBackbone
from fedcausal_app.models.views import Views
from fedcausal_app.planning.plan import Plan, backbone_over
from fedcausal_app.settings import Settings
from fedcausal_app.settings.schema import DataSettings
from fedcausal_app.stored.arrays import read_arrays, write_arrays
from fedcausal_app.stored.files import damaged, json_sha256, read_json, write_json

# The keys under the checksum. `method` and `backbone` are not, since code and encoders may move.
_CHECKED = ["classes", "preprocessing", "options", "predict_views", "compatibility", "temperature"]
_CHECKED += ["weights_sha256", "familiar_sha256"]
_CHECKED_IF_THERE = ["settings", "depth", "precision", "trained_on", "site", "site_sha256"]
# Further settings that shape the network or its predictions. A file of release 0.1 has none.
_SETTINGS = ["tune", "lora-rank", "tuned-blocks", "interventions", "average-views"]

_Channels = Annotated[list[FiniteFloat], Field(min_length=3, max_length=3)]


class _Preprocessing(BaseModel, strict=True):
    size: int = Field(ge=1, le=4096)
    crop: float = Field(gt=0, le=1)
    interpolation: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
    mean: _Channels
    std: Annotated[list[Annotated[FiniteFloat, Field(gt=0)]], Field(min_length=3, max_length=3)]
    squeeze: bool = False
    bgr: bool = False
    fit: Fit = "own"


class _Depth(BaseModel, strict=True):
    window: Annotated[list[FiniteFloat], Field(min_length=2, max_length=2)] | None = None
    scales: list[_Channels] = []
    pinned: _Channels | None = None


class _Encoder(BaseModel, strict=True):
    preprocessing: _Preprocessing


class _Description(BaseModel, strict=True):
    method: str
    backbone: str
    options: dict[str, Any]
    encoder: _Encoder | None
    predict_views: int
    adapt: bool
    classes: list[str] = Field(min_length=2)
    preprocessing: _Preprocessing
    temperature: FiniteFloat = Field(1.0, gt=0)
    skipped: list[str] = []
    settings: dict[str, Any] = {}
    depth: _Depth = _Depth()
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    trained_on: list[str] = []
    site: SiteSummary | None = None


def save_model(
    folder: Path,
    method: FedAvg,
    plan: Plan,
    classes: Sequence[str],
    weights: Arrays,
    calibration: Calibration,
    skipped: Sequence[str],
    depth: tuple[Window | None, Sequence[Scale]] = (None, ()),
    trained_on: Sequence[str] = (),
    precision: str = "fp32",
) -> None:
    """Write the weights, the calibration and `model.json`, which describes and pins both."""
    if calibration.familiar:
        write_arrays(folder / "familiar.safetensors", calibration.familiar)
    write_arrays(folder / "model.safetensors", weights)
    flat = plan.settings.to_flat()
    description = {
        "method": plan.settings.algorithm,
        "options": method.flat_options(),
        "backbone": plan.settings.backbone,
        "compatibility": plan.settings.compatibility,
        "encoder": plan.encoder and asdict(plan.encoder),
        "predict_views": plan.settings.predict_views,
        "settings": {key: flat[key] for key in _SETTINGS},
        "adapt": plan.settings.adapt,
        "classes": list(classes),
        "preprocessing": asdict(plan.preprocessing),
        "depth": {"window": depth[0], "scales": depth[1]},
        "weights_sha256": sha256(weights),
        "temperature": calibration.temperature,
        "familiar_sha256": sha256(calibration.familiar) if calibration.familiar else None,
        "skipped": list(skipped),
        "precision": precision,
        "trained_on": list(trained_on),
    }
    write_description(folder, description)


def write_description(folder: Path, description: dict[str, Any]) -> None:
    """Write `model.json`, with its checksum."""
    write_json(folder / "model.json", description | {"check": _checksum(description)})


def read_as_at_site(folder: Path, settings: DataSettings, scale: Scale | None) -> None:
    """Make a site's copy of a model read images as that site did in the run."""
    description = read_description(folder / "model.json")
    description["depth"] |= {"window": settings.fixed_window, "pinned": scale}
    description["preprocessing"]["fit"] = settings.fitting
    write_description(folder, description)


def read_description(path: Path) -> dict[str, Any]:
    """Read a `model.json`. Raises `DamagedFileError` if it is invalid or has been edited."""
    description = read_json(path)
    try:
        checked = _Description.model_validate(description)
        if "check" in description and description["check"] != _checksum(description):
            raise ValueError("it has been changed since the run wrote it")
        # A file of release 0.1 has no checksum, so these two checks catch what edits they can.
        if checked.classes != list(spellings(checked.classes).values()):
            raise ValueError("its classes are not in the order of the model's outputs")
        own = checked.preprocessing.model_copy(update={"fit": "own"})
        if checked.encoder and checked.encoder.preprocessing != own:
            raise ValueError("its preprocessing is not its encoder's")
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise damaged(path, ValueError(f"{place}: {problem['msg']}")) from None
    except ValueError as error:
        raise damaged(path, error) from None
    return description


def skipped_in(description: Mapping[str, Any]) -> list[str]:
    """What the model lacks, in sentences. A model of release 0.1 does not say why."""
    if "skipped" in description:
        return list(description["skipped"])
    lacks_flag = not description.get("familiar_sha256")
    return [f"{NO_UNFAMILIAR_FLAG}: its run did not fit that."] if lacks_flag else []


def reader_of(description: Mapping[str, Any]) -> Reader:
    """The reader that gives new images as the model's run read its own."""
    depth = _Depth.model_validate(description.get("depth", {}))
    window = (depth.window[0], depth.window[1]) if depth.window else None
    scales = tuple(Scale(*scale) for scale in depth.scales)
    pinned = Scale(*depth.pinned) if depth.pinned else None
    is_old = description.get("compatibility", "0.1") == "0.1"
    return Reader(
        window, scales, pinned, measures=False, per_image_window=is_old, eight_bit_colour=is_old
    )


def _checksum(description: Mapping[str, Any]) -> str:
    keys = [*_CHECKED, *(key for key in _CHECKED_IF_THERE if key in description)]
    return json_sha256([description.get(key) for key in keys])


def rebuild(description: dict[str, Any], weights: Arrays, name: str) -> tuple[Classifier, Views]:
    """Build the described network on the backbone `name`, and load its weights."""
    pinned = description["encoder"]
    release = description.get("compatibility", FIRST)
    given = {key: description[key] for key in ("method", "predict_views")}
    given |= {"backbone": name, **description.get("settings", {})}
    settings = Settings.from_flat(
        given | {k: v for k, v in description["options"].items() if "leave-out" not in k}
    )
    settings = settings.model_copy(update={"frozen": bool(pinned) and not settings.is_tuned})
    method = registry.create(settings)
    encoder = replace(Encoder.from_dict(pinned), name=name) if pinned else None
    preprocessing = Preprocessing(**description["preprocessing"])
    backbone: Backbone
    if encoder:
        backbone = backbone_over(encoder, settings)
    else:
        backbone = build_backbone(name, preprocessing.size, compatibility=release)
    backbone.set_preprocessing(preprocessing)
    network = method.build_model(backbone, description["classes"])
    network.set_weights(weights)
    network.compatibility = release
    if isinstance(backbone, TunedBackbone):
        backbone.merge()
    elif encoder:
        network.backbone = encoder.load()
    return network, method.views


def read_pinned(path: Path, expected_sha256: str) -> Arrays:
    """Read a file of arrays, and check it against the hash that `model.json` gives."""
    arrays = read_arrays(path)
    if sha256(arrays) != expected_sha256:
        raise damaged(path, ValueError("its hash is not the one in model.json"))
    return arrays


def read_calibration(folder: Path, description: dict[str, Any]) -> Calibration:
    """The model's temperature and its flag for unfamiliar images, where it has them."""
    pinned = description.get("familiar_sha256")
    familiar = read_pinned(folder / "familiar.safetensors", pinned) if pinned else {}
    # A site's own fit includes the temperature.
    return Calibration(
        1.0 if description.get("site") else source_temperature(description), familiar
    )


def source_temperature(description: Mapping[str, Any]) -> float:
    """The temperature that the model's run fitted at its sources."""
    return float(description.get("temperature", 1))


def write_site_fit(folder: Path, site: SiteFit) -> dict[str, Any]:
    """Write the arrays of a site's fit, and return its part of the description."""
    arrays = join({"refit": site.refit.arrays}) | {"references": site.references}
    write_arrays(folder / "site.safetensors", arrays)
    return {"site": site.summary.model_dump(), "site_sha256": sha256(arrays)}


def read_site_fit(folder: Path, description: dict[str, Any]) -> SiteFit | None:
    """What `calibrate` has added to the model, if anything."""
    if not description.get("site"):
        return None
    arrays = read_pinned(folder / "site.safetensors", description["site_sha256"])
    summary = SiteSummary.model_validate(description["site"])
    return SiteFit(summary, Refit(select(arrays, "refit")), arrays["references"])


def find_description(path: Path) -> Path:
    """The `model.json` of a run's folder, of a model's folder, or beside a model's file."""
    folder = path.parent if path.name in ("model.json", "model.safetensors") else path
    for candidate in (folder / "model" / "model.json", folder / "model.json"):
        if candidate.is_file():
            return candidate
    if alone := sorted(folder.glob("alone/*/model")):
        raise InputError(f"{path} has a model for each site. Give one, such as {alone[0].parent}.")
    raise InputError(f"There is no model in {path}. Give a finished run's folder, or its model/.")
