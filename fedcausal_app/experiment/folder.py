"""A run's folder. `docs/runs.md` describes the files."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from fedcausal_app.errors import InputError, as_run_error
from fedcausal_app.settings import Settings
from fedcausal_app.storage import FORMAT, atomic, read_json

_FILES = ("rounds.jsonl", "config.yaml", "result.json", "error.txt")
_CONTENT = (*_FILES, "checkpoint", "model", "sites")


@dataclass(frozen=True)
class Run:
    """A finished run. It can stand wherever the path of its folder can."""

    folder: Path

    @property
    def result(self) -> dict[str, Any]:
        """The content of `result.json`."""
        return read_json(self.folder / "result.json")

    def __fspath__(self) -> str:
        return str(self.folder)


def record_failure(folder: Path, error: Exception) -> None:
    failure = as_run_error(error)
    with suppress(OSError):  # a full disk must not hide the first error
        folder.mkdir(parents=True, exist_ok=True)
        text = f"{error if isinstance(error, InputError) else failure}\n\n{failure.details}"
        (folder / "error.txt").write_text(text, encoding="utf-8", errors="replace")


class RunFolder:
    def __init__(self, settings: Settings) -> None:
        self.path = Path(settings.out)
        self._records_written = 0

    def check_free(self) -> None:
        """Refuse a place where a run would overwrite something, or could not be written."""
        if found := [name for name in _CONTENT if os.path.lexists(self.path / name)]:
            raise self._taken(found[0])
        existing = next(path for path in (self.path, *self.path.parents) if os.path.lexists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(f"{existing} is not a folder that can be written. Change 'out'.")

    def claim(self, settings: Settings) -> None:
        """Create the folder and write `config.yaml`. Of two runs at once, only one succeeds."""
        self.check_free()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / "rounds.jsonl").touch(exist_ok=False)
        except FileExistsError:
            raise self._taken("rounds.jsonl") from None
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror}. Change 'out'.") from None
        # Without `out`, so that the file repeats the run in a new folder.
        config = {"format": FORMAT, **settings.to_flat()}
        del config["out"]
        with atomic(self.path / "config.yaml") as scratch:
            scratch.write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")

    def log_rounds(self, records: Sequence[dict[str, Any]]) -> None:
        """Append the records that `rounds.jsonl` does not have yet."""
        with (self.path / "rounds.jsonl").open("a", encoding="utf-8") as file:
            for record in records[self._records_written :]:
                file.write(json.dumps({"format": FORMAT, **record}) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self._records_written = len(records)

    def _taken(self, evidence: str) -> InputError:
        return InputError(
            f"{self.path} already holds a run (it has {evidence}). Give another 'out' folder."
        )
