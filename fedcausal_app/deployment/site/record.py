"""A site's own record of its runs, decisions and replies. Each line holds the last one's hash."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedcausal_app.errors import DamagedFileError, RunError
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

_START = "0" * 64


class BrokenRecordError(RunError):
    """The record is not as it was written."""


class Record:
    """`record.jsonl` in a site's state. `record-end.json` pins its end, so that a cut shows."""

    def __init__(self, state: Path) -> None:
        self.path, self._end_path = state / "record.jsonl", state / "record-end.json"

    def append(self, event: str, **fields: Any) -> None:
        """Add an entry, and wait until it is on the disk."""
        make_private_folder(self.path.parent)
        with self._lock():
            try:
                self._end()
            except BrokenRecordError:  # as after a power cut. The record itself then says so
                self._append("end lost", {"kept_as": set_aside(self._end_path).name})
            self._append(event, fields)

    def restart(self, user: str) -> Path | None:
        """If the record is broken, set it aside and begin another. Returns the old one's path."""
        with self._lock():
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
            write_json(
                self._end_path, {"count": count + 1, "hash": _hash(line), "size": file.tell()}
            )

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

    def _lock(self) -> FileLock:
        return FileLock(self.path.with_suffix(".lock"))

    def _broken(self, how: str) -> BrokenRecordError:
        return BrokenRecordError(
            f"The record {self.path} is broken: {how}. Compare it with a copy. "
            "`fedcausal site restart-record` sets it aside, and begins a new one."
        )


def _hash(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()
