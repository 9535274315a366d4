"""The `ray` engine: `flwr run` against a SuperLink that belongs to this run alone."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import joblib
import yaml

from fedcausal_app.clients.hardware import choose_device
from fedcausal_app.engines.bundle import write_app
from fedcausal_app.engines.environment import child_environment, scratch_folder
from fedcausal_app.engines.resources import Resources, divide, visible_gpus
from fedcausal_app.errors import InputError, RunError
from fedcausal_app.events import EVENTS_VARIABLE, Report
from fedcausal_app.methods import registry
from fedcausal_app.settings import Settings
from fedcausal_app.strategies.site_strategy import initial_backbone

# Flower hands each node one message every 0.1 s, so a node for each site is quickest.
_MOST_NODES = 64


def run_simulation(settings: Settings, sources: int, report: Report) -> None:
    if os.name == "nt":
        raise InputError("The 'ray' engine needs Linux, macOS or WSL. Set 'engine' to 'inline'.")
    # The server would find these faults too, but only after Flower and Ray have started.
    registry.create(settings)
    device = choose_device(settings.device)
    initial_backbone(settings)
    report({"event": "note", "text": "Starting Flower and Ray"})

    gpus = visible_gpus(device)
    resources = divide(sources, joblib.cpu_count(), len(gpus), settings.threads)
    # Ray shows each worker its own GPU as the first.
    settings = settings.model_copy(update={"threads": resources.threads, "device": device.type})

    with scratch_folder() as scratch:
        config, events = scratch / "settings.yaml", scratch / "events.jsonl"
        config.write_text(yaml.safe_dump(settings.to_flat()), encoding="utf-8")
        write_app(scratch / "app", settings.method, {"config": str(config)})
        events.touch()
        environment = child_environment(scratch, gpus) | {EVENTS_VARIABLE: str(events)}
        federation = federation_config(min(sources, _MOST_NODES), resources)
        _follow(scratch, federation, environment, report)


def federation_config(nodes: int, resources: Resources) -> str:
    # Ray's CPUs are only counted, so one each gives the number of workers that we want.
    return (
        f"num-supernodes={nodes} init-args-num-cpus={resources.workers} "
        f"client-resources-num-cpus=1 client-resources-num-gpus={resources.gpu_share}"
    )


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
