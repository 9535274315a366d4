"""A process that runs one simulation, and then kills every process that the simulation started.

It stops when the run does or when its standard input closes, which also happens if the process
that started it is killed.
"""

import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import tomli_w

from fedcausal_app._flower.environment import SUPERLINK, free_port

# Inherited by every descendant, so that one whose parent has died is still found.
_MARK = "FEDCAUSAL_SUPERVISOR"
_START_SECONDS = 300
_SIMULATING = ("--insecure", "--simulation")


def _pause() -> None:
    """Wait a moment, and exit if standard input has closed: nobody waits for the run any more."""
    if select.select([sys.stdin], [], [], 0.1)[0]:
        sys.exit()


def _start(scratch: Path, *command: str) -> subprocess.Popen[bytes]:
    environment = os.environ | {_MARK: str(scratch)}
    return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL)


def _listens(pid: int, port: int) -> bool:
    with suppress(psutil.Error):
        sockets = psutil.Process(pid).net_connections()
        return any(link.status == psutil.CONN_LISTEN and link.laddr[1] == port for link in sockets)
    return False


def _start_superlink(scratch: Path) -> tuple[subprocess.Popen[bytes], int]:
    """Return a SuperLink and its port. If another process takes the port first, try again."""
    deadline = time.monotonic() + _START_SECONDS
    for _ in range(3):
        port = free_port()
        superlink = _start(scratch, *SUPERLINK, *_SIMULATING, f"--port={port}")
        while superlink.poll() is None and time.monotonic() < deadline:
            if _listens(superlink.pid, port):
                return superlink, port
            _pause()
    sys.exit("The SuperLink did not start.")


def _run(scratch: Path, federation: str) -> None:
    superlink, port = _start_superlink(scratch)
    config = Path(os.environ["FLWR_HOME"], "config.toml")
    config.parent.mkdir(exist_ok=True)
    connection = {"address": f"127.0.0.1:{port}", "insecure": True}
    config.write_text(tomli_w.dumps({"superlink": {"own": connection}}))
    command = ["flwr", "run", str(scratch / "app"), "own", "--stream"]
    flwr = _start(scratch, *command, "--federation-config", federation)
    while flwr.poll() is None and superlink.poll() is None:
        _pause()


def _descendants(scratch: Path) -> list[psutil.Process]:
    """Return the simulation's living processes, the oldest first."""
    me = psutil.Process()
    children = set(me.children(recursive=True))
    alive = []
    for process in psutil.process_iter(["create_time"], ad_value=0):
        with suppress(psutil.Error, OSError):
            # Ray's workers overwrite their environment with a title, but stay in our session.
            is_ours = process != me and (
                process in children
                or os.getsid(process.pid) == me.pid
                or process.environ().get(_MARK) == str(scratch)
            )
            if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return sorted(alive, key=lambda process: process.info["create_time"])


def _end_descendants(scratch: Path) -> None:
    """Kill outright: a run's files are written atomically, and a gentle stop takes many seconds."""
    deadline = time.monotonic() + 30
    while (processes := _descendants(scratch)) and time.monotonic() < deadline:
        # Parents first, so that no server outlives its workers and takes them for absent sites.
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


def main() -> None:
    """Run the app in `SCRATCH/app`. The arguments are SCRATCH and a `--federation-config`."""
    scratch, federation = Path(sys.argv[1]), sys.argv[2]
    parent = os.getppid()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        _run(scratch, federation)
    finally:
        _end_descendants(scratch)
        if os.getppid() != parent:  # it died, so it cannot remove the folder
            shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main()
