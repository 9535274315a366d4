"""A site's node. It replaces Flower's SuperNode, which would run any bundle that it is sent."""

import queue
import shlex
import ssl
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx
from flwr.app import Error, Message

from fedcausal_app._flower.fleet import Fleet, connected
from fedcausal_app._flower.grids import ensure_identity
from fedcausal_app.clients.profile import SiteProfile, read_profile
from fedcausal_app.clients.progress import Progress
from fedcausal_app.common.names import printable
from fedcausal_app.deployment import keys
from fedcausal_app.deployment.site.approvals import SHORT, Approvals
from fedcausal_app.deployment.site.gate import Gate, Verdict
from fedcausal_app.deployment.site.record import Record
from fedcausal_app.deployment.site.replies import describe_reply, in_words
from fedcausal_app.deployment.site.work import Work
from fedcausal_app.errors import InputError, one_line
from fedcausal_app.protocol.failures import AWAITS_APPROVAL, DECLINED, MACHINE_FAILED, discreet
from fedcausal_app.protocol.packing import pack
from fedcausal_app.protocol.requests import StatusRequest

_SECONDS_BEFORE_RECONNECTING = 3
_QUICK_POLL, _SLOW_POLL, _QUICK_FOR = 0.1, 1.0, 5  # seconds
_CLOCKS_APART = 300  # seconds, at most
_MOST_WAITING = 16  # messages


def say(text: str) -> None:
    """Print a line on the site's console."""
    with suppress(BrokenPipeError):  # the site goes on when nobody reads its console
        print(f"{time.strftime('%H:%M:%S')} {printable(text)}", flush=True)


class Node:
    """Takes each message through the gate, to the worker, into the record, and back."""

    def __init__(self, path: Path) -> None:
        self._path, self._profile = path, read_profile(path)
        state = self._profile.state
        self._record, self._progress, self._work = Record(state), Progress(state), Work(path, state)
        self._gates: dict[int, Gate] = {}
        self._noted: dict[int, dict[str, Any]] = {}  # each run's latest entry in the record
        self._asked: queue.Queue[tuple[Message, Gate]] = queue.Queue()
        self._answered: queue.Queue[tuple[Message, Message]] = queue.Queue()
        self._busy_with: int | None = None  # a run

    def serve(self) -> None:
        """Stay connected until the site is revoked, which raises `InputError`."""
        profile, last_fault = self._profile, ""
        key = keys.read_private_key(profile.key)
        ensure_identity()
        self._record.append("start", accept=profile.accept, server=profile.server)
        threading.Thread(target=self._answer_all, daemon=True).start()
        try:
            while True:
                try:
                    with connected(
                        str(profile.server), profile.certificate.read_bytes(), key
                    ) as fleet:
                        say(f"Connected to {profile.server} as {profile.name}. Waiting for a run.")
                        last_fault = ""
                        self._exchange(fleet)
                except Exception as error:  # Flower's transfers raise many kinds
                    self._check_not_revoked(keys.fingerprint(key.public_key()))
                    if last_fault != (last_fault := _describe(error)):
                        say(f"Not connected: {last_fault} Trying again.")
                time.sleep(_SECONDS_BEFORE_RECONNECTING)
        finally:
            self._work.close()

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
                reply = Message(discreet(error), reply_to=message)
            self._progress.begin(None)
            self._busy_with = None
            self._answered.put((message, reply))

    def _answer(self, message: Message, gate: Gate) -> Message:
        profile = read_profile(self._path)  # anew, so that a stricter one counts at once
        verdict = gate.judge(message, profile)
        self._note(verdict, run := gate.submission.run_id, profile)
        if refusal := verdict.refusal(profile.name):
            return Message(refusal, reply_to=message)
        reply = self._work.answer(message, gate.submission, verdict.needs_bundle)
        if reply.has_error() and reply.error.code == DECLINED:  # for what only the worker can see
            reason = (reply.error.reason or "").rstrip(".")
            self._note(replace(verdict, answer="declined", reason=reason), run, profile)
        return reply

    def _note(self, verdict: Verdict, run: int, profile: SiteProfile) -> None:
        proposal = verdict.proposal
        entry: dict[str, Any] = {"run": run, "decision": verdict.answer, "reason": verdict.reason}
        if proposal:
            entry |= {"proposal": proposal.id, "code_sha256": proposal.code_sha256}
            entry |= {"method": proposal.settings.get("method", proposal.app)}
            entry |= {"settings": proposal.settings, "in_force": verdict.in_force}
        if entry == (before := self._noted.get(run, {})):
            return None
        self._record.append("run", **entry)
        self._noted = dict(list(self._noted.items())[-3:]) | {run: entry}
        if before | {"in_force": verdict.in_force} == entry:  # nothing new for the console
            return None
        if not proposal:
            return say(f"Run {run} is declined: {verdict.reason}.")
        Approvals(profile.state).keep(proposal)
        start = f"Run {run} ({entry['method']}, id {proposal.id[:SHORT]}) is {verdict.answer}"
        if verdict.answer == "awaiting approval":
            folder = shlex.quote(str(self._path))
            return say(f"{start}. Read it with: fedcausal site pending {folder}")
        return say(f"{start}: {verdict.reason}.")

    def _send(self, request: Message, reply: Message, fleet: Fleet) -> None:
        """Nothing leaves that is not in the record."""
        entry = describe_reply(reply)
        try:
            self._record.append("reply", **entry)
        except (InputError, OSError) as error:
            say(f"Sent nothing, since the record cannot be written: {error}")
            failure = Error(MACHINE_FAILED, "it cannot write its record. Its disk may be full.")
            reply = Message(failure, reply_to=request)
        else:
            is_waiting = reply.has_error() and reply.error.code == AWAITS_APPROVAL
            if not (is_waiting or entry["kind"] == StatusRequest.kind):  # these repeat
                say(in_words(entry))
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
