"""Read and write files: atomic writes, locks, hashes and format versions."""

import errno
import hashlib
import json
import os
import re
import secrets
import stat
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import lru_cache
from itertools import count, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from charset_normalizer import from_bytes

from fedcausal_app.errors import DamagedFileError, InputError, one_line

FORMAT = 1
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_CODECS = ["utf_8", "utf_16", "cp1252"]


def user_path(path: str | os.PathLike[str]) -> Path:
    """A path as typed, with `~` expanded. Unlike `Path.expanduser`, it leaves `~typo` alone."""
    return Path(os.path.expanduser(path))


def free_path(path: str | os.PathLike[str], overwrite: bool, flag: str = "--out") -> Path:
    """The path for an output. Raises `InputError` if it exists and may not be overwritten."""
    out = user_path(path)
    if os.path.lexists(out) and not (overwrite and out.is_file()):
        raise InputError(
            f"{out} exists. Give another {flag}, or add --overwrite to replace a file."
        )
    return out


def check_not_input(
    out: Path, inputs: Iterable[str | os.PathLike[str]], flag: str = "--out"
) -> None:
    """Raise `InputError` if writing `out` would replace one of the files that a command reads."""
    if out.exists():
        for path in map(user_path, inputs):
            if path.exists() and path.samefile(out):
                raise InputError(f"{out} is an input of this command. Give another {flag}.")


def make_private_folder(folder: Path) -> None:
    """Create a folder and its missing parents, which only this user can then open."""
    missing = takewhile(lambda path: not path.exists(), [folder, *folder.parents])
    for path in reversed(list(missing)):
        path.mkdir(mode=0o700, exist_ok=True)


def make_private(path: Path) -> None:
    """Take other users' rights off a file or folder, if it exists and this user may."""
    with suppress(OSError):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
            path.chmod(mode & ~0o077)


def cache_folder() -> Path:
    """Where decoded images and features are kept."""
    if configured := os.environ.get("FEDCAUSAL_CACHE"):
        return user_path(configured)
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fedcausal"


@contextmanager
def atomic(path: Path, sole_writer: bool = False, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only if the block ends without an error.

    Only this user can read the file. A sole writer reuses one scratch name, and so replaces what a
    killed process left there.
    """
    make_private_folder(path.parent)
    scratch = path.with_name(f".{path.name if sole_writer else uuid.uuid4().hex}.partial")
    try:
        scratch.touch(0o600)
        yield scratch
        if durable:
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(scratch)):  # a failed write names no file
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        with suppress(OSError):  # absent, or on a disk that cannot be written
            scratch.unlink()


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path` only if the block ends without an error."""
    make_private_folder(path.resolve().parent)
    with TemporaryDirectory(dir=path.resolve().parent, prefix=".") as scratch:
        make_private_folder(folder := Path(scratch, "new"))
        yield folder
        folder.rename(path.resolve())


def set_aside(path: Path) -> Path:
    """Move a damaged file or folder to a new name beside it, and return that."""
    names = (path.with_name(f"{path.name}.damaged-{number}") for number in count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


@contextmanager
def writing(path: Path, flag: str = "--out") -> Iterator[Path]:
    """`atomic`, for a file that the user named with this flag. Raises `InputError` if it fails."""
    try:
        with atomic(path) as scratch:
            yield scratch
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give another {flag}.") from error


@contextmanager
def locked(folder: Path, busy: str, seconds: float = 0) -> Iterator[None]:
    """Lock a folder against other processes, or raise `InputError(busy)` after `seconds`."""
    from filelock import FileLock, Timeout

    make_private_folder(folder)
    try:
        lock = FileLock(folder / ".lock").acquire(seconds)
    except Timeout:
        raise InputError(busy) from None
    with lock:
        yield


def secret_in(folder: Path) -> bytes:
    """The folder's secret key for keyed hashes, which is made on first use."""
    from filelock import FileLock

    path = folder / "secret"
    if not path.exists():
        make_private_folder(folder)
        with FileLock(folder / ".secret.lock"):
            if not path.exists():
                with atomic(path) as scratch:
                    scratch.write_bytes(secrets.token_bytes(32))
    return path.read_bytes()


def decode_text(raw: bytes) -> str:
    """Decode UTF-8, UTF-16 with a byte-order mark, or Windows-1252. Raises `UnicodeError`."""
    # Names and codes are not prose. With no sample to judge, the first encoding that fits is taken.
    matches = from_bytes(
        raw, steps=1, chunk_size=0, cp_isolation=_CODECS, preemptive_behaviour=False
    )
    if not matches:
        raise UnicodeError("it is not text in UTF-8, UTF-16 or Windows-1252")
    return str(matches.best())


def as_text(cell: str) -> str:
    """Escape a CSV cell that a spreadsheet would take for a formula."""
    is_formula = cell.startswith(_FORMULA_STARTS) and not re.fullmatch(r"[+-]?\d+(\.\d+)?", cell)
    return f"'{cell}" if is_formula else cell


def as_path_text(path: str) -> str:
    """`as_text` for a path, which `./` keeps usable."""
    return f"./{path}" if path.startswith(_FORMULA_STARTS) else path


def file_sha256(path: Path) -> str:
    """The SHA-256 of a file's bytes, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def json_sha256(content: object) -> str:
    """The SHA-256 of a value's JSON form, in hex."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def check_format(version: object, path: Path, newest: int = FORMAT) -> None:
    """Raise `InputError` unless `version` is a format from 1 up to `newest`."""
    if version is None:
        raise damaged(path, ValueError("it has no format number"))
    if str(version) not in map(str, range(1, newest + 1)):
        raise InputError(
            f"{path} has format {version}, but this fedcausal reads format {newest}. "
            "If a later release wrote it, upgrade fedcausal."
        )


def file_sha256_once(path: Path) -> str:
    """`file_sha256`, which is computed again only if the file has changed."""
    status = path.stat()
    return _sha256_at(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache
def _sha256_at(path: Path, *stamp: int) -> str:
    return file_sha256(path)


def visible_files(folder: Path, pattern: str) -> list[Path]:
    """The files in a folder that match and are not hidden, in order."""
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def timestamp() -> str:
    """The time in UTC, as stored files have it."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write a JSON object atomically, with the format number added unless it has its own."""
    text = json.dumps({"format": FORMAT, **content}, indent=2, allow_nan=False)
    with atomic(path) as scratch:
        scratch.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path, newest: int = FORMAT) -> dict[str, Any]:
    """Read what `write_json` wrote. Raises `DamagedFileError` if it is missing or damaged."""
    try:
        content = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise damaged(path, error) from error
    check_format(content.get("format"), path, newest)
    return content


def damaged(path: Path, error: Exception) -> InputError:
    """The error for a stored file that is missing or wrong, or that the system would not read."""
    if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT):
        return InputError(f"Cannot read {path} ({one_line(error)[:200]}). Check its disk.")
    text = f"Cannot read {path} ({one_line(error)[:200]}). Restore it from a good copy."
    return DamagedFileError(text, path)
