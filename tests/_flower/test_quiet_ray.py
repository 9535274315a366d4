"""What `_flower/environment.py` assumes of Ray and Flower. No test here starts Ray.

`tests/engines/test_ray.py` checks the outcome on a real one.
"""

import os
import subprocess
import sys
from importlib.metadata import entry_points
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from ray._private.node import Node

from fedcausal_app._flower.environment import (
    quieten_ray,
    quieten_ray_in_simulation,
    using_environment,
)

ADDRESS_AND_REPORTS = """
import flwr.simulation.app
import fedcausal_app.client_app
from ray._common.usage.usage_lib import usage_stats_enabled
from ray._private import ray_constants
print(ray_constants.ENABLE_RAY_CLUSTER, usage_stats_enabled())
"""


@pytest.fixture
def started(monkeypatch):
    """The calls that reach Ray's own `start_api_server`. What `quieten_ray` changes is undone."""
    calls = []
    monkeypatch.setattr(Node, "start_api_server", lambda node, **arguments: calls.append(arguments))
    with using_environment({}):
        yield calls


def start_head(include_dashboard):
    """Ray's own start of a head node, in which every step but the API server does nothing."""
    node = MagicMock(_gcs_address=None, _gcs_client=None)
    node._ray_params = SimpleNamespace(
        include_dashboard=include_dashboard, no_monitor=True, ray_client_server_port=None
    )
    node.start_api_server = Node.start_api_server.__get__(node)
    Node.start_head_processes(node)


def test_a_head_node_starts_its_api_server_only_for_a_dashboard(started):
    start_head(include_dashboard=False)
    assert len(started) == 1  # once Ray no longer does this, the patch can go
    quieten_ray()
    start_head(include_dashboard=False)
    start_head(include_dashboard=True)
    assert [call["include_dashboard"] for call in started] == [False, True]


def test_it_acts_only_in_the_process_of_flowers_simulation(started, monkeypatch):
    (program,) = entry_points(group="console_scripts", name="flwr-simulation")
    monkeypatch.delitem(sys.modules, program.module, raising=False)
    quieten_ray_in_simulation()
    start_head(include_dashboard=False)
    assert len(started) == 1

    monkeypatch.setitem(sys.modules, program.module, SimpleNamespace())
    quieten_ray_in_simulation()
    start_head(include_dashboard=False)
    assert len(started) == 1


def test_importing_the_client_app_in_a_simulation_keeps_ray_on_loopback_and_silent():
    """Ray reads its variables when it is imported, so Flower must not have imported it yet."""
    environment = {name: value for name, value in os.environ.items() if "RAY_" not in name}
    command = [sys.executable, "-c", ADDRESS_AND_REPORTS]
    assert subprocess.check_output(command, env=environment, text=True) == "False False\n"
