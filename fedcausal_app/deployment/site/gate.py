"""Decides whether a message may be answered, before anything of its run is installed or run.

A run's bundle is read without unpacking or importing it, and compared with what is installed.
"""

import difflib
import hashlib
import io
import tomllib
import zipfile
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import requires
from pathlib import Path, PurePosixPath
from typing import Any, Literal, Self

from flwr.app import Error, Message
from packaging.requirements import Requirement

from fedcausal_app._flower.fleet import Submission
from fedcausal_app.common.names import some_of
from fedcausal_app.deployment import COMPONENTS
from fedcausal_app.deployment.site.approvals import Approvals, Proposal
from fedcausal_app.deployment.site.profile import SiteProfile
from fedcausal_app.deployment.site.record import SHORT
from fedcausal_app.deployment.site.terms import Terms
from fedcausal_app.errors import DeclinedError, one_line
from fedcausal_app.protocol.failures import AWAITS_APPROVAL, DECLINED
from fedcausal_app.protocol.packing import VersionError, unpack_fields
from fedcausal_app.protocol.requests import REQUESTS
from fedcausal_app.stored.files import json_sha256, timestamp

_MANIFEST = "pyproject.toml"
_INSTALLED = Path(__file__).parents[3]  # the folder that holds `fedcausal_app`
_MOST_BYTES, _MOST_FILES = 2**26, 10_000  # unpacked
# Only the server reads these: cards, presets and profiles of simulated sites.
_SERVERS_FOLDERS = ("clients", "datasets", "strategies")
_PER_SUBMISSION = ("order", "resume", "out")  # keys of the run config that differ each time
Consent = Literal["accepted", "awaiting approval", "declined"]
_FOREIGN_CODE = "This run brings code, which can send anything that the site's user can read."


