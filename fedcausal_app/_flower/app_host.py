"""A program that installs one run's bundle, and answers its messages with the bundle's ClientApp.

It is run by its path and imports nothing of this package, of which the bundle may hold a copy.
"""

import hashlib
import json
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from flwr.app import Context, Error, Message, RecordDict
from flwr.cli.install import install_from_fab
from flwr.clientapp.utils import get_load_client_app_fn
from flwr.common.config import (
    get_fused_config_from_dir,
    get_metadata_from_config,
    get_project_config,
)
from flwr.common.constant import ErrorCode
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as ProtoMessage
from flwr.supercore.task_identity import TaskIdentity


def to_bytes(message: Message) -> bytes:
    """A message as it passes between the node and this program."""
    return bytes(message_to_proto(message).SerializeToString())


def from_bytes(raw: bytes) -> Message:
    """Undo `to_bytes`."""
    return message_from_proto(ProtoMessage.FromString(raw))


def main() -> None:
    """Read the run's terms and its bundle from the inherited socket, and then its messages."""
    node = Connection(int(sys.argv[1]))
    terms, bundle = json.loads(node.recv_bytes()), node.recv_bytes()
    TaskIdentity.task_id, TaskIdentity.run_id = 1, terms["run_id"]
    TaskIdentity.node_id = terms["node_id"]
    folder = install_from_fab(bundle, skip_prompt=True)
    app_id, version = get_metadata_from_config(get_project_config(folder))
    config = get_fused_config_from_dir(folder, terms["overrides"])
    context = Context(terms["run_id"], terms["node_id"], terms["node_config"], RecordDict(), config)
    load, app = get_load_client_app_fn("", None, multi_app=True), None
    with suppress(EOFError, ConnectionError):
        while True:
            message = from_bytes(node.recv_bytes())
            try:
                app = app or load(app_id, version, hashlib.sha256(bundle).hexdigest())
                reply = app(message, context)
            except Exception as error:  # as Flower's own SuperNode answers
                traceback.print_exc()
                failure = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, repr(error))
                reply = Message(failure, reply_to=message)
            node.send_bytes(to_bytes(reply))


if __name__ == "__main__":
    main()
