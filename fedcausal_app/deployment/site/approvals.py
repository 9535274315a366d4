"""The runs that a site was asked for, and its owner's decisions on them."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from fedcausal_app.deployment.site.record import SHORT, SiteRecord, non_default
from fedcausal_app.errors import InputError
from fedcausal_app.stored.files import damaged, read_json, write_json

Consent = Literal["approved", "declined"]
_FEWEST_TYPED = 6


class Proposal(BaseModel):
    """One combination of code and settings. Its `id` is the hash of both."""

    id: str
    time: str
    server: str
    app: str
    run: int  # Flower's id of the first run that asked
    code_sha256: str
    settings: dict[str, Any]
    leaving: list[str]
    differences: dict[str, str]  # from what is installed and allowed, each with any diff
    awaits_approval: bool

    def describe(self, site: Path) -> Iterator[str]:
        """The lines that the owner of the site in this folder reads before deciding."""
        short = self.id[:SHORT]
        yield f"Id {short}"
        yield f"Asked by the server {self.server} at {self.time}, as {self.app}."
        yield "Settings, where they are not the defaults:"
        yield from (f"  {key}: {value}" for key, value in non_default(self.settings).items())
        yield "What would leave this site:"
        yield from (f"  {line}" for line in self.leaving)
        yield "How the run differs from what is installed and allowed:"
        for what, diff in self.differences.items():
            yield f"  {what}"
            yield from (f"    {line}" for line in diff.expandtabs().splitlines())
        yield f"To decide: fedcausal site approve|decline {shlex.quote(str(site))} {short}"
        yield ""


class Approvals:
    """The folder `proposals/` in a site's state."""

    def __init__(self, state: Path) -> None:
        self._folder, self._record = state / "proposals", SiteRecord(state)

    def keep(self, proposal: Proposal) -> None:
        """Store a proposal, so that the owner can read it and decide."""
        write_json(self._folder / f"{proposal.id}.json", proposal.model_dump())

    def decision(self, proposal_id: str) -> Consent | None:
        """What the owner last decided, if anything."""
        path = self._folder / "decisions" / f"{proposal_id}.json"
        if not path.exists():
            return None
        return "approved" if read_json(path).get("decision") == "approved" else "declined"

    def all(self) -> list[Proposal]:
        """Every proposal, the oldest first."""
        proposals = []
        for path in self._folder.glob("*.json"):
            try:
                proposals.append(Proposal.model_validate(read_json(path)))
            except ValidationError as error:
                raise damaged(path, ValueError("it is no proposal")) from error
        return sorted(proposals, key=lambda proposal: proposal.time)

    def pending(self) -> list[Proposal]:
        """Those that wait for a decision."""
        return [p for p in self.all() if p.awaits_approval and not self.decision(p.id)]

    def find(self, typed: str | None) -> Proposal:
        """The proposal whose id starts so or whose run this is, or else the only one that waits."""
        matches = self.pending()
        if typed is not None:
            start = typed.lower() if len(typed) >= _FEWEST_TYPED else "none"
            matches = [p for p in self.all() if p.id.startswith(start) or str(p.run) == typed]
        if len(matches) != 1:
            what = "awaits approval" if typed is None else f"has the id {typed!r}"
            raise InputError(
                f"{'More than one' if matches else 'No'} run {what}. Give an id that "
                "`fedcausal site pending` or `fedcausal site log` shows."
            )
        return matches[0]

    def decide(self, proposal: Proposal, decision: Consent, user: str) -> None:
        """Record a decision, and then make it count."""
        self._record.append("decision", proposal=proposal.id, decision=decision, by=user)
        write_json(self._folder / "decisions" / f"{proposal.id}.json", {"decision": decision})
