"""The scratch folder and the environment in which Flower's and Ray's processes run."""

import os
import socket
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedcausal_app.stored.files import cache_folder

SUPERLINK = (sys.executable, "-P", "-m", "fedcausal_app._flower.superlink")
# Ray's sockets lie 70 characters below the scratch folder, and their paths may have 103 at most.
_LONGEST_TEMP_FOLDER = 14


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder whose path is short enough to hold Ray's sockets."""
    temp = tempfile.gettempdir()
    is_short = len(temp) <= _LONGEST_TEMP_FOLDER or not os.access("/tmp", os.W_OK)
    parent = temp if is_short else "/tmp"
    with tempfile.TemporaryDirectory(prefix="fc", dir=parent, ignore_cleanup_errors=True) as name:
        yield Path(name)


@contextmanager
def using_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for a block, and then undo every change that was made in it."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def proxy_bypass() -> dict[str, str]:
    """Return the variables that keep loopback traffic, such as Flower's, off a web proxy."""
    bypass = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    bypass = ",".join(filter(None, [bypass, "127.0.0.1", "localhost"]))
    return {"NO_PROXY": bypass, "no_proxy": bypass}


def flower_environment() -> dict[str, str]:
    """Return the environment for Flower's programs: this one, with telemetry off."""
    environment = os.environ | proxy_bypass()
    # The children work in other folders, where a relative path would mean something else.
    for name in ("FEDCAUSAL_DATA", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME"):
        if environment.get(name):
            environment[name] = os.path.abspath(os.path.expanduser(environment[name]))
    return environment | {
        # Flower starts its own programs by name.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
        "FEDCAUSAL_CACHE": str(cache_folder().absolute()),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.1",
    }


def free_port() -> int:
    """Return a loopback port that is free at this moment."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def child_environment(scratch: Path, gpus: Sequence[str]) -> dict[str, str]:
    """Return the environment for a simulation that keeps its files in `scratch` and uses `gpus`."""
    environment = flower_environment()
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return environment | {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
        "FLWR_HOME": str(scratch / "flwr"),
        "RAY_ADDRESS": "local",
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # Ray's coming default, which it warns about
        "RAY_TMPDIR": str(scratch),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
