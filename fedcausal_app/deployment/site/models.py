"""The models that a site receives at the end of a run, with its own scores and report of each."""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedcausal_app.common.arrays import sha256
from fedcausal_app.common.names import folder_name
from fedcausal_app.datasets.checks.seen import SEEN
from fedcausal_app.errors import InputError, RefusalError
from fedcausal_app.protocol.requests import ModelRequest
from fedcausal_app.settings import Settings
from fedcausal_app.stored.arrays import write_arrays
from fedcausal_app.stored.files import read_json, timestamp, write_json

_MODELS = "models"  # in a site's state


def folder_of_model(state: Path, run_id: str) -> Path:
    """The folder around a run's `model/` in a site's state."""
    return state / _MODELS / folder_name(run_id)


def keep_model(delivery: ModelRequest, settings: Settings, folder: Path) -> None:
    """Check the model against its hashes, and write it to `model/` in the folder."""
    description, familiar = json.loads(delivery.description), delivery.broadcast
    pins = description["weights_sha256"], description["familiar_sha256"]
    if pins != (sha256(delivery.weights), sha256(familiar) if familiar else None):
        raise RefusalError("The model that arrived does not have the hash that the server gave.")
    # The site's own settings name the code and the encoder, whatever the server wrote.
    description |= {"method": settings.algorithm, "backbone": settings.backbone}
    if any("." not in key for key in description["options"]):
        raise RefusalError("The model that arrived names other code than the run's.")
    if familiar:
        write_arrays(folder / "model" / "familiar.safetensors", familiar)
    write_arrays(folder / "model" / "model.safetensors", delivery.weights)
    _copy_code(settings.algorithm, folder / "model")
    write_json(folder / "model" / "model.json", description)
    receipt = {
        "time": timestamp(),
        "method": settings.algorithm,
        "classes": description["classes"],
        "weights_sha256": pins[0],
    }
    write_json(folder / "receipt.json", receipt)


def seen_by_model(state: Path, weights_sha256: str) -> Path | None:
    """The list of this site's images that the run of a received model used."""
    for receipt in (state / _MODELS).glob("*/receipt.json"):
        if read_json(receipt)["weights_sha256"] == weights_sha256:
            return receipt.parent / SEEN
    return None


def _copy_code(method: str, folder: Path) -> None:
    """A method that came with the run is kept with its model, for `--trust-code`."""
    top = method.partition(":")[0].partition(".")[0]
    if ":" not in method or top == "fedcausal_app":
        return
    module = sys.modules[top]
    for root in getattr(module, "__path__", ()):
        shutil.copytree(root, folder / top, dirs_exist_ok=True)
    if not hasattr(module, "__path__"):
        shutil.copyfile(str(module.__file__), folder / f"{top}.py")


def list_models(state: Path) -> list[dict[str, Any]]:
    """Each model's folder, receipt and scores, the oldest first, and any fault in its files."""
    from fedcausal_app.inference.model_files import read_description, read_pinned

    models = []
    for receipt in (state / _MODELS).glob("*/receipt.json"):
        folder, fault = receipt.parent, None
        try:
            pin = read_description(folder / "model" / "model.json").weights_sha256
            read_pinned(folder / "model" / "model.safetensors", pin)
        except InputError as error:
            fault = str(error)
        scores, page = folder / "scores.json", folder / "report.html"
        local = {"path": str(folder / "model"), "fault": fault}
        local["report"] = str(page) if page.exists() else None
        models.append(read_json(receipt) | local | (read_json(scores) if scores.exists() else {}))
    return sorted(models, key=lambda model: model["time"])


def describe_model(model: dict[str, Any]) -> Iterator[str]:
    """An item of `list_models`, as lines of text."""
    yield model["path"]
    state = model["fault"] or f"Its weights have their hash, {model['weights_sha256'][:12]}."
    yield f"  {model['method']}, received {model['time']}. {state}"
    if scores := model.get("scores"):
        figures = "{accuracy:.1%} accuracy, {balanced_accuracy:.1%} balanced".format(**scores)
        yield f"  On {scores['count']:,} {model['images']} images here: {figures}."
    if model["report"]:
        yield f"  Report: {model['report']}"
