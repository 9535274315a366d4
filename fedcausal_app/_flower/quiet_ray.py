"""Keep the Ray that we or Flower's simulation start from reaching outside this machine."""

import os
import sys
from importlib.util import find_spec
from typing import Any


def quieten_ray_in_simulation() -> None:
    """Act only in Flower's simulation process, before it has started Ray."""
    if "flwr.simulation.app" in sys.modules and find_spec("ray"):
        quieten_ray()


def quieten_ray() -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if os.environ.get("RAY_ADDRESS", "local") == "local":
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback, on Linux too

    from ray._private.node import Node

    start_api_server = Node.start_api_server

    # Without a dashboard this server only reports usage. It probes cloud metadata addresses even
    # when reports are off, and no setting stops that. Flower pins the Ray that this reaches into.
    def start_only_for_dashboard(node: Node, **arguments: Any) -> None:
        if arguments.get("include_dashboard"):
            start_api_server(node, **arguments)

    setattr(Node, "start_api_server", start_only_for_dashboard)  # noqa: B010
