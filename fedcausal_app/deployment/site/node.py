"""A site's node. It replaces Flower's SuperNode, which would run any bundle that it is sent."""

import hashlib
import json
import os
import queue
import shlex
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import httpx
from flwr.app import Error, Message

from fedcausal_app._flower import app_host
from fedcausal_app._flower.environment import flower_environment, using_environment
from fedcausal_app._flower.fleet import Fleet, Submission, connected
from fedcausal_app._flower.grids import ensure_identity
from fedcausal_app._flower.serde import serialize
from fedcausal_app.common.names import printable
from fedcausal_app.deployment import keys
from fedcausal_app.deployment.site.approvals import Approvals
from fedcausal_app.deployment.site.gate import Gate, Ruling
from fedcausal_app.deployment.site.profile import SiteProfile, fault_in, profile_path, read_profile
from fedcausal_app.deployment.site.record import SHORT, SiteRecord, describe_sent
from fedcausal_app.deployment.site.relay import GATED, Progress, relay
from fedcausal_app.errors import InputError, one_line
from fedcausal_app.protocol.failures import (
    AWAITS_APPROVAL,
    DECLINED,
    MACHINE_FAILED,
    redacted_error,
)
from fedcausal_app.protocol.packing import FlatArrays, pack
from fedcausal_app.protocol.requests import StatusRequest
from fedcausal_app.stored.files import locked

_SECONDS_BEFORE_RECONNECTING = 3
_QUICK_POLL, _SLOW_POLL, _QUICK_FOR = 0.1, 1.0, 5  # seconds
_CLOCKS_APART = 300  # seconds, at most
_MOST_WAITING = 16  # messages


def serve_site(given: str | Path) -> None:
    """Run the site with this folder or profile, until it is stopped or revoked."""
    path = profile_path(given)
    profile = read_profile(path)
    if not profile.server:
        raise InputError(f"{path} names no server. Add a line `server: HOST:PORT`.")
    if not profile.data.exists():
        raise InputError(f"There is no folder or file {profile.data}. Correct 'data' in {path}.")
    key = keys.read_private_key(profile.key)
    keys.days_left(profile.certificate)  # raises if the file is no certificate
    for folder in profile.encoders:
        if fault := fault_in(folder):
            print(printable(f"Warning: {folder} {fault}."), flush=True)
    os.umask(0o077)
    busy = f"Site {profile.name!r} is running already. Stop that one first."
    with locked(profile.state, busy), using_environment(flower_environment()):
        _Node(path, profile).serve(key)


def _say(text: str) -> None:
    """Print a line on the site's console."""
    with suppress(BrokenPipeError):  # the site goes on when nobody reads its console
        print(f"{time.strftime('%H:%M:%S')} {printable(text)}", flush=True)


