"""Read labelled images and partition them among sites, independently of methods and Flower."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fedcausal_app.datasets.benchmarks.cards import read_card
from fedcausal_app.datasets.benchmarks.spurious import ColoredData, WaterbirdsData
from fedcausal_app.datasets.listing.python import export_dataset, import_dataset
from fedcausal_app.datasets.listing.snapshot import check_listing, is_held
from fedcausal_app.datasets.listing.user_data import read_user_data, with_class_names
from fedcausal_app.datasets.records import Collection
from fedcausal_app.datasets.splits.domains import DomainData
from fedcausal_app.datasets.splits.sites import PooledData
from fedcausal_app.datasets.types import FederatedData, SiteData, Split
from fedcausal_app.errors import InputError, nearest
from fedcausal_app.settings.files import read_shipped, shipped
from fedcausal_app.settings.layers import names_python_object
from fedcausal_app.settings.schema import AT_SITES, DataSettings

__all__ = ["FederatedData", "SiteData", "Split", "has_domains", "open_data", "read_collection"]

_SPURIOUS: dict[str, type[ColoredData | WaterbirdsData]] = {
    "colored": ColoredData,
    "waterbirds": WaterbirdsData,
}


def open_data(settings: DataSettings) -> FederatedData:
    """Find the data and name its sites. No image is decoded yet."""
    data = _open_sites(settings)
    return PooledData(data) if settings.method == "pooled" else data


def _open_sites(settings: DataSettings) -> FederatedData:
    card = _card(settings)
    if has_domains(settings):
        collection = read_collection(settings)
        check_listing(collection)
        official_tests = card.get("protocol", {}).get("official-tests")
        return DomainData(collection, settings, bool(official_tests))
    if is_held():  # the other benchmarks read their files themselves
        check_listing(read_collection(settings))
    return _SPURIOUS[card["protocol"]["kind"]](card, settings)


def _card(settings: DataSettings) -> dict[str, Any]:
    """The benchmark's card, or nothing for a user's own data."""
    return read_shipped("card", settings.data) if settings.data in shipped("card") else {}


def has_domains(settings: DataSettings) -> bool:
    """Whether the data is split by domain. The benchmarks with a shortcut are tested at each p."""
    card = _card(settings)
    return not card or card["protocol"]["kind"] == "domains"


def read_collection(settings: DataSettings) -> Collection:
    """List every labelled image that `settings.data` names, before any split."""
    if card := _card(settings):
        if settings.task_name != "single-label":
            raise InputError(f"{settings.data} has one class for each image. Give your own data.")
        if spurious := _SPURIOUS.get(card["protocol"]["kind"]):
            return spurious.collection(card, settings)
        listed = read_card(card, settings)
        return replace(listed, records=with_class_names(listed.records, settings))
    if names_python_object(settings.data):
        return read_user_data(export_dataset(import_dataset(settings.data)), settings)
    if settings.data == AT_SITES:
        raise InputError("This run's images lie at deployed sites. Set 'engine', or name 'data'.")
    path = Path(settings.data)
    if not path.exists():
        guess = nearest(path.name, shipped("card"))
        raise InputError(
            f"There is no folder or file {path}. "
            + (f"Did you mean the card {guess!r}? " if guess else "")
            + "Give a folder of images, a label file, or a name from `fedcausal list data`."
        )
    return read_user_data(path, settings)
