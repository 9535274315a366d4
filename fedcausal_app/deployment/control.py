"""The SuperLink's control routes: its registry of sites, and its runs."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import httpx
from flwr.cli.build import build_fab_from_disk
from flwr.common.serde import fab_to_proto
from flwr.proto import control_pb2 as requests
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.control.control_http_client import ControlHttpClient
from flwr.supercore.fab import Fab
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

from fedcausal_app.deployment.connection import Connection
from fedcausal_app.deployment.keys import days_left, read_public_key
from fedcausal_app.environment import proxy_bypass
from fedcausal_app.errors import InputError, RunError, one_line


class Control:
    def __init__(self, client: ControlHttpClient, federation: str) -> None:
        self._client, self._federation = client, federation

    def nodes(self) -> list[NodeInfo]:
        found = self._client.ListNodes(requests.ListNodesRequest()).nodes_info
        return [node for node in found if node.status != "unregistered"]

    def register_only(self, keys: dict[str, Path]) -> Iterator[str]:
        """Make the registry hold these sites and no other, and say what changed or could not."""
        wanted = {}
        for name, path in keys.items():
            try:
                wanted[public_key_to_bytes(read_public_key(path))] = name
            except (InputError, OSError) as error:
                yield str(error)
        for node in self.nodes():
            if wanted.get(node.public_key) == node.name:
                del wanted[node.public_key]
            else:
                self._client.UnregisterNode(requests.UnregisterNodeRequest(node_id=node.node_id))
                yield f"Revoked {node.name}"
        for key, name in wanted.items():
            try:
                self._client.RegisterNode(requests.RegisterNodeRequest(public_key=key, name=name))
                yield f"Registered {name}"
            except httpx.HTTPStatusError:
                yield f"Cannot register {name}: its key was revoked. Give it a new one."

    def start(self, app: Path) -> int:
        content = build_fab_from_disk(app)
        fab = fab_to_proto(Fab(hashlib.sha256(content).hexdigest(), content, {}))
        request = requests.StartRunRequest(fab=fab, federation=self._federation)
        return int(self._client.StartRun(request).run_id)

    def log_lines(self, run: int) -> Iterator[str]:
        """The ServerApp's output, as it comes and until the run ends."""
        unread = ""
        for piece in self._client.StreamLogs(requests.StreamLogsRequest(run_id=run)):
            *lines, unread = (unread + piece.log_output).split("\n")
            yield from lines
        yield unread

    def stop(self, run: int) -> None:
        self._client.StopRun(requests.StopRunRequest(run_id=run))


@contextmanager
def controlling(connection: Connection) -> Iterator[Control]:
    address, certificate = connection.address, connection.certificate
    if certificate:
        days_left(certificate)
    with patch.dict(os.environ, proxy_bypass()):
        client = ControlHttpClient.from_server_address(
            address, connection.is_insecure, certificate.read_bytes() if certificate else None, []
        )
    try:
        with closing(client):
            yield Control(client, connection.federation)
    except httpx.HTTPStatusError as error:
        fix = ". Its control routes answer only on the server" * (error.response.status_code == 403)
        raise RunError(f"{address} refused: {error.response.status_code}{fix}.") from error
    except httpx.TransportError as error:
        raise RunError(
            f"Cannot reach the SuperLink at {address} ({one_line(error)}). Start "
            "`fedcausal deploy server`; `fedcausal resume` then goes on with a run that had begun."
        ) from error
