"""A simulated node, which hosts its partition of the sites."""

import json
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from flwr.app import RecordDict

from fedcausal_app.clients.fingerprint import secret_in
from fedcausal_app.clients.runtime import SiteRuntime
from fedcausal_app.datasets import open_data
from fedcausal_app.errors import InputError
from fedcausal_app.plan import Plan
from fedcausal_app.settings.schema import AT_SITES
from fedcausal_app.wire import Parcel


@lru_cache(maxsize=1)
def runtime_for(text: str) -> SiteRuntime:
    return simulated_runtime(Plan.from_json(text))


def simulated_runtime(plan: Plan) -> SiteRuntime:
    """The simulated sites of a run, which share one data folder."""
    data, state = open_data(plan.settings), Path(plan.settings.out) / "sites"
    return SiteRuntime(plan, data, state, secret_in(state) if plan.settings.dp else b"")


def serve_simulated(kind: str, content: RecordDict, node: Mapping[str, Any]) -> RecordDict:
    request = Parcel.unpack(content)
    is_simulated = {"partition-id", "num-partitions"} <= node.keys()
    if not is_simulated or json.loads(request.info["plan"])[1]["data"] == AT_SITES:
        raise InputError(
            """A node has no data. Start it with --node-config "profile='/path/site.yaml'"."""
        )
    request.info.update(partition=int(node["partition-id"]), partitions=int(node["num-partitions"]))
    return runtime_for(request.info["plan"]).handle(kind, request).pack()
