"""A run's folder. `docs/reference.md` describes the files."""

import json
import os
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from fedcausal_app.common.names import counted, without_example
from fedcausal_app.errors import InputError, as_run_error
from fedcausal_app.stored import migrations
from fedcausal_app.stored.files import (
    FORMAT,
    atomic,
    check_format,
    damaged,
    locked,
    make_private,
)
from fedcausal_app.stored.yaml_files import read_versioned_yaml

_FILES = ("rounds.jsonl", "config.yaml", "result.json", "analysis.json")
_CONTENT = (*_FILES, "checkpoint", "model", "sites", "alone", "seen")
REQUESTED = "requested.yaml"  # stands for config.yaml until the roll call has ended
_REQUEST_MARK = "# The settings of a fedcausal run that has not begun.\n"
_LOCK_SECONDS = 10  # a killed run's processes take a moment to end


def has_begun(folder: Path) -> bool:
    """Whether the folder holds any part of a run."""
    return any(os.path.lexists(folder / name) for name in _CONTENT)


def files_of_run(folder: Path) -> list[Path]:
    """The files that a run has written in the folder, apart from its report."""
    return [path for name in _CONTENT for path in (folder / name, *(folder / name).rglob("*"))]


def record_failure(folder: Path, error: Exception) -> None:
    """Write `error.txt`: the message on its first line, and then the traceback."""
    failure = as_run_error(error)
    text = f"{error if isinstance(error, InputError) else failure}\n\n{failure.details}"
    text = "\n".join(map(without_example, text.split("\n")))  # a run's folder may be shared
    # A full disk must not hide the first error.
    with suppress(OSError), atomic(folder / "error.txt", durable=False) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="replace")


def read_config(folder: Path) -> dict[str, Any] | None:
    """The settings of the run in `folder`, even one that has only been requested."""
    path = next((p for p in (folder / "config.yaml", folder / REQUESTED) if p.is_file()), None)
    if not path:
        return None
    migrate = migrations.requested_settings if path.name == REQUESTED else migrations.run_settings
    content = migrate(*read_versioned_yaml(path, migrations.SETTINGS_FORMAT))
    return {key: value for key, value in content.items() if value not in (None, "", [])}


def read_rounds(folder: Path, last: int | None = None) -> list[dict[str, Any]]:
    """The lines of `rounds.jsonl` up to round `last`. One that was cut short is left out."""
    path, records = folder / "rounds.jsonl", []
    try:
        for line in path.read_bytes().split(b"\n")[:-1]:
            record = {**json.loads(line)}
            check_format(record.pop("format", None), path)
            if last is None or record["round"] <= last:
                records.append(record)
            if record["round"] == last:
                break
        numbers = [record["round"] for record in records if record["round"]]
        if last is not None and numbers != list(range(1, last + 1)):
            raise ValueError("rounds are missing")
    except InputError:
        raise
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise damaged(path, error) from error
    return records


def _write_settings(path: Path, settings: Mapping[str, Any]) -> None:
    # In plain values, and without `out`, so that the file repeats the run in a new folder.
    config = {"format": migrations.SETTINGS_FORMAT, **json.loads(json.dumps(settings))}
    del config["out"]
    with atomic(path, sole_writer=path.name != REQUESTED) as scratch:
        mark = _REQUEST_MARK if path.name == REQUESTED else ""
        scratch.write_text(mark + yaml.safe_dump(config, sort_keys=False), encoding="utf-8")


