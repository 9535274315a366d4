"""A model's folder: how it is written, found and checked."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fedcausal_app.arrays import Arrays, read_arrays, sha256, write_arrays
from fedcausal_app.compatibility import FIRST
from fedcausal_app.errors import InputError
from fedcausal_app.methods import registry
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.models.backbones import Backbone, build_backbone
from fedcausal_app.models.calibration import Calibration
from fedcausal_app.models.classifier import Classifier
from fedcausal_app.models.frozen import CachedBackbone, Encoder
from fedcausal_app.models.views import Views
from fedcausal_app.plan import Plan
from fedcausal_app.preprocessing import Preprocessing
from fedcausal_app.settings import Settings
from fedcausal_app.storage import damaged, write_json


def save_model(
    folder: Path,
    method: FedAvg,
    plan: Plan,
    classes: Sequence[str],
    weights: Arrays,
    calibration: Calibration,
) -> None:
    if calibration.familiar:
        write_arrays(folder / "familiar.safetensors", calibration.familiar)
    write_arrays(folder / "model.safetensors", weights)
    write_json(
        folder / "model.json",
        {
            "method": plan.settings.algorithm,
            "options": method.flat_options(),
            "backbone": plan.settings.backbone,
            "compatibility": plan.settings.compatibility,
            "encoder": plan.encoder and asdict(plan.encoder),
            "predict_views": plan.settings.predict_views,
            "adapt": plan.settings.adapt,
            "classes": list(classes),
            "preprocessing": asdict(plan.preprocessing),
            "weights_sha256": sha256(weights),
            "temperature": calibration.temperature,
            "familiar_sha256": sha256(calibration.familiar) if calibration.familiar else None,
        },
    )


def rebuild(description: dict[str, Any], weights: Arrays, name: str) -> tuple[Classifier, Views]:
    pinned = description["encoder"]
    release = description.get("compatibility", FIRST)
    settings = {key: description[key] for key in ("method", "predict_views")}
    settings |= {"compatibility": release}
    settings |= {"backbone": name, "frozen": bool(pinned), **description["options"]}
    method = registry.create(Settings.from_flat(settings))
    encoder = replace(Encoder.from_dict(pinned), name=name) if pinned else None
    preprocessing = Preprocessing(**description["preprocessing"])
    backbone: Backbone
    if encoder:
        backbone = CachedBackbone(encoder)
    else:
        backbone = build_backbone(name, preprocessing.size, compatibility=release)
    backbone.set_preprocessing(preprocessing)
    network = method.build_model(backbone, description["classes"])
    network.set_weights(weights)
    if encoder:
        network.backbone = encoder.load()
    return network, method.views


def read_calibration(folder: Path, description: dict[str, Any]) -> Calibration:
    """A model from before 0.1 has none."""
    path, pinned = folder / "familiar.safetensors", description.get("familiar_sha256")
    familiar = read_arrays(path) if pinned else {}
    if pinned and sha256(familiar) != pinned:
        raise damaged(path, ValueError("its hash is not the one in model.json"))
    if not 0 < (temperature := float(description.get("temperature", 1))) < math.inf:
        raise ValueError("its temperature is out of range")
    return Calibration(temperature, familiar)


def find_description(path: Path) -> Path:
    folder = path.parent if path.name in ("model.json", "model.safetensors") else path
    for candidate in (folder / "model" / "model.json", folder / "model.json"):
        if candidate.is_file():
            return candidate
    if alone := sorted(folder.glob("alone/*/model")):
        raise InputError(f"{path} has a model for each site. Give one, such as {alone[0].parent}.")
    raise InputError(f"There is no model in {path}. Give a finished run's folder, or its model/.")
