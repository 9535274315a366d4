"""Pass a message to the site's resident worker.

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
from multiprocessing.connection import Connection
from pathlib import Path

from flwr.app import Error, RecordDict

from fedcausal_app._flower.serde import deserialize, serialize
from fedcausal_app.clients.profile import read_profile
from fedcausal_app.errors import DeclinedError, InputError
from fedcausal_app.protocol.failures import MACHINE_FAILED, discreet
from fedcausal_app.stored.files import read_json, write_json

GATED = "FEDCAUSAL_GATED"  # set for a bundle's code that the site's own node has let in
_WORKER = "fedcausal_app.deployment.site.worker"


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
        with Connection(_reach_worker(profile, run, node or os.getppid()).detach()) as worker:
            send(worker, kind, content)
            return receive(worker)[1]
    except (EOFError, ConnectionError):
        text = "its worker ended. If its memory ran out, set 'micro-batch' in its profile."
        return Error(MACHINE_FAILED, text)
    except (InputError, OSError) as error:
        return discreet(error)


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


def _reach_worker(profile: str, run: int, node: int) -> socket.socket:
    state = read_profile(profile).state
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A new run may bring new code, and a restarted node ends the worker of the old one.
    note, owner = state / "worker.json", {"run": run, "node": node}
    with suppress(InputError, OSError, KeyError):
        known = read_json(note)
        if known["owner"] == owner and Path(known["address"]).stat().st_uid == os.getuid():
            return _connect(known["address"])

    address = os.path.join(tempfile.mkdtemp(prefix="fedcausal-"), "socket")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        write_json(note, {"owner": owner, "address": address})
        arguments = [profile, str(note), str(listener.fileno()), str(owner["node"])]
        subprocess.Popen(
            [sys.executable, "-P", "-m", _WORKER, *arguments],
            env=os.environ
            | {
                "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))
            },  # with the app's own code
            cwd=os.path.dirname(address),  # which is empty, so no module is found by way of it
            stdin=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )
        return _connect(address)


def _connect(address: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection
