"""List what the cache holds, and remove its least recently used entries."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fedcausal_app.stored.files import cache_folder

# The cache's folders, and the files in each that a run can make again. Hashes name them, so that
# a user's own files in such a folder are left alone.
_HASH = "[0-9a-f]" * 32 + "*"
_TRIMMED = {
    "images": (f"{_HASH}.npy", f"{_HASH}.json", f"{_HASH}.draft", f".{_HASH}.partial"),
    "features": (f"{_HASH}/{_HASH}.safetensors", f"{_HASH}/.{_HASH}.partial"),
    "encoders": (f"{_HASH}.json",),
}
# A stored run may need these, and nothing can make them again.
KEPT = ("datasets", "sites", "seen")


class Entry(NamedTuple):
    """One item in the cache: files that are used, and removed, together."""

    used: float  # when a run last read them, in seconds since 1970
    size: int  # bytes
    kind: str
    files: list[Path]


def entries() -> Iterator[Entry]:
    """Every entry in the cache, including the kinds that are never trimmed."""
    root = cache_folder()
    for kind, patterns in (_TRIMMED | dict.fromkeys(KEPT, ("**/*",))).items():
        by_stem = defaultdict(list)
        for path in {path for pattern in patterns for path in (root / kind).glob(pattern)}:
            with suppress(FileNotFoundError):  # a run may be at work
                if path.is_file():
                    by_stem[path.with_suffix("")].append((path, path.stat()))
        for files in by_stem.values():
            used = max(status.st_mtime for _, status in files)
            size = sum(status.st_size for _, status in files)
            yield Entry(used, size, kind, [path for path, _ in files])


def trim(most_bytes: int | None, unused_days: float | None) -> list[Entry]:
    """Remove entries, the least recently used first, until both limits hold. Returns them."""
    found = sorted(entry for entry in entries() if entry.kind not in KEPT)
    size = sum(entry.size for entry in found)
    removed = []
    for entry in found:
        is_old = unused_days is not None and time.time() - entry.used > unused_days * 86_400
        if is_old or (most_bytes is not None and size > most_bytes):
            for path in entry.files:
                path.unlink(missing_ok=True)
            size -= entry.size
            removed.append(entry)
    return removed
