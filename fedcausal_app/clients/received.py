"""Keep the model that a run sends to a site at its end."""

import json
import shutil
import sys
from pathlib import Path

from fedcausal_app.common.arrays import sha256
from fedcausal_app.common.names import folder_name
from fedcausal_app.errors import RefusalError
from fedcausal_app.protocol.requests import Delivery
from fedcausal_app.settings import Settings
from fedcausal_app.stored.arrays import write_arrays
from fedcausal_app.stored.files import timestamp, write_json

MODELS = "models"  # in a site's state


def folder_of_model(state: Path, run_id: str) -> Path:
    """The folder around a run's `model/` in a site's state."""
    return state / MODELS / folder_name(run_id)


def keep_model(delivery: Delivery, settings: Settings, run_id: str, state: Path) -> Path:
    """Check the model against its hashes, and write it. Returns the folder around its `model/`."""
    description, familiar = json.loads(delivery.description), delivery.broadcast
    pins = description["weights_sha256"], description["familiar_sha256"]
    if pins != (sha256(delivery.weights), sha256(familiar) if familiar else None):
        raise RefusalError("The model that arrived does not have the hash that the server gave.")
    # The site's own settings name the code and the encoder, whatever the server wrote.
    description |= {"method": settings.algorithm, "backbone": settings.backbone}
    if description["settings"].keys() & {"method", "base-method", "base_method", "backbone"} or any(
        "." not in key for key in description["options"]
    ):
        raise RefusalError("The model that arrived names other code than the run's.")
    folder = folder_of_model(state, run_id)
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
    return folder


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
