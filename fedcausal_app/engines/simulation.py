"""The `ray` engine: `flwr run` against a SuperLink that belongs to this run alone."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import joblib

from fedcausal_app._flower.environment import child_environment, scratch_folder
from fedcausal_app.common.events import EVENTS_VARIABLE, EventSink, pass_on
from fedcausal_app.engines.bundle import write_app
from fedcausal_app.engines.gpu_probe import cluster_has_gpus, probe_device
from fedcausal_app.engines.resources import MOST_WORKERS_PER_GPU, Resources, divide, visible_gpus
from fedcausal_app.errors import InputError, RunError
from fedcausal_app.experiment.orders import TrainOrder
from fedcausal_app.planning.plan import Plan, with_backbone
from fedcausal_app.settings import Settings

# Flower hands each node one message every 0.1 s, so a node for each site is quickest.
_MOST_NODES = 64


def run_simulation(settings: Settings, sources: int, sink: EventSink, resume: bool) -> None:
    """Do a whole run of `sources` training sites in Flower's simulation, and wait for its end.

    The run goes on in `server_app.main`, which Flower starts in another process.
    """
    if os.name == "nt":
        raise InputError("The 'ray' engine needs Linux, macOS or WSL. Set 'engine' to 'inline'.")
    # The server would find these faults too, but only after Flower and Ray have started.
    device, free = (None, None) if settings.cluster else probe_device(settings.device)
    with_backbone(Plan(settings))
    sink({"event": "note", "text": "Starting Flower and Ray"})

    nodes, by_user = min(sources, _MOST_NODES), settings.given()  # before threads are filled in
    gpus = visible_gpus(device) if device else []
    if device:
        resources = divide(sources, joblib.cpu_count(), len(gpus), settings.threads, free)
        # Ray shows each worker its own GPU as the first.
        settings = settings.model_copy(update={"threads": resources.threads, "device": device.type})
        federation = federation_config(nodes, resources)
    else:
        settings = settings.model_copy(update={"threads": settings.threads or 1})
        has_gpus = cluster_has_gpus(str(settings.cluster), settings.device)
        gpu_share = 1 / MOST_WORKERS_PER_GPU if has_gpus else 0.0
        federation = (  # a Ray cluster knows its own cores and GPUs
            f"num-supernodes={nodes} client-resources-num-cpus={settings.threads} "
            f"client-resources-num-gpus={gpu_share}"
        )

    with scratch_folder() as scratch:
        order = TrainOrder(settings.given(), given=by_user, resume=resume)
        write_app(scratch / "app", order, settings.algorithm)
        environment = child_environment(scratch, gpus)
        if settings.cluster:
            environment["RAY_ADDRESS"] = settings.cluster
            del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"], environment["RAY_TMPDIR"]
        _start_and_follow(scratch, federation, environment, sink)


def federation_config(nodes: int, resources: Resources) -> str:
    """Return the `--federation-config` of `flwr run` for a simulation on this machine."""
    # Ray's CPUs are only counted, so one each gives the number of workers that we want.
    return (
        f"num-supernodes={nodes} init-args-num-cpus={resources.workers} "
        f"client-resources-num-cpus=1 client-resources-num-gpus={resources.gpu_share}"
    )


def _start_and_follow(
    scratch: Path, federation: str, environment: dict[str, str], sink: EventSink
) -> None:
    """Start the supervisor, and relay the server's events until the run ends."""
    log = scratch / "flower.log"
    with log.open("wb") as output, open(scratch / "events.jsonl", "w+", encoding="utf-8") as events:
        supervisor = subprocess.Popen(
            [sys.executable, "-m", "fedcausal_app.engines.supervisor", str(scratch), federation],
            cwd=scratch,
            env=environment | {EVENTS_VARIABLE: events.name},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C reaches us alone, and we end the rest in order
        )
        try:
            unread = ""
            is_alive = True
            while is_alive:
                time.sleep(0.1)
                is_alive = supervisor.poll() is None
                *lines, unread = (unread + events.read()).split("\n")
                if any(pass_on(json.loads(line), sink) for line in lines):
                    return
        finally:
            supervisor.communicate()  # closes its input, which tells it to end everything
    details = log.read_text(encoding="utf-8", errors="replace")[-4000:]
    raise RunError("Flower's simulation stopped before the run ended.", details)
