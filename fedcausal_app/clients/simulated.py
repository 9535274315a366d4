"""A simulated node, which hosts its partition of the sites."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from flwr.app import RecordDict

from fedcausal_app.clients.handlers import respond
from fedcausal_app.clients.runtime import SiteRuntime
from fedcausal_app.datasets import open_data
from fedcausal_app.errors import InputError
from fedcausal_app.planning.plan import Plan
from fedcausal_app.protocol.packing import pack, unpack
from fedcausal_app.protocol.requests import REQUESTS, RollCall
from fedcausal_app.settings.schema import AT_SITES
from fedcausal_app.stored.files import secret_in

_NO_DATA = """A node has no data. Start it with --node-config "profile='/path/site.yaml'"."""


@lru_cache(maxsize=1)
def runtime_for(text: str) -> SiteRuntime:
    """The runtime for a plan in JSON. A process keeps that of its latest run."""
    plan = Plan.from_json(text)
    if plan.settings.data == AT_SITES:
        raise InputError(_NO_DATA)
    return simulated_runtime(plan)


def simulated_runtime(plan: Plan) -> SiteRuntime:
    """The simulated sites of a run, which share one data folder."""
    data, state = open_data(plan.settings), Path(plan.settings.out) / "sites"
    return SiteRuntime(plan, data, state, secret_in(state) if plan.settings.dp else b"")


def serve_simulated(kind: str, content: RecordDict, node: Mapping[str, Any]) -> RecordDict:
    """Answer one request. `node` is the node config that Flower's simulation gives."""
    request = unpack(REQUESTS[kind], content)
    if not {"partition-id", "num-partitions"} <= node.keys():
        raise InputError(_NO_DATA)
    if isinstance(request, RollCall):
        index, count = int(node["partition-id"]), int(node["num-partitions"])
        request = request.replace(partition=index, partitions=count)
    return pack(respond(runtime_for(request.plan), request))
