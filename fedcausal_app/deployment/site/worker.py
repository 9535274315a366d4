"""The process that serves a deployed site for one run. `relay` starts it."""

import os
import shutil
import socket
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
from flwr.app import RecordDict

from fedcausal_app.clients.relay import receive, send
from fedcausal_app.common.events import tell
from fedcausal_app.errors import InputError
from fedcausal_app.stored.files import read_json

if TYPE_CHECKING:
    from fedcausal_app.clients.runtime import SiteRuntime

_IDLE_SECONDS = 900  # it then gives back the GPU; a later message starts another worker


def _end(address: str) -> None:
    shutil.rmtree(Path(address).parent, ignore_errors=True)
    os._exit(0)


def _watch(node: int, note: Path, address: str) -> None:
    """End this process, even in the middle of a round, once its node or its run is gone."""
    with suppress(psutil.Error, InputError):
        process = psutil.Process(node)
        while process.status() != psutil.STATUS_ZOMBIE and read_json(note)["address"] == address:
            time.sleep(0.5)
    _end(address)


def _score_and_report(folder: Path, runtime: "SiteRuntime") -> None:
    """Score a model that has arrived on the site's held-out images. Nothing of this leaves."""
    from fedcausal_app.datasets.splits.sites import OneSite
    from fedcausal_app.experiment.reports import report_at_site, report_quietly
    from fedcausal_app.inference.model_files import read_as_at_site

    assert isinstance(runtime.data, OneSite)
    data = runtime.data.load(runtime.data.tested, runtime.plan.preprocessing)
    runtime.release()
    read_as_at_site(folder / "model", runtime.settings, data.scale)
    report_quietly(partial(report_at_site, data=data, settings=runtime.settings), folder)
    tell("note", f"The run's model is here: {folder / 'model'}")


def main() -> None:
    """Answer requests on the inherited socket until the run, the node or the patience ends."""
    profile, note, descriptor, node = sys.argv[1:]
    os.umask(0o077)  # for private state and cached images
    listener = socket.socket(fileno=int(descriptor))
    address = listener.getsockname()
    threading.Thread(target=_watch, args=(int(node), Path(note), address), daemon=True).start()

    from fedcausal_app.clients.deployed import DeployedSite

    site = DeployedSite(profile, _score_and_report)
    listener.settimeout(_IDLE_SECONDS)
    with suppress(TimeoutError):
        while True:
            with (
                Connection(listener.accept()[0].detach()) as connection,
                suppress(EOFError, ConnectionError),  # Flower ended the message's process
            ):
                kind, content = receive(connection)
                assert isinstance(content, RecordDict)
                send(connection, kind, site.respond(kind, content))
    _end(address)


if __name__ == "__main__":
    main()
