"""A user's own data: a folder, a label file, or a folder that holds its label files."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from fedcausal_app.common.names import some_of, with_example
from fedcausal_app.datasets.classes import with_class_names
from fedcausal_app.datasets.folders import arrange
from fedcausal_app.datasets.labels.findings import describe_combined, pick_finding
from fedcausal_app.datasets.labels.tables import TABLE_SUFFIXES
from fedcausal_app.datasets.manifest import list_files, read_manifest
from fedcausal_app.datasets.masks import find_masks
from fedcausal_app.datasets.metadata import METADATA_NAMES, read_metadata
from fedcausal_app.datasets.records import Collection
from fedcausal_app.datasets.walk import EMPTY, NO_IMAGE, find_images
from fedcausal_app.errors import InputError
from fedcausal_app.settings.layers import with_absolute_paths
from fedcausal_app.settings.schema import DataSettings, Settings
from fedcausal_app.stored.files import user_path


def read_own(path: Path, settings: DataSettings, has_domains: bool | None = None) -> Collection:
    """List the labelled images of a folder or a label file, and check their labels."""
    if path.is_dir():
        collection = _read_folder(path, settings, has_domains)
    else:
        collection = read_manifest(path, settings)
        collection.warnings += _unused(settings, ["layout"], "a folder")
    if settings.finding:
        pick_finding(collection, settings.finding)
    collection.records = with_class_names(collection.records, settings)
    collection.warnings += describe_combined(collection)
    return collection


def _read_folder(root: Path, settings: DataSettings, has_domains: bool | None) -> Collection:
    rest = Collection([])
    images = _pictures_in(root, rest)
    others = [Path(name) for name, why in rest.ignored.items() if why == NO_IMAGE]
    tables = [path for path in others if path.suffix.lower() in TABLE_SUFFIXES]
    metadata = [path for path in tables if path.name.lower() in METADATA_NAMES]
    collection = None
    if metadata and not settings.layout:
        collection = read_metadata(root, metadata, images, settings, rest.warnings)
    if collection:
        collection.tables = metadata
        for path in metadata:
            del rest.ignored[str(path)]
    else:
        beside = [path for path in tables if path.parent == root and path.suffix != ".json"]
        hint = f" If {beside[0]} holds the labels, give that file as the data." if beside else ""
        try:
            collection = arrange(root, images, has_domains, settings.layout)
        except InputError as error:
            raise InputError(" ".join([f"{error}{hint}", *rest.warnings])) from None
        if beside and not rest.warnings and not settings.layout:
            rest.warnings.append(f"The folders' names are taken as the labels.{hint}")
        rest.warnings += _unused(settings, ["images", "columns"], "a label file")
        rest.warnings += _vanished(root, rest.ignored)
    collection.ignored |= rest.ignored
    collection.warnings += rest.warnings
    collection.notes += rest.notes
    return collection


def _pictures_in(root: Path, rest: Collection) -> list[Path]:
    """The images below a folder, less their masks. `rest` gets all that is passed over."""
    images = list(find_images(root, rest.ignored))
    if masks := find_masks(images):
        rest.ignored |= dict.fromkeys(map(str, masks), "a mask")
        mask, image = next(iter(masks.items()))
        text = f"{len(masks):,} mask(s) are left out."
        rest.notes.append(with_example(text, f"{mask} of {image.name}"))
    return [image for image in images if image not in masks]


def _vanished(root: Path, ignored: dict[str, str]) -> Iterator[str]:
    """A warning, if folders that could be a site or a class hold no image."""
    empty = {Path(name) for name, why in ignored.items() if why == EMPTY}
    tops = [one for one in empty if one.parent not in empty and root in one.parents[:2]]
    if tops:
        text = (
            f"{len(tops):,} folder(s) hold no image. `fedcausal inspect` lists what they do hold."
        )
        yield with_example(text, some_of(map(str, tops)))


def _unused(settings: DataSettings, keys: list[str], kind: str) -> list[str]:
    given = [
        key for key in keys if getattr(settings, key) != DataSettings.model_fields[key].default
    ]
    return [f"{key!r} does nothing here: it is for {kind}." for key in given]


def list_images(paths: Iterable[Path], settings: DataSettings) -> tuple[list[Path], list[str]]:
    """The given images and those of the given folders and label files, and notes on the rest."""
    images, rest = [], Collection([])
    for given in paths:
        path = user_path(given)
        if not path.exists():
            raise InputError(f"There is no file or folder {path}. Check the path.")
        if path.is_dir():
            found = _pictures_in(path, rest)
        elif path.suffix.lower() in TABLE_SUFFIXES:
            own = Settings.parse({"data": str(path), **settings.listing()})
            found = list_files(path, with_absolute_paths(own), rest.notes)
        else:
            found = [path]
        if not found:
            raise InputError(f"{path} has no images. Give a folder of JPEG, PNG or TIFF files.")
        images += found
    if others := [name for name, why in rest.ignored.items() if why == NO_IMAGE]:
        rest.notes.append(f"{len(others):,} file(s) are no images, such as {others[0]}.")
    return images, rest.notes
