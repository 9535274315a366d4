"""The `ray` engine: `flwr run` against a SuperLink that belongs to this run alone."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import joblib
import torch
import yaml

from fedcausal_app.clients.hardware import choose_device
from fedcausal_app.engines.resources import Resources, divide
from fedcausal_app.errors import InputError, RunError
from fedcausal_app.events import EVENTS_VARIABLE, Report
from fedcausal_app.methods import registry
from fedcausal_app.settings import Settings
from fedcausal_app.storage import cache_folder
from fedcausal_app.strategies.site_strategy import initial_backbone

# Flower hands each node one message every 0.1 s, so a node for each site is quickest.
_MOST_NODES = 64
# Ray's sockets lie 70 characters below the scratch folder, and their paths may have 103 at most.
_LONGEST_TEMP_FOLDER = 14

# The bundle holds no code: both apps come from the environment that this process runs in.
_APP = """\
[project]
name = "fedcausal-app"
version = "0.0.0"
description = "One fedcausal run"
license = "Apache-2.0"

[tool.flwr.app]
publisher = "fedcausal"

[tool.flwr.app.components]
serverapp = "fedcausal_app.server_app:app"
clientapp = "fedcausal_app.client_app:app"

[tool.flwr.app.config]
config = {config}
"""


def run_simulation(settings: Settings, sources: int, report: Report) -> None:
    if os.name == "nt":
        raise InputError("The 'ray' engine needs Linux, macOS or WSL. Set 'engine' to 'inline'.")
    # The server would find these faults too, but only after Flower and Ray have started.
    registry.create(settings)
    device = choose_device(settings.device)
    initial_backbone(settings)
    report({"event": "note", "text": "Starting Flower and Ray"})

    gpus = _visible_gpus(device)
    resources = divide(sources, joblib.cpu_count(), len(gpus), settings.threads)
    # Ray shows each worker its own GPU as the first.
    settings = settings.model_copy(update={"threads": resources.threads, "device": device.type})

    temp = tempfile.gettempdir()
    is_short = len(temp) <= _LONGEST_TEMP_FOLDER or not os.access("/tmp", os.W_OK)
    with tempfile.TemporaryDirectory(prefix="fc", dir=temp if is_short else "/tmp") as name:
        scratch = Path(name)
        _write_app(scratch, settings)
        environment = _environment(scratch)
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        federation = federation_config(min(sources, _MOST_NODES), resources)
        _follow(scratch, federation, environment, report)


def federation_config(nodes: int, resources: Resources) -> str:
    # Ray's CPUs are only counted, so one each gives the number of workers that we want.
    return (
        f"num-supernodes={nodes} init-args-num-cpus={resources.workers} "
        f"client-resources-num-cpus=1 client-resources-num-gpus={resources.gpu_share}"
    )


def _visible_gpus(device: torch.device) -> list[str]:
    if device.type != "cuda":
        return []
    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",")[:count] if listed else [str(index) for index in range(count)]
    return names if device.index is None else [names[device.index]]


def _write_app(scratch: Path, settings: Settings) -> None:
    (scratch / "settings.yaml").write_text(yaml.safe_dump(settings.to_flat()), encoding="utf-8")
    (scratch / "app").mkdir()
    config = json.dumps(str(scratch / "settings.yaml"))
    (scratch / "app" / "pyproject.toml").write_text(_APP.format(config=config), encoding="utf-8")
    (scratch / "events.jsonl").touch()


def _environment(scratch: Path) -> dict[str, str]:
    environment = dict(os.environ)
    # The children work in the scratch folder, where a relative path would mean something else.
    for name in ("FEDCAUSAL_DATA", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME"):
        if environment.get(name):
            environment[name] = os.path.abspath(os.path.expanduser(environment[name]))
    bypass = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    bypass = ",".join(filter(None, [bypass, "127.0.0.1", "localhost"]))
    return environment | {
        EVENTS_VARIABLE: str(scratch / "events.jsonl"),
        "FEDCAUSAL_CACHE": str(cache_folder().absolute()),
        # Flower starts its own programs by name.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
        "NO_PROXY": bypass,
        "no_proxy": bypass,
        "FLWR_HOME": str(scratch / "flwr"),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "RAY_ADDRESS": "local",
        "RAY_TMPDIR": str(scratch),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def _follow(scratch: Path, federation: str, environment: dict[str, str], report: Report) -> None:
    """Start the supervisor, and relay the server's events until the run ends."""
    log = scratch / "flower.log"
    with (
        log.open("wb") as output,
        (scratch / "events.jsonl").open(encoding="utf-8") as events,
    ):
        supervisor = subprocess.Popen(
            [sys.executable, "-m", "fedcausal_app.engines.supervisor", str(scratch), federation],
            cwd=scratch,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C reaches us alone, and we end the rest in order
        )
        try:
            unread, is_alive = "", True
            while is_alive:
                time.sleep(0.1)
                is_alive = supervisor.poll() is None
                *lines, unread = (unread + events.read()).split("\n")
                for event in map(json.loads, lines):
                    if event["event"] == "bad-input":
                        raise InputError(event["text"])
                    if event["event"] == "failed":
                        raise RunError(event["text"], event["details"])
                    report(event)
                    if event["event"] == "finished":
                        return
        finally:
            supervisor.communicate()  # closes its input, which tells it to end everything
    details = log.read_text(encoding="utf-8", errors="replace")[-4000:]
    raise RunError("Flower's simulation stopped before the run ended.", details)
