"""Decides whether a message may be answered, before anything of its run is installed or run."""

from dataclasses import dataclass, field
from typing import Any, Literal

from flwr.app import Error, Message

from fedcausal_app._flower.fleet import Submission
from fedcausal_app.clients.profile import SiteProfile
from fedcausal_app.common.names import some_of
from fedcausal_app.deployment.site.approvals import SHORT, Approvals, Proposal
from fedcausal_app.deployment.site.bundles import Bundle
from fedcausal_app.deployment.site.terms import Terms
from fedcausal_app.errors import DeclinedError
from fedcausal_app.protocol.failures import AWAITS_APPROVAL, DECLINED
from fedcausal_app.protocol.packing import VersionError, unpack_fields
from fedcausal_app.protocol.requests import REQUESTS
from fedcausal_app.stored.files import json_sha256, timestamp

Answer = Literal["accepted", "awaiting approval", "declined"]
_FOREIGN_CODE = "This run brings code, which can send anything that the site's user can read."


@dataclass(frozen=True)
class Verdict:
    """What the site says to one message. It has no `proposal` if the run cannot even be read."""

    answer: Answer
    reason: str
    proposal: Proposal | None = None
    needs_bundle: bool = False  # if not, the installed package answers
    in_force: dict[str, Any] = field(default_factory=dict)  # settings that differ from those asked

    def refusal(self, site: str) -> Error | None:
        """The reply to send in place of an answer, unless the message is accepted."""
        if self.answer == "accepted":
            return None
        if self.answer == "declined":
            return Error(DECLINED, f"Site {site!r} declines: {self.reason}.")
        return Error(AWAITS_APPROVAL, f"Site {site!r} awaits its owner's approval: {self.reason}.")


class Gate:
    """Judges the messages of one run."""

    def __init__(self, submission: Submission) -> None:
        self.submission = submission
        self._bundle: Bundle | None = None
        self._code: tuple[str, dict[str, str]] = "", {}  # its hash, and how it differs

    def judge(self, message: Message, profile: SiteProfile) -> Verdict:
        """The verdict under this profile. Raises `VersionError` for a server of another release."""
        try:
            bundle = self._read_bundle()
            terms = self._terms(message)
        except DeclinedError as error:
            return Verdict("declined", str(error))
        code_sha256, in_code = self._code
        differences = in_code | dict.fromkeys(terms.differences(profile) if terms else (), "")
        settings = terms.shown if terms else {}
        if in_code:  # only other code than ours reads the run config at a site
            config = bundle.config(self.submission.overrides)
            settings |= {f"run-config.{key}": str(value) for key, value in config.items()}
        proposal = Proposal(
            id=json_sha256([code_sha256, sorted(settings.items())]),
            time=timestamp(),
            server=str(profile.server),
            app=self.submission.app,
            run=self.submission.run_id,
            code_sha256=code_sha256,
            settings=settings,
            leaving=[*(terms.leaving() if terms else ()), *[_FOREIGN_CODE] * bool(in_code)],
            differences=differences,
            awaits_approval=bool(differences) and profile.accept == "approved",
        )
        answer, reason = self._answer(proposal, terms, profile)
        return Verdict(answer, reason, proposal, bool(in_code), terms.in_force if terms else {})

    def _answer(
        self, proposal: Proposal, terms: Terms | None, profile: SiteProfile
    ) -> tuple[Answer, str]:
        decision = Approvals(profile.state).decision(proposal.id)
        differences = some_of(proposal.differences, 3)[:600]
        if decision == "declined":
            return "declined", "its owner said no"
        if terms and (refusal := profile.privacy_refusal(terms.settings)):
            return "declined", refusal
        if not proposal.differences:
            return "accepted", "it is the installed package"
        if profile.accept == "any":
            return "accepted", f"the profile accepts any code, and {differences}"
        if profile.accept == "installed":
            return (
                "declined",
                f"it runs only what it installed and allows, and this run differs: {differences}",
            )
        if not decision:
            return "awaiting approval", f"its id there is {proposal.id[:SHORT]}"
        if terms and not terms.is_as_asked:
            return "declined", "a request has other settings than those that were approved"
        return "accepted", "its owner approved it"

    def _read_bundle(self) -> Bundle:
        if self.submission.is_agent:
            raise DeclinedError("it runs no AgentApp")
        if not self._bundle:
            self._bundle = Bundle.read(self.submission.bundle)
            self._code = self._bundle.sha256, self._bundle.differences()
        return self._bundle

    def _terms(self, message: Message) -> Terms | None:
        """`None` for a message that only a bundle's own code understands."""
        try:
            kind = REQUESTS[message.metadata.message_type]
            return Terms.of(unpack_fields(kind, message.content).plan)
        except Exception as error:  # a server can send anything
            if self._code[1]:
                return None
            if isinstance(error, VersionError):
                raise
            raise DeclinedError("its request is not one that the installed package knows") from None
