"""A site's record of its runs, decisions and replies. Each line holds the last one's hash."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedcausal_app.common.names import counted
from fedcausal_app.errors import DamagedFileError, RunError
from fedcausal_app.protocol import requests
from fedcausal_app.settings import Settings
from fedcausal_app.stored.files import (
    FORMAT,
    check_format,
    file_sha256,
    make_private_folder,
    read_json,
    set_aside,
    timestamp,
    write_json,
)

SHORT = 12  # characters of an id, as people see and type it
_START = "0" * 64
_SENT = {
    requests.RollCall.kind: "its name, classes and hardware",
    requests.InitialWeightsRequest.kind: "its own network's weights",
    requests.FrozenWeightsRequest.kind: "whether it has the frozen weights",
    requests.CountRequest.kind: "its class counts",
    requests.SurveyRequest.kind: "sums over its images, for the plan",
    requests.Question.kind: "sums over its images, for the method",
    requests.TrainRequest.kind: "the weights that it trained",
    requests.ValidationRequest.kind: "its validation scores",
    requests.TestRequest.kind: "its test scores",
    requests.AnalysisRequest.kind: "sums for the report",
    requests.EvaluationRequest.kind: "a finished model's counts and scores",
    requests.Delivery.kind: "a receipt for the model",
    requests.StatusRequest.kind: "what it is busy with",
}


class BrokenRecordError(RunError):
    """The record is not as it was written."""


class SiteRecord:
    """`record.jsonl` in a site's state. `record-end.json` pins its end, so that a cut shows."""

    def __init__(self, state: Path) -> None:
        self.path, self._end_path = state / "record.jsonl", state / "record-end.json"
        self._lock_path = state / "record.lock"

    def append(self, event: str, **fields: Any) -> None:
        """Add an entry, and wait until it is on the disk."""
        make_private_folder(self.path.parent)
        with FileLock(self._lock_path):
            try:
                self._end()
            except BrokenRecordError:  # as after a power cut. The record itself then says so
                self._append("end lost", {"kept_as": set_aside(self._end_path).name})
            self._append(event, fields)

    def restart(self, user: str) -> Path | None:
        """If the record is broken, set it aside and begin another. Returns the old one's path."""
        with FileLock(self._lock_path):
            with suppress(BrokenRecordError):
                list(self.read())
                return None
            self.path.touch(0o600)
            old = set_aside(self.path)
            if self._end_path.exists():
                set_aside(self._end_path)
            self._append("restart", {"kept_as": old.name, "sha256": file_sha256(old), "by": user})
        return old

    def _append(self, event: str, fields: dict[str, Any]) -> None:
        self.path.touch(0o600)
        with self.path.open("a+b") as file:
            count, previous, size = self._end()
            file.seek(size)
            for line in file.readlines():  # what a crash left before the end was pinned
                if line.endswith(b"\n"):
                    count, previous, size = count + 1, _hash(line), size + len(line)
                else:
                    file.truncate(size)
            entry = {"format": FORMAT, "number": count + 1, "time": timestamp(), "event": event}
            line = json.dumps(entry | fields | {"previous": previous}).encode() + b"\n"
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
            end = {"count": count + 1, "hash": _hash(line), "size": file.tell()}
            write_json(self._end_path, end)

    def read(self) -> Iterator[dict[str, Any]]:
        """Each entry with its `hash`. Raises `BrokenRecordError` where the chain breaks."""
        count, last, _ = self._end()
        previous, number = _START, 0
        if self.path.exists():
            with self.path.open("rb") as file:
                for number, line in enumerate(file, 1):
                    if number > count and not line.endswith(b"\n"):  # it is being written
                        break
                    entry = self._checked(line, number, previous)
                    previous = _hash(line)
                    if number == count and previous != last:
                        raise self._broken(f"line {number} was changed")
                    yield entry | {"hash": previous}
        if number < count:
            raise self._broken(f"it ends after {number} of its {count} lines")
        if number > 1 and not count:
            raise self._broken(f"{self._end_path.name} is missing")

    def _checked(self, line: bytes, number: int, previous: str) -> dict[str, Any]:
        try:
            entry = dict(json.loads(line))
        except (TypeError, ValueError):
            raise self._broken(f"line {number} cannot be read") from None
        if (entry.get("number"), entry.get("previous")) != (number, previous):
            raise self._broken(f"line {number} does not follow from the line before it")
        check_format(entry.get("format"), self.path)
        return entry

    def _end(self) -> tuple[int, str, int]:
        if not self._end_path.exists():
            return 0, _START, 0
        try:
            end = read_json(self._end_path)
            return int(end["count"]), str(end["hash"]), int(end["size"])
        except (DamagedFileError, KeyError, TypeError):
            raise self._broken(f"{self._end_path.name} is damaged") from None

    def _broken(self, how: str) -> BrokenRecordError:
        return BrokenRecordError(
            f"The record {self.path} is broken: {how}. Compare it with a copy. "
            "`fedcausal site restart-record` sets it aside, and begins a new one."
        )


def _hash(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()


def describe_sent(entry: dict[str, Any]) -> str:
    """A reply's entry, as a sentence."""
    if "error" in entry:
        return f"Sent no data, but this: {entry['error']}"
    what = _SENT.get(entry["kind"], f"a reply to {entry['kind']}")
    if "scheme" in entry["fields"]:
        what = f"{what}, under masks" if entry["arrays"] else "keys for a secure sum"
    arrays = f"{counted(len(entry['arrays']), 'array')}, " if entry["arrays"] else ""
    return f"Sent {what} ({arrays}{entry['bytes']:,} bytes)."


def describe_entry(entry: dict[str, Any]) -> str:
    """An entry of the record, in words."""
    short = entry.get("proposal", "none")[:SHORT]
    match entry["event"]:
        case "start":
            return f"The site started, with accept: {entry['accept']}."
        case "run":
            code = entry.get("code_sha256", "unread")[:SHORT]
            verdict = f"{entry['decision']}: {entry['reason']}"
            method = f"{entry['method']}, " if "method" in entry else ""
            text = f"Run {entry['run']} ({method}id {short}, code {code}) is {verdict}."
            asked, in_force = non_default(entry.get("settings", {})), entry.get("in_force", {})
            for title, settings in (("Asked", asked), ("In force", in_force)):
                if settings:
                    text += f" {title}: {' '.join(f'{k}={v}' for k, v in settings.items())}."
            return text
        case "decision":
            return f"{entry['by']} {entry['decision']} {short}."
        case "reply":
            return f"{entry['kind']}: {describe_sent(entry)}"
        case "end lost":
            return "record-end.json was damaged, so a cut before this line would not show."
        case "restart":
            return f"{entry['by']} began this record. The broken one is {entry['kept_as']}."
    return "The server revoked this site."


def non_default(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that differ from their defaults."""
    defaults = _defaults()
    return {key: value for key, value in settings.items() if value not in (defaults.get(key), "")}


@cache
def _defaults() -> dict[str, Any]:
    return Settings.from_flat({}).to_flat()
