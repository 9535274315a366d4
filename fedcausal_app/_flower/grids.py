"""What differs between Flower's kinds of `Grid`, and one that runs its nodes in this process."""

import sys
import uuid
from collections.abc import Iterable
from typing import Any, cast

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.supercore.inflatable.inflatable_utils import pull_objects
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

NO_HANDLER = "No query function registered"  # in the error of a ClientApp that lacks one
_FIRST_NODE_ID = 2  # 1 is the SuperLink's

# The errors that the SuperLink sends in place of a node's reply.
NO_REPLY = "no reply came in time"
NODE_LOST = ErrorCode.NODE_UNAVAILABLE
ABSENCES = {
    NODE_LOST: "its connection was lost",
    ErrorCode.MESSAGE_UNAVAILABLE: NO_REPLY,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE: NO_REPLY,
}
# Seconds between polls. Flower's own `send_and_receive` sleeps for 3 in a deployment.
_PAUSES = {"HttpGrid": 0.1, "InMemoryGrid": 0.02}
# A message is announced before its parts have arrived. Flower then waits a second to ask again.
FIRST_RETRY = 0.05  # seconds


def retry_parts_sooner() -> None:
    """Give this process's `HttpGrid` the shorter wait. It has no argument for that."""
    assert pull_objects.__kwdefaults__
    pull_objects.__kwdefaults__["initial_backoff"] = FIRST_RETRY


def _flowers_grid(name: str) -> Any:
    """One of Flower's grids, or `()` if none is loaded: importing them takes over a second."""
    return getattr(sys.modules.get("flwr.superlink.grid"), name, ())


def is_remote(grid: Grid) -> bool:
    """Whether the grid is a deployment's, and not a simulation's."""
    return isinstance(grid, _flowers_grid("HttpGrid"))


def poll_pause(grid: Grid) -> float | None:
    """Seconds between polls for replies. `None` for a grid with its own `send_and_receive`."""
    own = type(grid).send_and_receive
    pauses = {
        getattr(_flowers_grid(name), "send_and_receive", None): s for name, s in _PAUSES.items()
    }
    return pauses.get(own)


def registered_names(grid: Grid) -> dict[int, str]:
    """The nodes that are online, with the name under which each one's key is registered."""
    if is_remote(grid):
        return {node.node_id: node.name for node in cast(Any, grid).get_nodes()}
    return dict.fromkeys(grid.get_node_ids(), "")


class InProcessGrid(Grid):
    """A Flower `Grid` whose nodes answer a message as it is pushed."""

    is_sequential = True

    def __init__(self, nodes: int, app: ClientApp) -> None:
        run_id = ensure_identity()
        self._app, self._run = app, Run.create_empty(run_id)
        self._replies: dict[str, Message] = {}
        self._contexts = {
            node: Context(
                run_id, node, {"partition-id": index, "num-partitions": nodes}, RecordDict(), {}
            )
            for index, node in enumerate(range(_FIRST_NODE_ID, _FIRST_NODE_ID + nodes))
        }

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return list(self._contexts)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        replies = {uuid.uuid4().hex: self._reply_to(message) for message in messages}
        self._replies |= replies
        return list(replies)

    def _reply_to(self, message: Message) -> Message:
        try:
            return self._app(message, self._contexts[message.metadata.dst_node_id])
        except ValueError as error:
            if NO_HANDLER not in str(error):
                raise
            # A ClientApp that is not ours has no roll call. A real node would answer so too.
            failure = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(error))
            return Message(failure, reply_to=message)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [self._replies.pop(key) for key in message_ids if key in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))


def ensure_identity() -> int:
    """Flower's id of this run. Outside a run there is none, and a `Message` needs one."""
    try:
        return TaskIdentity.run_id
    except RuntimeError:
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
        return 1
