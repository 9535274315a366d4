"""Benchmark cards: find the datasets that a card lists, download them, or say where to put them."""

import hashlib
import math
import os
import shutil
import urllib.request
from contextlib import AbstractContextManager
from contextvars import ContextVar
from itertools import product
from pathlib import Path

from filelock import FileLock

from fedcausal_app.common.events import Job, assigned, warn_once
from fedcausal_app.common.names import name_key
from fedcausal_app.datasets.benchmarks.layouts import Spec, find_layout, read_layout
from fedcausal_app.datasets.images.corruptions import CORRUPTIONS
from fedcausal_app.datasets.listing.folders import find_images
from fedcausal_app.datasets.records import Collection, Corrupted, Record
from fedcausal_app.errors import InputError, one_line
from fedcausal_app.settings.files import read_shipped
from fedcausal_app.settings.schema import DataSettings
from fedcausal_app.stored.files import user_path

_TIMEOUT_SECONDS = 30
_MEGABYTE = 2**20
_may_download = ContextVar("may_download", default=True)


class MissingDataError(InputError):
    """A dataset that a card lists is not on this machine."""


def without_downloads(applies: bool = True) -> AbstractContextManager[None]:
    """If it `applies`, missing data raises `MissingDataError` in the block and is not fetched."""
    return assigned(_may_download, not applies)


def data_folder() -> Path:
    """Where benchmarks are kept: `$FEDCAUSAL_DATA`, or `~/.local/share/fedcausal`."""
    return user_path(os.environ.get("FEDCAUSAL_DATA") or "~/.local/share/fedcausal")


def card_or_folder(name: str) -> str:
    """For a card's name that is a folder too: the card if its data is here, and else the folder."""
    folder = Path(name).absolute()
    if not any(find_images(folder)):
        return name
    if is_at_hand(read_shipped("card", name)):
        warn_once(f"{name} means the benchmark, not the folder {folder}. For that, write ./{name}")
        return name
    warn_once(f"{name} means the folder {folder}, as your own data. The benchmark is not here.")
    return str(folder)


def is_at_hand(card: Spec) -> bool:
    """Whether any of the card's data is on this machine. A card that lists none needs none."""
    return "sets" not in card or any(find_layout(data_folder(), spec) for spec in card["sets"])


def obtain(dataset: Spec) -> tuple[Spec, Path]:
    """The layout and folder of one of a card's datasets, which is downloaded if need be."""
    root, failure = data_folder(), ""
    is_offline = os.environ.get("FEDCAUSAL_OFFLINE", "0").lower() not in ("", "0", "false", "no")
    if "download" in dataset and not _may_download.get():
        failure = ", and a run would try to download it"
    elif "download" in dataset and not is_offline and not find_layout(root, dataset):
        try:
            download(dataset["download"], root)
        except Exception as error:  # networks, hubs and archives raise unrelated types
            failure = f", and its download failed ({one_line(error)[:200]})"
    if located := find_layout(root, dataset):
        return located
    place = dataset["layouts"][0]["at"][0]
    raise MissingDataError(
        f"{dataset['name']} is not in {root / place}{failure}. Put {dataset['by-hand']} there, or "
        f"set FEDCAUSAL_DATA to the folder that holds {place}."
    )


def read_card(card: Spec, settings: DataSettings) -> Collection:
    """List the labelled images of a benchmark that is split by domain."""
    collection = Collection([])
    sets = card["sets"]
    if card["protocol"].get("any-domains"):
        sets = _sets_to_use(sets, settings, collection.warnings)
    for dataset in sets:
        listed = read_layout(*obtain(dataset), dataset, settings)
        collection.records += listed.records
        collection.skipped |= listed.skipped
        collection.warnings += listed.warnings
    if card["protocol"].get("corrupt-tests"):
        levels = [settings.severity] if settings.severity else range(1, 6)
        tests = [record for record in collection.records if record.is_test]
        collection.records += [
            Record(Corrupted(test.image, name, level), test.label, name, "test")
            for name, level, test in product(CORRUPTIONS, levels, tests)
        ]
    return collection


def _sets_to_use(sets: list[Spec], settings: DataSettings, warnings: list[str]) -> list[Spec]:
    """The named sets, or else those on this machine. With under two, also those that download."""
    named = {name_key(name) for name in (*settings.domains, *settings.target)}
    if settings.domains:
        return [spec for spec in sets if name_key(spec["domain"]) in named]
    present = [spec for spec in sets if find_layout(data_folder(), spec)]
    if len(present) < 2:
        present = [spec for spec in sets if spec in present or "download" in spec]
    used = [spec for spec in sets if spec in present or name_key(spec["domain"]) in named]
    if absent := [spec["name"] for spec in sets if spec not in used]:
        warnings.append(
            f"{', '.join(absent)} are not in {data_folder()}, so this is not the paper's "
            "protocol. Name every domain in 'domains' to fetch them or be told how."
        )
    return used


def download(source: Spec, root: Path) -> None:
    """Download into `root / source["into"]`, which appears only once it is complete and checked."""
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


def _from_hub(source: Spec, folder: Path) -> None:
    """Write each image's own bytes as `<domain or split>/<class>/<row>`. The hub checks hashes."""
    os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")  # both are read on import
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    try:
        from datasets.features import Image
        from flwr_datasets import FederatedDataset
    except ImportError:
        raise OSError("it needs flwr-datasets: in the clone, run pip install '.[data]'") from None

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
