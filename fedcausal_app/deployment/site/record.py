"""A site's own record of its runs, decisions and replies. Each line holds the last one's hash."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedcausal_app.errors import RunError
from fedcausal_app.storage import FORMAT, check_format, read_json, timestamp, write_json

_START = "0" * 64


class BrokenRecordError(RunError):
    """The record is not as it was written."""


class Record:
    """`record.jsonl` in a site's state. `record-end.json` pins its end, so that a cut shows."""

    def __init__(self, state: Path) -> None:
        self.path, self._end_path = state / "record.jsonl", state / "record-end.json"

    def append(self, event: str, **fields: Any) -> None:
        """Add an entry, and wait until it is on the disk."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._lock(), self.path.open("a+b") as file:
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
        end = read_json(self._end_path)
        return int(end["count"]), str(end["hash"]), int(end["size"])

    def _lock(self) -> FileLock:
        return FileLock(self.path.with_suffix(".lock"))

    def _broken(self, how: str) -> BrokenRecordError:
        return BrokenRecordError(
            f"The record {self.path} is broken: {how}. Compare it with a copy."
        )


def _hash(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()
