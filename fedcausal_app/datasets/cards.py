"""Benchmark cards: find the datasets that a card lists, download them, or say where to put them."""

import os
from contextlib import AbstractContextManager
from contextvars import ContextVar
from pathlib import Path

from fedcausal_app.common.events import assigned
from fedcausal_app.common.names import name_key
from fedcausal_app.datasets.corruptions import corrupted_tests
from fedcausal_app.datasets.download import download, is_offline
from fedcausal_app.datasets.layouts import Spec, find_layout, read_layout
from fedcausal_app.datasets.records import Collection
from fedcausal_app.errors import InputError, one_line
from fedcausal_app.settings.schema import DataSettings
from fedcausal_app.stored.files import user_path

_may_download = ContextVar("may_download", default=True)


class MissingDataError(InputError):
    """A dataset that a card lists is not on this machine."""


def without_downloads(applies: bool = True) -> AbstractContextManager[None]:
    """If it `applies`, missing data raises `MissingDataError` in the block and is not fetched."""
    return assigned(_may_download, not applies)


def data_folder() -> Path:
    """Where benchmarks are kept: `$FEDCAUSAL_DATA`, or `~/.local/share/fedcausal`."""
    return user_path(os.environ.get("FEDCAUSAL_DATA") or "~/.local/share/fedcausal")


def is_at_hand(card: Spec) -> bool:
    """Whether any of the card's data is on this machine. A card that lists none needs none."""
    return "sets" not in card or any(find_layout(data_folder(), one) for one in card["sets"])


def obtain(dataset: Spec) -> tuple[Spec, Path]:
    """The layout and folder of one of a card's datasets, which is downloaded if need be."""
    root = data_folder()
    failure = ""
    if "download" in dataset and not _may_download.get():
        failure = ", and a run would try to download it"
    elif "download" in dataset and not is_offline() and not find_layout(root, dataset):
        try:
            download(dataset["download"], root)
        except Exception as error:  # networks, hubs and archives raise unrelated types
            failure = f", and its download failed ({one_line(error)[:200]})"
    if found := find_layout(root, dataset):
        return found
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
        found = read_layout(*obtain(dataset), dataset, settings)
        collection.records += found.records
        collection.skipped |= found.skipped
        collection.warnings += found.warnings
    if card["protocol"].get("corrupt-tests"):
        collection.records += corrupted_tests(collection.records, settings.severity)
    return collection


def _sets_to_use(sets: list[Spec], settings: DataSettings, warnings: list[str]) -> list[Spec]:
    """The named sets, or else those on this machine. With under two, also those that download."""
    named = {name_key(name) for name in (*settings.domains, *settings.target)}
    if settings.domains:
        return [one for one in sets if name_key(one["domain"]) in named]
    present = [one for one in sets if find_layout(data_folder(), one)]
    if len(present) < 2:
        present = [one for one in sets if one in present or "download" in one]
    used = [one for one in sets if one in present or name_key(one["domain"]) in named]
    if absent := [one["name"] for one in sets if one not in used]:
        warnings.append(
            f"{', '.join(absent)} are not in {data_folder()}, so this is not the paper's "
            "protocol. Name every domain in 'domains' to fetch them or be told how."
        )
    return used
