"""Ask which GPUs a simulation can use, in a process that then ends.

In the launcher itself, CUDA would hold some hundred MB of a card for the whole run.
"""

import json
import os
import subprocess
import sys
from contextlib import suppress
from typing import Any

import torch

from fedcausal_app._flower.environment import quieten_ray
from fedcausal_app.common.events import listening, warn_once
from fedcausal_app.common.hardware import choose_device
from fedcausal_app.errors import InputError, RunError

_SECONDS = 120


def probe_device(name: str) -> tuple[torch.device, int | None]:
    """`choose_device`, and the free bytes of the fullest GPU that it allows."""
    if name == "cpu" or not torch.cuda.device_count():  # counting starts no context
        return choose_device(name), None
    answer = _ask("device", name)
    for text in answer["warnings"]:
        warn_once(text)
    if "error" in answer:
        raise InputError(answer["error"])
    return torch.device(answer["device"]), answer["free"]


def cluster_has_gpus(address: str, device: str) -> bool:
    """Whether the sites are to ask a Ray cluster for GPUs."""
    if device.startswith("cuda:"):
        raise InputError("In a cluster, Ray picks each worker's card. Set device=cuda.")
    return bool(_ask("cluster", address)["gpus"]) if device == "auto" else device == "cuda"


def _ask(question: str, argument: str) -> dict[str, Any]:
    command = [sys.executable, "-m", __name__, question, argument]
    reason = "no answer"
    with suppress(subprocess.TimeoutExpired):
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS)
        if not done.returncode:
            return dict(json.loads(done.stdout.splitlines()[-1]))
        reason = done.stderr
    raise RunError(f"Cannot ask the {question} {argument!r} for its GPUs. Check its name.", reason)


def _about_device(name: str) -> dict[str, Any]:
    warnings: list[str] = []
    try:
        with listening(lambda event: warnings.append(event["text"])):
            device = choose_device(name)
    except InputError as error:
        return {"error": str(error), "warnings": warnings}
    cards = range(torch.cuda.device_count()) if device.index is None else [device.index]
    free = (
        min(torch.cuda.mem_get_info(card)[0] for card in cards) if device.type == "cuda" else None
    )
    return {"device": str(device), "free": free, "warnings": warnings}


def _about_cluster(address: str) -> dict[str, Any]:
    os.environ["RAY_ADDRESS"] = address
    quieten_ray()
    import ray

    ray.init(address)
    return {"gpus": ray.cluster_resources().get("GPU", 0)}


if __name__ == "__main__":
    print(
        json.dumps({"device": _about_device, "cluster": _about_cluster}[sys.argv[1]](sys.argv[2]))
    )
