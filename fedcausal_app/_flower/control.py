"""A client for the SuperLink's control routes, which Flower offers only through its CLI."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from flwr.cli.build import build_fab_from_disk
from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE
from flwr.proto import control_pb2 as requests
from flwr.proto.fab_pb2 import Fab
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.control.control_http_client import ControlHttpClient

# A SuperLink takes a node's signed request only if its age, in seconds, lies between these.
MIN_REQUEST_AGE = -SYSTEM_TIME_TOLERANCE
MAX_REQUEST_AGE = TIMESTAMP_TOLERANCE + SYSTEM_TIME_TOLERANCE
_SECONDS_FOR_A_LOG = 3


class NodeStatus(NamedTuple):
    """A SuperNode in the SuperLink's registry. Its `status` is "online" while it is connected."""

    node_id: int
    name: str
    status: str
    public_key: bytes
    last_heard: float = 0  # seconds since 1970, if it has ever connected


class RunStatus(NamedTuple):
    """A run. Its `state` is pending, starting or running, or else completed, failed or stopped."""

    run_id: int
    state: str


class _StreamTimeout:
    """Limits the wait for a stream's next piece, for which Flower has no argument."""

    seconds: float | None = None

    def intercept(self, context: Any, call_next: Callable[[Any], httpx.Response]) -> httpx.Response:
        response = call_next(context)
        context.request.extensions["timeout"]["read"] = self.seconds
        return response


class Control:
    """Manages a SuperLink's nodes and runs. A request that fails raises an `httpx.HTTPError`."""

    def __init__(self, address: str, certificate: Path | None, is_insecure: bool) -> None:
        trusted = certificate.read_bytes() if certificate else None
        self._timeout = _StreamTimeout()
        self._client = ControlHttpClient.from_server_address(
            address, is_insecure, trusted, [self._timeout]
        )

    def close(self) -> None:
        """Close the HTTP connection."""
        self._client.close()

    def nodes(self) -> list[NodeStatus]:
        """Return the registered nodes, whether or not they are connected."""
        return [
            NodeStatus(node.node_id, node.name, node.status, node.public_key, _last_heard(node))
            for node in self._client.ListNodes(requests.ListNodesRequest()).nodes_info
            if node.status != "unregistered"
        ]

    def register(self, name: str, public_key: bytes) -> None:
        """Let the holder of a key, in PEM form, connect. A key can be registered only once."""
        self._client.RegisterNode(requests.RegisterNodeRequest(public_key=public_key, name=name))

    def unregister(self, node: NodeStatus) -> None:
        """Disconnect a node, and refuse its key from now on."""
        self._client.UnregisterNode(requests.UnregisterNodeRequest(node_id=node.node_id))

    def start(self, app: Path, federation: str = "") -> int:
        """Submit the Flower app in the folder `app`, and return the id of its run."""
        content = build_fab_from_disk(app)
        fab = Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)
        request = requests.StartRunRequest(fab=fab, federation=federation)
        return self._client.StartRun(request).run_id

    def log_lines(self, run: int) -> Iterator[str]:
        """Yield the lines that the ServerApp prints, as they come and until the run ends."""
        unread, self._timeout.seconds = "", None
        for piece in self._client.StreamLogs(requests.StreamLogsRequest(run_id=run)):
            *lines, unread = (unread + piece.log_output).split("\n")
            yield from lines
        yield unread

    def latest_run(self) -> RunStatus | None:
        """The newest run that is still going, or else the newest."""
        runs = self._client.ListRuns(requests.ListRunsRequest()).run_dict.values()
        run = max(runs, key=lambda run: (not run.finished_at, run.pending_at), default=None)
        return RunStatus(run.run_id, run.status.sub_status or run.status.status) if run else None

    def log_so_far(self, run: int) -> str:
        """What the ServerApp has printed. The stream's first piece holds it, but may never come."""
        self._timeout.seconds = _SECONDS_FOR_A_LOG
        stream = self._client.StreamLogs(requests.StreamLogsRequest(run_id=run))
        with suppress(httpx.HTTPError, StopIteration), closing(stream):
            return next(stream).log_output
        return ""

    def stop(self, run: int) -> None:
        """Stop a run, and its ServerApp."""
        self._client.StopRun(requests.StopRunRequest(run_id=run))


def _last_heard(node: NodeInfo) -> float:
    """A node counts as online for two of its intervals after a heartbeat, unless it signs off."""
    if not node.online_until:
        return 0
    beat = node.online_until - 2 * node.heartbeat_interval
    signed_off = node.last_deactivated_at
    left = datetime.fromisoformat(signed_off).timestamp() if signed_off else 0
    return float(left if beat < left < node.online_until - 1 else beat)