class _Node:
    """Takes each message through the gate, to the worker, into the record, and back."""

    def __init__(self, path: Path, profile: SiteProfile) -> None:
        self._path, self._profile = path, profile
        state = profile.state
        self._record, self._progress = SiteRecord(state), Progress(state)
        self._dispatcher = _Dispatcher(path, state)
        self._gates: dict[int, Gate] = {}
        self._noted: dict[int, dict[str, Any]] = {}  # each run's latest entry in the record
        self._asked: queue.Queue[tuple[Message, Gate]] = queue.Queue()
        self._answered: queue.Queue[tuple[Message, Message]] = queue.Queue()
        self._busy_with: int | None = None  # a run

    def serve(self, key: keys.PrivateKey) -> None:
        """Stay connected until the site is revoked, which raises `InputError`."""
        profile, last_fault = self._profile, ""
        ensure_identity()
        self._record.append("start", accept=profile.accept, server=profile.server)
        threading.Thread(target=self._answer_all, daemon=True).start()
        try:
            while True:
                try:
                    certificate = profile.certificate.read_bytes()
                    with connected(str(profile.server), certificate, key) as fleet:
                        _say(f"Connected to {profile.server} as {profile.name}. Waiting for a run.")
                        last_fault = ""
                        self._exchange(fleet)
                except Exception as error:  # Flower's transfers raise many kinds
                    self._check_not_revoked(keys.fingerprint(key.public_key()))
                    if last_fault != (last_fault := _describe(error)):
                        _say(f"Not connected: {last_fault} Trying again.")
                time.sleep(_SECONDS_BEFORE_RECONNECTING)
        finally:
            self._dispatcher.close()

    def _exchange(self, fleet: Fleet) -> None:
        active = 0.0
        while True:
            if message := fleet.receive():
                self._take(message, fleet)
                continue
            is_quick = self._busy_with is None and time.monotonic() - active < _QUICK_FOR
            with suppress(queue.Empty):
                request, reply = self._answered.get(timeout=_QUICK_POLL if is_quick else _SLOW_POLL)
                self._send(request, reply, fleet)
                active = time.monotonic()

    def _take(self, message: Message, fleet: Fleet) -> None:
        run = message.metadata.run_id
        if message.metadata.message_type == StatusRequest.kind:
            status = self._progress.read(is_this_run=self._busy_with in (run, None))
            return self._send(message, Message(pack(status), reply_to=message), fleet)
        if run not in self._gates and (submission := fleet.submission(run)):
            self._gates = dict(list(self._gates.items())[-3:]) | {run: Gate(submission)}
        if run in self._gates and self._asked.qsize() < _MOST_WAITING:
            self._asked.put((message, self._gates[run]))
        return None

    def _answer_all(self) -> None:
        """In a thread of its own, so that the node can say what it is doing meanwhile."""
        while True:
            message, gate = self._asked.get()
            if time.time() > message.metadata.created_at + message.metadata.ttl + _CLOCKS_APART:
                continue  # the server gave up on it long ago
            self._busy_with = message.metadata.run_id
            self._progress.begin(message.metadata.message_type)
            try:
                reply = self._answer(message, gate)
            except Exception as error:
                reply = Message(redacted_error(error), reply_to=message)
            self._progress.begin(None)
            self._busy_with = None
            self._answered.put((message, reply))

    def _answer(self, message: Message, gate: Gate) -> Message:
        profile = read_profile(self._path)  # anew, so that a stricter one counts at once
        ruling = gate.judge(message, profile)
        self._note(ruling, run := gate.submission.run_id, profile)
        if refusal := ruling.refusal(profile.name):
            return Message(refusal, reply_to=message)
        reply = self._dispatcher.answer(message, gate.submission, ruling.needs_bundle)
        if reply.has_error() and reply.error.code == DECLINED:  # for what only the worker can see
            reason = (reply.error.reason or "").rstrip(".")
            self._note(replace(ruling, answer="declined", reason=reason), run, profile)
        return reply

    def _note(self, ruling: Ruling, run: int, profile: SiteProfile) -> None:
        proposal = ruling.proposal
        entry: dict[str, Any] = {"run": run, "decision": ruling.answer, "reason": ruling.reason}
        if proposal:
            entry |= {"proposal": proposal.id, "code_sha256": proposal.code_sha256}
            entry |= {"method": proposal.settings.get("method", proposal.app)}
            entry |= {"settings": proposal.settings, "in_force": ruling.in_force}
        if entry == (before := self._noted.get(run, {})):
            return None
        self._record.append("run", **entry)
        self._noted = dict(list(self._noted.items())[-3:]) | {run: entry}
        if before | {"in_force": ruling.in_force} == entry:  # nothing new for the console
            return None
        if not proposal:
            return _say(f"Run {run} is declined: {ruling.reason}.")
        Approvals(profile.state).keep(proposal)
        start = f"Run {run} ({entry['method']}, id {proposal.id[:SHORT]}) is {ruling.answer}"
        if ruling.answer == "awaiting approval":
            folder = shlex.quote(str(self._path))
            return _say(f"{start}. Read it with: fedcausal site pending {folder}")
        return _say(f"{start}: {ruling.reason}.")

    def _send(self, request: Message, reply: Message, fleet: Fleet) -> None:
        """Nothing leaves that is not in the record."""
        entry = _record_entry(reply)
        try:
            self._record.append("reply", **entry)
        except (InputError, OSError) as error:
            _say(f"Sent nothing, since the record cannot be written: {error}")
            failure = Error(MACHINE_FAILED, "it cannot write its record. Its disk may be full.")
            reply = Message(failure, reply_to=request)
        else:
            is_waiting = reply.has_error() and reply.error.code == AWAITS_APPROVAL
            if not (is_waiting or entry["kind"] == StatusRequest.kind):  # these repeat
                _say(describe_sent(entry))
        fleet.send(reply)

    def _check_not_revoked(self, fingerprint: str) -> None:
        """Flower answers a revoked key as it answers a node that returns too soon, so ask nginx."""
        profile = self._profile
        with suppress(httpx.HTTPError, httpx.InvalidURL):
            trust = ssl.create_default_context(cafile=profile.certificate)
            address = f"https://{profile.server}/v1/revoked/{fingerprint}"
            if httpx.get(address, verify=trust).status_code == httpx.codes.GONE:
                self._record.append("revoked", server=profile.server)
                raise InputError(
                    f"The server has revoked site {profile.name!r}, so it stops. To take part "
                    "again, ask the server's operator to add it with a new key."
                )


def _describe(error: Exception) -> str:
    if isinstance(error, httpx.HTTPStatusError) and error.response.is_client_error:
        return (
            "the server does not take this site's key now. After a crash it does within a minute. "
            "If this goes on, run `fedcausal doctor --site`."
        )
    return f"{one_line(error)[:200]}."


class _Dispatcher:
    """Has the installed package or a run's bundle answer. A bundle's process lasts for its run."""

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


def _record_entry(reply: Message) -> dict[str, Any]:
    """Its kind, the names of its fields, the shapes of its arrays, its bytes and their hash."""
    described: dict[str, Any] = {"run": reply.metadata.run_id, "kind": reply.metadata.message_type}
    if reply.has_error():
        text = reply.error.reason or ""
        return described | {"error": text, "bytes": len(text.encode(errors="replace"))}
    content, raw = reply.content, serialize(reply.content)
    records: dict[str, Any] = {**content.config_records, **content.metric_records}
    fields = [f"{name}/{key}" for name, record in records.items() for key in record]
    arrays = {
        f"{name}/{key}": [array.dtype, list(array.shape)]
        for name, record in content.array_records.items()
        for key, array in record.items()
    }
    with suppress(Exception):  # ours are packed; another app's stand as they are
        unpacked = FlatArrays.within(content).restore()
        values = json.loads(str(content.config_records["config"]["info"]))
        fields = [name for name, value in values.items() if value not in (None, {}, [])]
        arrays = {name: [array.dtype.name, list(array.shape)] for name, array in unpacked.items()}
    digest = hashlib.sha256(raw).hexdigest()
    return described | {"fields": fields, "arrays": arrays, "bytes": len(raw), "sha256": digest}
