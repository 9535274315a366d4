"""The cache folder: writing to it, listing it, and removing its least recently used entries."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from fedcausal_app.errors import InputError
from fedcausal_app.stored.files import cache_folder, make_private_folder

# The cache's folders, and the files in each that a run can make again. Hashes name them, so that
# a user's own files in such a folder are left alone.
_HASH = "[0-9a-f]" * 32 + "*"
_TRIMMED = {
    "images": (f"{_HASH}.npy", f"{_HASH}.json", f"{_HASH}.draft", f".{_HASH}.partial"),
    "features": (f"{_HASH}/{_HASH}.safetensors", f"{_HASH}/.{_HASH}.partial"),
    "cases": (f"{_HASH}.f32", f"{_HASH}.json"),
    "encoders": (f"{_HASH}.json",),
}
# A stored run may need these, and nothing can make them again.
_KEPT = ("datasets", "sites", "seen")


class CacheEntry(NamedTuple):
    """One item in the cache: files that are used, and removed, together."""

    used: float  # when a run last read them, in seconds since 1970
    size: int  # bytes
    kind: str
    files: list[Path]


def entries() -> Iterator[CacheEntry]:
    """Every entry in the cache, including the kinds that are never trimmed."""
    root = cache_folder()
    for kind, patterns in (_TRIMMED | dict.fromkeys(_KEPT, ("**/*",))).items():
        by_stem = defaultdict(list)
        for path in {path for pattern in patterns for path in (root / kind).glob(pattern)}:
            with suppress(FileNotFoundError):  # a run may be at work
                if path.is_file():
                    by_stem[path.with_suffix("")].append((path, path.stat()))
        for files in by_stem.values():
            used = max(status.st_mtime for _, status in files)
            size = sum(status.st_size for _, status in files)
            yield CacheEntry(used, size, kind, [path for path, _ in files])


def trim(most_bytes: int | None, unused_days: float | None) -> list[CacheEntry]:
    """Remove entries, the least recently used first, until both limits hold. Returns them."""
    trimmable = sorted(entry for entry in entries() if entry.kind not in _KEPT)
    size = sum(entry.size for entry in trimmable)
    removed = []
    for entry in trimmable:
        is_old = unused_days is not None and time.time() - entry.used > unused_days * 86_400
        if is_old or (most_bytes is not None and size > most_bytes):
            for path in entry.files:
                path.unlink(missing_ok=True)
            size -= entry.size
            removed.append(entry)
    return removed


@contextmanager
def writing_cache(folder: Path) -> Iterator[None]:
    """Create a cache folder, and turn an `OSError` within the block into advice for the user."""
    try:
        make_private_folder(folder)
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write the cache in {folder}: {error.strerror}. Set FEDCAUSAL_CACHE to a "
            "writable folder with free space, or trim it with `fedcausal cache`."
        ) from error


def mark_used(path: Path) -> None:
    """Note that a cache file was just used, so that trimming removes others first."""
    with suppress(OSError):  # the cache may be read-only
        os.utime(path)
