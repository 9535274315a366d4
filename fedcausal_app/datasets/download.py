"""Download a benchmark. Its folder appears only once it is complete and checked."""

import hashlib
import math
import os
import shutil
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedcausal_app.common.events import Job

_TIMEOUT_SECONDS = 30
_MEGABYTE = 2**20


def is_offline() -> bool:
    """Whether `$FEDCAUSAL_OFFLINE` forbids downloads."""
    return os.environ.get("FEDCAUSAL_OFFLINE", "0").lower() not in ("", "0", "false", "no")


def download(source: Mapping[str, Any], root: Path) -> None:
    """Download a card's `source` into `root / source["into"]`. Errors are not caught."""
    target = root / source["into"]
    target.parent.mkdir(parents=True, exist_ok=True)
    staging = target.with_name(f".{target.name}.partial")
    with FileLock(target.with_name(f".{target.name}.lock")):
        if target.exists() and any(target.iterdir()):  # another process's, or the user's own
            return
        shutil.rmtree(staging, ignore_errors=True)  # what a killed process left
        staging.mkdir()
        try:
            if "hub" in source:
                _from_hub(source, staging)
            for name, md5 in source.get("files", {}).items():
                _fetch(source["url"] + name, staging / name, md5)
            # An archive holds a folder of the target's name.
            whole = staging / target.name if (staging / target.name).is_dir() else staging
            whole.replace(target)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _fetch(url: str, path: Path, md5: str | None) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as reply, path.open("wb") as file:
        size = int(reply.headers.get("Content-Length") or 0)
        job = Job(f"Downloading {path.name}", math.ceil(size / _MEGABYTE), "MB")
        while chunk := reply.read(_MEGABYTE):
            file.write(chunk)
            digest.update(chunk)
            job.advance(1)
        if file.tell() < size:
            raise OSError(f"{url} broke off after {file.tell():,} of {size:,} bytes")
    if md5 and digest.hexdigest() != md5:
        raise OSError(f"{url} has the MD5 {digest.hexdigest()}, not the published {md5}")
    if path.name.endswith((".tar", ".tar.gz")):
        shutil.unpack_archive(path, path.parent, filter="data")
        path.unlink()


def _from_hub(source: Mapping[str, Any], folder: Path) -> None:
    """Write each image's own bytes as `<domain or split>/<class>/<row>`. The hub checks hashes."""
    os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")  # both are read on import
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    try:
        from datasets.features import Image
        from flwr_datasets import FederatedDataset
    except ImportError:
        raise OSError(
            "it needs flwr-datasets: in the clone, run pip install '.[data,hf]'"
        ) from None

    hub = FederatedDataset(dataset=source["hub"], partitioners={}, shuffle=False)
    for split in source["splits"]:
        rows = hub.load_split(split).cast_column("image", Image(decode=False))
        names = getattr(rows.features["label"], "names", None)
        job = Job(f"Unpacking {source['hub']}", len(rows))
        for number, row in enumerate(rows):
            levels = [row.get("domain", split), names[row["label"]] if names else row["label"]]
            place = folder.joinpath(*(str(level).replace("/", "_").lstrip(".") for level in levels))
            place.mkdir(parents=True, exist_ok=True)
            raw = row["image"]["bytes"]
            suffix = "png" if raw.startswith(b"\x89PNG") else "jpg"
            (place / f"{number:06}.{suffix}").write_bytes(raw)
            job.advance(1)
