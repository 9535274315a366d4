"""The link between a site's node and its resident worker: requests, replies and progress.

The worker imports torch and loads the images once for a run, and a crash of it spares the node.
It is reached through a socket that only its user can open.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path

import psutil
from flwr.app import Error, RecordDict

from fedcausal_app._flower.serde import deserialize, serialize
from fedcausal_app.common.events import Event
from fedcausal_app.deployment.site.profile import read_profile
from fedcausal_app.errors import DeclinedError, InputError
from fedcausal_app.protocol import requests
from fedcausal_app.protocol.failures import MACHINE_FAILED, redacted_error
from fedcausal_app.protocol.replies import Activity, StatusReply
from fedcausal_app.stored.files import atomic, read_json, write_json

GATED = "FEDCAUSAL_GATED"  # set for a bundle's code that the site's own node has let in
_WORKER = "fedcausal_app.deployment.site.worker"
_ACTIVITIES: dict[str, Activity] = {
    requests.RollCall.kind: "starting",
    requests.TrainRequest.kind: "training",
    requests.ValidationRequest.kind: "validating",
    requests.TestRequest.kind: "testing",
    requests.EvaluationRequest.kind: "scoring the model",
    requests.Delivery.kind: "scoring the model",
}
_JOBS: dict[str, Activity] = {"Reading": "reading", "Encoding": "encoding"}
_OVERLOADED, _LEAST_FREE_MEMORY = 3, 0.05  # processes that wait for each core, and a share


def relay(
    profile: str, run: int, kind: str, content: RecordDict, node: int | None = None
) -> RecordDict | Error:
    """The worker's reply to one request. A worker is started if the run has none.

    It ends with the process `node`. Unset, that is the one that started this ClientApp.
    """
    try:
        is_gated = node or os.environ.get(GATED)
        if not is_gated and read_profile(profile).accept != "any":
            raise DeclinedError(
                "Flower's own node runs any code. Start the site with `fedcausal deploy site`, or "
                "write `accept: any` in its profile."
            )
        with _reach_worker(profile, run, node or os.getppid()) as worker:
            send(worker, kind, content)
            return receive(worker)[1]
    except (EOFError, ConnectionError):
        text = "its worker ended. If its memory ran out, set 'micro-batch' in its profile."
        return Error(MACHINE_FAILED, text)
    except (InputError, OSError) as error:
        return redacted_error(error)


def send(connection: Connection, kind: str, content: RecordDict | Error) -> None:
    """Write a request, a reply or an error to the socket."""
    error = [content.code, content.reason] if isinstance(content, Error) else None
    connection.send_bytes(json.dumps([kind, error]).encode())
    if isinstance(content, RecordDict):
        connection.send_bytes(serialize(content))


def receive(connection: Connection) -> tuple[str, RecordDict | Error]:
    """Read what `send` wrote: the message's type and its content."""
    kind, error = json.loads(connection.recv_bytes())
    if error:
        return kind, Error(*error)
    return kind, deserialize(connection.recv_bytes())


def _reach_worker(profile: str, run: int, node: int) -> Connection:
    state = read_profile(profile).state
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A new run may bring new code, and a restarted node ends the worker of the old one.
    note, owner = state / "worker.json", {"run": run, "node": node}
    with suppress(InputError, OSError, KeyError):
        known = read_json(note)
        if known["owner"] == owner and Path(known["address"]).stat().st_uid == os.getuid():
            return Client(known["address"])

    address = os.path.join(tempfile.mkdtemp(prefix="fedcausal-"), "socket")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        write_json(note, {"owner": owner, "address": address})
        arguments = [profile, str(note), str(listener.fileno()), str(node)]
        python_path = os.pathsep.join(map(os.path.abspath, sys.path))  # with the app's own code
        subprocess.Popen(
            [sys.executable, "-P", "-m", _WORKER, *arguments],
            env=os.environ | {"PYTHONPATH": python_path},
            cwd=os.path.dirname(address),  # which is empty, so no module is found by way of it
            stdin=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )
        return Client(address)


class Progress:
    """What a site is busy with. Its worker notes that in `progress.json`, for its node to tell."""

    def __init__(self, state: Path) -> None:
        self._path = state / "progress.json"
        self._activity: Activity = "idle"

    def begin(self, kind: str | None) -> None:
        """At the node: work on a request of this kind begins, or without one it has ended."""
        self._activity = _ACTIVITIES.get(kind, "computing") if kind else "idle"
        with suppress(OSError):
            self._path.unlink()

    def note(self, event: Event, may_count: bool) -> None:
        """At the worker: a job has advanced. Its counts are withheld under a privacy mode."""
        activity = _JOBS.get(event["text"].partition(" ")[0])
        with suppress(OSError):  # progress is not worth a failure
            if not activity or event["done"] == event["total"]:
                return self._path.unlink()
            done, total = (event["done"], event["total"]) if may_count else (0, 0)
            status = StatusReply(activity=activity, done=done, total=total)
            with atomic(self._path, sole_writer=True, durable=False) as scratch:
                scratch.write_text(status.model_dump_json())
        return None

    def read(self, is_this_run: bool) -> StatusReply:
        """At the node: the reply to a `StatusRequest`."""
        status = StatusReply(activity=self._activity if is_this_run else "busy with another run")
        if is_this_run:
            with suppress(OSError, ValueError):
                status = StatusReply.model_validate_json(self._path.read_bytes())
        memory = psutil.virtual_memory()
        return status.replace(
            lacks_cpu=psutil.getloadavg()[0] > _OVERLOADED * (os.cpu_count() or 1),
            lacks_memory=memory.available < _LEAST_FREE_MEMORY * memory.total,
        )
