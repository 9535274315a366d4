"""The models that a site has received, with its own scores and report of each."""

from pathlib import Path
from typing import Any

from fedcausal_app.clients.received import MODELS
from fedcausal_app.errors import InputError
from fedcausal_app.stored.files import read_json


def list_models(state: Path) -> list[dict[str, Any]]:
    """Each model's folder, receipt and scores, the oldest first, and any fault in its files."""
    from fedcausal_app.inference.model_files import read_description, read_pinned

    found = []
    for receipt in (state / MODELS).glob("*/receipt.json"):
        folder, fault = receipt.parent, None
        try:
            pin = read_description(folder / "model" / "model.json")["weights_sha256"]
            read_pinned(folder / "model" / "model.safetensors", pin)
        except InputError as error:
            fault = str(error)
        scores, page = folder / "scores.json", folder / "report.html"
        own = {"path": str(folder / "model"), "fault": fault}
        own["report"] = str(page) if page.exists() else None
        found.append(read_json(receipt) | own | (read_json(scores) if scores.exists() else {}))
    return sorted(found, key=lambda one: one["time"])