@dataclass(frozen=True)
class Bundle:
    """A bundle's files by name, and the content of its `pyproject.toml`."""

    files: dict[str, bytes]
    manifest: dict[str, Any]

    @classmethod
    def read(cls, content: bytes) -> Self:
        """Raises `DeclinedError` unless each name stands for one plain file inside the bundle."""
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                entries = [entry for entry in archive.infolist() if not entry.is_dir()]
                if len(entries) > _MOST_FILES or sum(e.file_size for e in entries) > _MOST_BYTES:
                    raise ValueError("it is too large")
                names = [entry.orig_filename for entry in entries]
                if len({*map(str.casefold, names)}) < len(names) or not all(map(_is_plain, names)):
                    raise ValueError("its files' names are ambiguous")
                files = {entry.filename: archive.read(entry) for entry in entries}
            manifest = tomllib.loads(files.pop(_MANIFEST).decode())
            if not isinstance(manifest["tool"]["flwr"]["app"].get("config", {}), dict):
                raise ValueError("its run config is no table")
        except Exception as error:  # a server can send anything
            raise DeclinedError(f"its bundle cannot be read ({one_line(error)[:200]})") from None
        return cls({k: v for k, v in files.items() if not k.startswith(".info/")}, manifest)

    @property
    def _app(self) -> dict[str, Any]:
        return dict(self.manifest["tool"]["flwr"]["app"])

    def config(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """The run config, less what is unset and what differs at each submission."""
        config = self._app.get("config", {}) | overrides
        return {
            key: value
            for key, value in config.items()
            if key not in _PER_SUBMISSION and value != ""
        }

    @cached_property
    def sha256(self) -> str:
        """A hash of every file, and of all in `pyproject.toml` but the run config."""
        tool = self.manifest["tool"]
        flower = tool["flwr"] | {"app": self._app | {"config": None}}
        manifest = self.manifest | {"tool": tool | {"flwr": flower}}
        hashes = {name: hashlib.sha256(raw).hexdigest() for name, raw in self.files.items()}
        return json_sha256([repr(manifest), sorted(hashes.items())])

    @cached_property
    def differences(self) -> dict[str, str]:
        """Each way in which it is not the installed package, with a diff if it is a file."""
        differences = {}
        if (components := self._app.get("components")) != COMPONENTS:
            differences[f"its components are {components}"] = ""
        if foreign := self._foreign_dependencies():
            differences[f"it depends on {', '.join(foreign)}"] = ""
        for name, raw in sorted(self.files.items()):
            ours = _installed(name)
            if raw != ours and not _is_inert(PurePosixPath(name)):
                verb = "adds" if ours is None else "changes"
                differences[f"it {verb} {name}"] = _diff(name, ours, raw)
        return differences

    def _foreign_dependencies(self) -> list[str]:
        project = self.manifest.get("project")
        listed = project.get("dependencies", []) if isinstance(project, dict) else []
        ours = {Requirement(text) for text in requires("fedcausal") or ()}

        def is_ours(text: str) -> bool:
            try:
                wanted = Requirement(text)
            except ValueError:
                return False
            return wanted in ours or (wanted.name == "fedcausal" and not wanted.url)

        texts = map(str, listed if isinstance(listed, list) else [listed])
        return [text for text in texts if not is_ours(text)]


def _is_plain(name: str) -> bool:
    parts = name.split("/")
    return name.isprintable() and not {"", ".", ".."} & {*parts} and not {"\\", ":"} & {*name}


def _is_inert(path: PurePosixPath) -> bool:
    is_servers = path.parts[0] in _SERVERS_FOLDERS and path.suffix == ".yaml"
    return is_servers or (len(path.parts) == 1 and (path.suffix == ".md" or path.name == "LICENSE"))


def _installed(name: str) -> bytes | None:
    path = _INSTALLED / name
    return path.read_bytes() if name.startswith("fedcausal_app/") and path.is_file() else None


def _diff(name: str, before: bytes | None, after: bytes) -> str:
    old, new = (
        raw.decode(errors="backslashreplace").splitlines() for raw in (before or b"", after)
    )
    return "\n".join(difflib.unified_diff(old, new, f"installed/{name}", name, lineterm=""))


@dataclass(frozen=True)
class Ruling:
    """What the site says to one message. It has no `proposal` if the run cannot even be read."""

    answer: Consent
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

    @cached_property
    def _bundle(self) -> Bundle:
        if self.submission.is_agent:
            raise DeclinedError("it runs no AgentApp")
        return Bundle.read(self.submission.bundle)

    def judge(self, message: Message, profile: SiteProfile) -> Ruling:
        """The ruling under this profile. Raises `VersionError` for a server of another release."""
        try:
            bundle = self._bundle
            terms = self._terms(message)
        except DeclinedError as error:
            return Ruling("declined", str(error))
        in_code = bundle.differences
        differences = in_code | dict.fromkeys(terms.differences(profile) if terms else (), "")
        settings, leaving = (terms.shown, terms.leaving()) if terms else ({}, [])
        if in_code:  # only other code than ours reads the run config at a site
            config = bundle.config(self.submission.overrides)
            settings |= {f"run-config.{key}": str(value) for key, value in config.items()}
            leaving.append(_FOREIGN_CODE)
        proposal = Proposal(
            id=json_sha256([bundle.sha256, sorted(settings.items())]),
            time=timestamp(),
            server=str(profile.server),
            app=self.submission.app,
            run=self.submission.run_id,
            code_sha256=bundle.sha256,
            settings=settings,
            leaving=leaving,
            differences=differences,
            awaits_approval=bool(differences) and profile.accept == "approved",
        )
        answer, reason = self._answer(proposal, terms, profile)
        return Ruling(answer, reason, proposal, bool(in_code), terms.in_force if terms else {})

    def _answer(
        self, proposal: Proposal, terms: Terms | None, profile: SiteProfile
    ) -> tuple[Consent, str]:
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
            why = "it runs only what it installed and allows, and this run differs"
            return "declined", f"{why}: {differences}"
        if not decision:
            return "awaiting approval", f"its id there is {proposal.id[:SHORT]}"
        if terms and not terms.is_as_asked:
            return "declined", "a request has other settings than those that were approved"
        return "accepted", "its owner approved it"

    def _terms(self, message: Message) -> Terms | None:
        """`None` for a message that only a bundle's own code understands."""
        try:
            kind = REQUESTS[message.metadata.message_type]
            return Terms.of(unpack_fields(kind, message.content).plan)
        except Exception as error:  # a server can send anything
            if self._bundle.differences:
                return None
            if isinstance(error, VersionError):
                raise
            raise DeclinedError("its request is not one that the installed package knows") from None
