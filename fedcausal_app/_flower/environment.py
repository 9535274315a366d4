"""The environment of Flower's and Ray's processes: private, on loopback, and without telemetry."""

import os
import re
import secrets
import socket
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from fedcausal_app.stored.files import cache_folder

SUPERLINK = (
    *(sys.executable, "-P", "-m", "fedcausal_app._flower.superlink"),
    *("--host", "127.0.0.1", "--disable-runtime-dependency-installation"),
)
# Ray's sockets lie 70 characters below the scratch folder, and their paths may have 103 at most.
_LONGEST_TEMP_FOLDER = 14
_TOKEN = secrets.token_hex(32)  # one for the process, since Ray remembers the first that it reads


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder whose path is short enough to hold Ray's sockets."""
    temp = tempfile.gettempdir()
    is_short = len(temp) <= _LONGEST_TEMP_FOLDER or not os.access("/tmp", os.W_OK)
    parent = temp if is_short else "/tmp"
    with tempfile.TemporaryDirectory(prefix="fc", dir=parent, ignore_cleanup_errors=True) as name:
        yield Path(name)


def using_environment(variables: Mapping[str, str]) -> AbstractContextManager[object]:
    """Set environment variables for a block, and then undo every change that was made in it."""
    return patch.dict(os.environ, variables)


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
    store = environment.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
    if local := re.fullmatch(r"(sqlite:///|file:(?!/)|)([^:]+)", store):
        store = local[1] + os.path.abspath(local[2]) if store != "databricks" else store
    return environment | {
        "MLFLOW_TRACKING_URI": store,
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


def quieten_ray_in_simulation() -> None:
    """Call `quieten_ray` if this is Flower's simulation process, and do nothing in any other."""
    if "flwr.simulation.app" in sys.modules and find_spec("ray"):
        quieten_ray()


def quieten_ray() -> None:
    """Turn off Ray's usage reports, and keep it on loopback behind a token.

    Call it before Ray is imported.
    """
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if os.environ.get("RAY_ADDRESS", "local") == "local":
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback, on Linux too
        if not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            os.environ["RAY_AUTH_MODE"] = "token"
            os.environ.setdefault("RAY_AUTH_TOKEN", _TOKEN)
            raylet = import_module("ray._raylet")
            # Ray may have been imported already, and have read the variables then.
            raylet.Config.initialize("")
            raylet.AuthenticationTokenLoader.instance().reset_cache()

    from ray._private.node import Node

    start_api_server = Node.start_api_server

    # Without a dashboard this server only reports usage. It probes cloud metadata addresses even
    # when reports are off, and no setting stops that. Flower pins the version of Ray.
    def start_only_for_dashboard(node: Node, **arguments: Any) -> None:
        if arguments.get("include_dashboard"):
            start_api_server(node, **arguments)

    setattr(Node, "start_api_server", start_only_for_dashboard)  # noqa: B010
