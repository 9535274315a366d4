"""Keep the Ray that we or Flower's simulation start to this machine, and to this user."""

import os
import secrets
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

_TOKEN = secrets.token_hex(32)  # one for the process, since Ray remembers the first that it reads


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
            _require_token()

    from ray._private.node import Node

    start_api_server = Node.start_api_server

    # Without a dashboard this server only reports usage. It probes cloud metadata addresses even
    # when reports are off, and no setting stops that. Flower pins the version of Ray.
    def start_only_for_dashboard(node: Node, **arguments: Any) -> None:
        if arguments.get("include_dashboard"):
            start_api_server(node, **arguments)

    setattr(Node, "start_api_server", start_only_for_dashboard)  # noqa: B010


def _require_token() -> None:
    os.environ["RAY_AUTH_MODE"] = "token"
    os.environ.setdefault("RAY_AUTH_TOKEN", _TOKEN)
    raylet = import_module("ray._raylet")
    # Ray may have been imported already, and have read the variables then.
    raylet.Config.initialize("")
    raylet.AuthenticationTokenLoader.instance().reset_cache()
