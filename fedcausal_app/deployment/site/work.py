"""Have an accepted message answered: by the installed package, or by the run's own bundle."""

import json
import os
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from flwr.app import Error, Message

from fedcausal_app._flower import app_host
from fedcausal_app._flower.fleet import Submission
from fedcausal_app.clients.relay import GATED, relay
from fedcausal_app.protocol.failures import MACHINE_FAILED


class Work:
    """Answers one message at a time. A bundle's process is kept for as long as its run is asked."""

    def __init__(self, profile: Path, state: Path) -> None:
        self._profile, self._home = profile, state / "flwr"
        self._host: tuple[int, subprocess.Popen[bytes], Connection] | None = None

    def answer(self, message: Message, submission: Submission, needs_bundle: bool) -> Message:
        """The reply. Without `needs_bundle`, no byte of the bundle reaches the disk."""
        if self._host and self._host[0] != submission.run_id:
            self.close()
        if not needs_bundle:
            kind, run = message.metadata.message_type, submission.run_id
            content = relay(str(self._profile), run, kind, message.content, node=os.getpid())
            return Message(content, reply_to=message)
        try:
            connection = self._host[2] if self._host else self._start(submission)
            connection.send_bytes(app_host.to_bytes(message))
            reply = app_host.from_bytes(connection.recv_bytes())
        except (EOFError, ConnectionError):
            self.close()
            failure = Error(MACHINE_FAILED, "the process of the run's own code ended. See its log.")
            return Message(failure, reply_to=message)
        return Message(reply.error if reply.has_error() else reply.content, reply_to=message)

    def close(self) -> None:
        """End the bundle's process, if there is one."""
        if host := self._host:
            self._host = None
            host[1].kill()
            host[1].wait()

    def _start(self, submission: Submission) -> Connection:
        self._home.mkdir(exist_ok=True)
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", app_host.__file__, str(theirs.fileno())],
                cwd=self._home,
                env=os.environ | {"FLWR_HOME": str(self._home), GATED: "1"},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        connection = Connection(ours.detach())
        self._host = submission.run_id, process, connection
        terms = submission._asdict() | {"bundle": None}
        terms["node_config"] = {"profile": str(self._profile)}
        connection.send_bytes(json.dumps(terms).encode())
        connection.send_bytes(submission.bundle)
        return connection
