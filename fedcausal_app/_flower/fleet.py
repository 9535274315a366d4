"""A node's side of the SuperLink's fleet routes, as Flower's own SuperNode uses them."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL
from flwr.common.serde import message_to_proto, run_from_proto
from flwr.proto import fleet_pb2 as requests
from flwr.proto.fab_pb2 import GetFabRequest
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.proto.run_pb2 import GetRunRequest
from flwr.supercore.inflatable import inflatable_object, inflatable_utils
from flwr.supercore.inflatable import inflatable_protobuf_utils as routes
from flwr.supercore.interceptors.http.runtime_version import RuntimeVersionHttpInterceptor
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.run import RunNotRunningException
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedcausal_app._flower.grids import FIRST_RETRY

_SECONDS_BETWEEN_HEARTBEATS = 10
_PAUSES = (1, 2, 4, 8)  # seconds between the tries of a request, before the connection is lost


class Submission(NamedTuple):
    """What the server says that a run is. Nothing in it has been checked or unpacked."""

    run_id: int
    node_id: int
    app: str  # publisher/name
    bundle: bytes  # a zip file
    overrides: dict[str, Any]  # of the bundle's run config
    is_agent: bool


class Fleet:
    """One node's connection. A request that fails raises an `httpx.HTTPError`."""

    def __init__(self, client: FleetHttpClient, node_id: int) -> None:
        self._client, self._node = client, Node(node_id=node_id)

    def receive(self) -> Message | None:
        """The next message, if one waits whose run is still going."""
        with suppress(RunNotRunningException):
            response = self._call("PullMessages")(requests.PullMessagesRequest(node=self._node))
            if not response.messages_list:
                return None
            tree, metadata = response.message_object_trees[0], response.messages_list[0].metadata
            where = self._node, metadata.run_id
            confirm = self._call("ConfirmMessageReceived")
            message = inflatable_utils.pull_and_inflate_object_from_tree(
                tree,
                routes.make_pull_object_fn_protobuf(self._call("PullObject"), *where),
                routes.make_confirm_message_received_fn_protobuf(confirm, *where),
                return_type=Message,
                initial_backoff=FIRST_RETRY,
            )
            message.metadata.__dict__["_message_id"] = tree.object_id
            return message
        return None

    def submission(self, run_id: int) -> Submission | None:
        """The run's bundle and config, unless it has ended."""
        with suppress(RunNotRunningException):
            response = self._call("GetRun")(GetRunRequest(node=self._node, run_id=run_id))
            run = run_from_proto(response.run)
            request = GetFabRequest(node=self._node, hash_str=run.fab_hash, run_id=run_id)
            bundle = self._call("GetFab")(request).fab.content
            is_agent = run.primary_task_type == "flwr-agentapp"
            overrides = dict(run.override_config)
            return Submission(run_id, self._node.node_id, run.fab_id, bundle, overrides, is_agent)
        return None

    def send(self, reply: Message) -> None:
        """Send a reply. One for a run that has ended is dropped."""
        reply.metadata.__dict__["_message_id"] = reply.object_id
        bare = remove_content_from_message(reply) if reply.has_content() else reply
        with suppress(RunNotRunningException), inflatable_object.no_object_id_recompute():
            request = requests.PushMessagesRequest(
                node=self._node,
                messages_list=[message_to_proto(bare)],
                message_object_trees=[inflatable_object.get_object_tree(reply)],
                clientapp_runtime_list=[0.0],
            )
            taken = self._call("PushMessages")(request)
            push = routes.make_push_object_fn_protobuf(
                self._call("PushObject"), self._node, reply.metadata.run_id, taken.session_id
            )
            objects = inflatable_object.get_all_nested_objects(reply)
            wanted = set(taken.objects_to_push)
            inflatable_utils.push_objects(objects, push, object_ids_to_push=wanted)

    def send_heartbeats(self, stop: threading.Event) -> None:
        """Tell the server that the node is alive, even during a long transfer."""
        beat = SendNodeHeartbeatRequest(
            node=self._node, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL
        )
        while not stop.wait(_SECONDS_BETWEEN_HEARTBEATS):
            with suppress(httpx.HTTPError, RuntimeError):  # `receive` meets the same fault
                self._client.SendNodeHeartbeat(beat)

    def _call(self, name: str) -> Callable[[Any], Any]:
        """A route, tried again after a short fault. Flower's retries end the process on a 401."""

        def call(request: Any) -> Any:
            for pause in _PAUSES:
                try:
                    return getattr(self._client, name)(request)
                except httpx.HTTPStatusError as error:
                    if error.response.status_code == httpx.codes.FORBIDDEN:
                        raise RunNotRunningException from error
                    if not error.response.is_server_error:
                        raise
                except httpx.TransportError:
                    pass
                time.sleep(pause)
            return getattr(self._client, name)(request)

        return call


@contextmanager
def connected(address: str, certificate: bytes, key: EllipticCurvePrivateKey) -> Iterator[Fleet]:
    """Sign on with this key, and sign off at the end, so that the node can return at once."""
    signing = NodeAuthHttpInterceptor(key, key.public_key())
    interceptors: list[Any] = [RuntimeVersionHttpInterceptor(component_name="SuperNode"), signing]
    with FleetHttpClient.from_server_address(address, False, certificate, interceptors) as client:
        request = requests.ActivateNodeRequest(
            public_key=public_key_to_bytes(key.public_key()),
            heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL,
        )
        node_id, stop = client.ActivateNode(request).node_id, threading.Event()
        fleet = Fleet(client, node_id)
        threading.Thread(target=fleet.send_heartbeats, args=(stop,), daemon=True).start()
        try:
            yield fleet
        finally:
            stop.set()
            with suppress(httpx.HTTPError, RuntimeError):
                client.DeactivateNode(requests.DeactivateNodeRequest(node_id=node_id))