def _is_request(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(_REQUEST_MARK.encode())


def _lines(records: Sequence[dict[str, Any]]) -> str:
    return "".join(json.dumps({"format": FORMAT, **record}) + "\n" for record in records)


class RunFolder:
    """A run's folder, as the run that writes it uses it."""

    def __init__(self, path: str, has_tensorboard: bool = False) -> None:
        self.path, self.checkpoint = Path(path), Path(path, "checkpoint")
        self._records_written = 0
        # What the run would replace, beside its content.
        self._extras = [REQUESTED, "error.txt", *(["tensorboard"] if has_tensorboard else [])]

    def check_free(self, names: Sequence[str] = _CONTENT) -> None:
        """Refuse a place where a run would overwrite something, or could not be written."""
        if taken := [name for name in names if os.path.lexists(self.path / name)]:
            raise self._taken(taken[0])
        is_ours = _is_request(self.path / REQUESTED)  # a run failed here before it began
        for name in () if is_ours else self._extras:
            if os.path.lexists(self.path / name):
                raise InputError(
                    f"{self.path} holds a {name} that the run would replace. Move that, or give "
                    "another 'out' folder."
                )
        existing = next(path for path in (self.path, *self.path.parents) if os.path.lexists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(f"{existing} is not a folder that can be written. Change 'out'.")

    @contextmanager
    def requested(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Note the settings at once, so that a run that is killed while it starts can resume.

        Bad input leaves nothing behind.
        """
        self.check_free()
        made = [path for path in (self.path, *self.path.parents) if not os.path.lexists(path)]
        try:
            _write_settings(self.path / REQUESTED, settings)
            yield
        except (InputError, OSError):
            for remove in ((self.path / REQUESTED).unlink, *(path.rmdir for path in made)):
                with suppress(OSError):
                    remove()
            raise

    def locked(self, wait: bool = False) -> AbstractContextManager[None]:
        """Hold the folder for this process. With `wait`, another holder gets a moment to end."""
        busy = f"Another run is writing {self.path}. Wait for it to end."
        return locked(self.path, busy, _LOCK_SECONDS if wait else 0)

    def claim(self, settings: Mapping[str, Any], records: Sequence[dict[str, Any]] = ()) -> None:
        """Write `config.yaml` and the rounds so far. The caller holds the lock."""
        _write_settings(self.path / "config.yaml", settings)
        with atomic(self.path / "rounds.jsonl", sole_writer=True) as scratch:
            scratch.write_text(_lines(records), encoding="utf-8")
        self._records_written = len(records)
        for name in _CONTENT:  # an earlier release left them open
            make_private(self.path / name)
        for name in (REQUESTED, "error.txt"):
            (self.path / name).unlink(missing_ok=True)

    def retire_result(self) -> None:
        """Before the model is replaced: a result that is there always describes the model."""
        for name in ("result.json", "analysis.json", "model/README.md"):
            (self.path / name).unlink(missing_ok=True)

    def log_rounds(self, records: Sequence[dict[str, Any]]) -> None:
        """Append the records that `rounds.jsonl` does not have yet."""
        with (self.path / "rounds.jsonl").open("a", encoding="utf-8") as file:
            file.write(_lines(records[self._records_written :]))
            file.flush()
            os.fsync(file.fileno())
        self._records_written = len(records)

    def _taken(self, evidence: str) -> InputError:
        return InputError(
            f"{self.path} already holds a run (it has {evidence}). Give another 'out' folder, "
            "or go on with `fedcausal resume`."
        )


def describe_departure(site: str, how: str, run: str) -> str:
    """The warning for a source that a resumed run has lost."""
    return (
        f"Site {site!r} {how}. The run goes on from weights that hold its data, and still counts "
        f"its images. For a model without them: {command_to_remove(site, run)}"
    )


def command_to_remove(site: str, run: str) -> str:
    """The command that trains a run's model again without a site."""
    return f"fedcausal update {shlex.quote(run)} --remove {shlex.quote(site)} --out NEW"


def warnings_of_faults(records: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """A sentence for each site that was absent or rejected in some round."""
    for key in ("absent", "rejected"):
        faults = defaultdict(list)
        for record in records:
            for site, why in record.get(key, {}).items():
                faults[site].append((record["round"], why))
        for site, rounds in sorted(faults.items()):
            (number, why), count = rounds[0], counted(len(rounds), "round")
            yield f"Site {site!r} was {key} in {count}, first in {number} ({why})."
