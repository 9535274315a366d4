"""A user's own data: a folder, a label file, or a folder that holds its label files."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

from fedcausal_app.common.names import counted, name_key, some_of, spellings, with_example
from fedcausal_app.datasets.groups import Groups, is_given
from fedcausal_app.datasets.listing.cases import (
    SERIES,
    are_cases,
    find_images_or_cases,
    gather_cases,
)
from fedcausal_app.datasets.listing.columns import MissingColumnError
from fedcausal_app.datasets.listing.exports import UNANNOTATED
from fedcausal_app.datasets.listing.folders import (
    EMPTY,
    NO_IMAGE,
    arrange,
    find_masks,
)
from fedcausal_app.datasets.listing.label_files import read_label_file
from fedcausal_app.datasets.listing.labels import describe_combined, pick_finding
from fedcausal_app.datasets.listing.multi_label import complete_findings
from fedcausal_app.datasets.listing.patients import add_groups
from fedcausal_app.datasets.listing.python import export_dataset, read_arrays_file
from fedcausal_app.datasets.listing.tables import TABLE_SUFFIXES
from fedcausal_app.datasets.records import IGNORE, Case, Collection, Record, part_of
from fedcausal_app.errors import DataError, InputError
from fedcausal_app.settings.layers import with_absolute_paths
from fedcausal_app.settings.listing import Columns, task_name
from fedcausal_app.settings.schema import DataSettings, Settings
from fedcausal_app.stored.files import user_path

# Label files within a folder, as Hugging Face and Roboflow name them.
METADATA_NAMES = {"metadata.csv", "metadata.jsonl", "_classes.csv"}
_UNLABELLED_NAMES = {"nolabel", "nolabels", "unlabeled", "unlabelled", "unannotated", "untagged"}
UNLABELLED = "unlabelled"  # why the images of such a folder are ignored


def read_user_data(
    path: Path, settings: DataSettings, has_domains: bool | None = None
) -> Collection:
    """List the labelled images of a folder or a label file, and check their labels.

    `has_domains` says whether a folder's top level names domains. If unset, its depth decides.
    """
    if path.is_dir():
        if "class" not in (settings.layout or "class"):
            raise InputError(f"layout={settings.layout} gives no labels. Add the level 'class'.")
        collection = _read_folder(path, settings, has_domains)
    else:
        table = export_dataset(read_arrays_file(path)) if path.suffix.lower() == ".npz" else path
        collection = read_label_file(table, settings)
        collection.warnings += _unused(settings, ["layout"], "a folder")
    files = [cast(Path, record.image) for record in collection.records]
    if are_cases(files, settings) and not settings.has_cases:  # a column may then name them
        as_cases = settings.model_copy(update={"task": task_name(settings.is_multi_label, True)})
        return read_user_data(path, as_cases, has_domains)
    _leave_out_unlabelled(collection, settings)
    if settings.is_multi_label:
        complete_findings(collection, settings)
    if settings.has_cases:
        gather_cases(collection, settings.case_depth)
    add_groups(collection, settings)
    if not settings.is_multi_label:
        if settings.finding:
            pick_finding(collection, settings.finding)
        collection.records = with_class_names(collection.records, settings)
        collection.warnings += describe_combined(collection)
    return collection


def _leave_out_unlabelled(collection: Collection, settings: DataSettings) -> None:
    """Labelling tools put untagged images into a folder such as `no_label`, which is no class."""
    wanted = set(map(name_key, [*settings.classes, *settings.labels]))
    if settings.finding or settings.is_multi_label:  # it then means that nothing was found
        wanted.add(UNANNOTATED)
    words = {record.label for record in collection.records}
    words = {word for word in words if name_key(word) in _UNLABELLED_NAMES - wanted}
    if images := [str(r.image) for r in collection.records if r.label in words]:
        collection.ignored |= dict.fromkeys(images, UNLABELLED)
        collection.records = [r for r in collection.records if r.label not in words]
        collection.notes.append(
            f"Left out: {counted(len(images), 'unlabelled image')}, of {min(words)!r}. If that is "
            "a class, name it in 'classes'."
        )
    if not collection.records:
        raise InputError(f"{settings.data} has no labelled image. Label some.")


def _read_folder(root: Path, settings: DataSettings, has_domains: bool | None) -> Collection:
    rest = Collection([])
    images = _images_in(root, rest, settings)
    others = [Path(name) for name, why in rest.ignored.items() if why == NO_IMAGE]
    tables = [path for path in others if path.suffix.lower() in TABLE_SUFFIXES]
    metadata = [path for path in tables if path.name.lower() in METADATA_NAMES]
    collection = None
    if metadata and not settings.layout:
        collection = _read_metadata(root, metadata, images, settings, rest.warnings)
    if collection:
        collection.tables = metadata
        for path in metadata:
            del rest.ignored[str(path)]
    else:
        beside = [path for path in tables if path.parent == root and path.suffix != ".json"]
        hint = f" If {beside[0]} holds the labels, give that file as the data." if beside else ""
        try:
            collection = arrange(root, images, has_domains, settings.layout, settings.classes)
        except DataError:
            raise
        except InputError as error:
            raise InputError(" ".join([f"{error}{hint}", *rest.warnings])) from None
        if beside and not rest.warnings and not settings.layout:
            rest.warnings.append(f"The folders' names are taken as the labels.{hint}")
        by_series = settings.columns == Columns.parse({"case": SERIES})
        unused = ["images"] if by_series else ["images", "columns"]
        rest.warnings += _unused(settings, unused, "a label file")
        rest.warnings += _warn_of_empty_folders(root, rest.ignored)
        for table in metadata:  # which gives no labels, but may name the patients
            with suppress(InputError):
                _add_cells(collection, read_label_file(table, settings, needs_labels=False))
    collection.ignored |= rest.ignored
    collection.warnings += rest.warnings
    collection.notes += rest.notes
    return collection


def _add_cells(whole: Collection, table: Collection) -> None:
    """Take over the cells of a table that may tie images together."""
    patients = {record.image: record.group for record in table.records if is_given(record)}
    for name, cells in (table.unused_cells | ({"patient": patients} if patients else {})).items():
        whole.unused_cells.setdefault(name, {}).update(cells)


def _images_in(root: Path, rest: Collection, settings: DataSettings) -> list[Path]:
    """The images below a folder, less their masks. `rest` gets all that is passed over."""
    images = find_images_or_cases(root, rest.ignored, settings)
    if masks := find_masks(images):
        rest.ignored |= dict.fromkeys(map(str, masks), "a mask")
        mask, image = next(iter(masks.items()))
        text = f"{counted(len(masks), 'mask is', 'masks are')} left out."
        rest.notes.append(with_example(text, f"{mask} of {image.name}"))
    return [image for image in images if image not in masks]


def _warn_of_empty_folders(root: Path, ignored: dict[str, str]) -> Iterator[str]:
    """A warning, if folders that could be a site or a class hold no image."""
    empty = {Path(name) for name, why in ignored.items() if why == EMPTY}
    tops = [path for path in empty if path.parent not in empty and root in path.parents[:2]]
    if tops:
        count = counted(len(tops), "folder holds", "folders hold")
        text = f"{count} no readable image. Convert or remove what is there."
        yield with_example(text, some_of(map(str, tops)))


def _unused(settings: DataSettings, keys: list[str], kind: str) -> list[str]:
    fields = DataSettings.model_fields
    given = [key for key in keys if getattr(settings, key) != fields[key].default]
    return [f"{key!r} does nothing here: it is for {kind}." for key in given]


def list_images(paths: Iterable[Path], settings: DataSettings) -> tuple[list[Path], list[str]]:
    """The given images and those of the given folders and label files, and notes on the rest."""
    images, rest = [], Collection([])
    for given in paths:
        path = user_path(given)
        if not path.exists():
            raise InputError(f"There is no file or folder {path}. Check the path.")
        if path.is_dir():
            files = _images_in(path, rest, settings)
        elif path.suffix.lower() in TABLE_SUFFIXES:
            listed = unlabelled_table(path, settings)
            files = [cast(Path, record.image) for record in listed.records]
            rest.notes += [*listed.notes, *listed.warnings]
        else:
            files = [path]
        if not files:
            raise InputError(f"{path} has no images. Give a folder of JPEG, PNG or TIFF files.")
        images += files
    if others := [name for name, why in rest.ignored.items() if why == NO_IMAGE]:
        count = counted(len(others), "file is not an image", "files are not images")
        rest.notes.append(f"{count}, such as {others[0]}.")
    return images, rest.notes


def list_cases(paths: Sequence[Path], settings: DataSettings) -> tuple[list[Case], list[str]]:
    """`list_images`, for a model of cases."""
    listed = Collection([])
    for path in map(user_path, paths):
        images, notes = list_images([path], settings)
        listed.notes += notes
        if path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir():
            listed.records += unlabelled_table(path, settings).records
        elif path.is_dir() and "case" in (settings.layout or ""):
            listed.records += arrange(path, images, layout=settings.layout).records
        else:
            listed.records += [Record(image, "", "") for image in images]
    gather_cases(listed, settings.case_depth)
    return [cast(Case, record.image) for record in listed.records], listed.notes


def unlabelled_table(path: Path, settings: DataSettings) -> Collection:
    """All the images of a table, without their labels."""
    listing = with_absolute_paths(Settings.parse({"data": str(path), **settings.listing()}))
    return read_label_file(path, listing, needs_labels=False)


def groups_of_files(
    files: Iterable[Path], given: object, settings: DataSettings
) -> dict[Path, str]:
    """The groups of unlabelled files. If what was `given` is their table, its columns count too."""
    is_path = isinstance(given, str | os.PathLike)
    if is_path and (path := user_path(str(given))).suffix.lower() in TABLE_SUFFIXES:
        listed = unlabelled_table(path, settings)
    else:
        listed = Collection([Record(file, "", "") for file in files])
    if listed.records:
        add_groups(listed, settings)
    key = Groups(listed.records, settings).key
    return {cast(Path, record.image): key(record) for record in listed.records}


def _read_metadata(
    root: Path, tables: list[Path], images: list[Path], settings: DataSettings, warnings: list[str]
) -> Collection | None:
    """The images that the tables label. `None`, with a warning, if they hold no labels.

    The folder that a table lies in gives the split or the site, unless a column does.
    """
    whole = Collection([])
    for table in tables:
        if twins := [other for other in tables if other.parent == table.parent and other != table]:
            raise InputError(f"Both {table} and {twins[0].name} could hold the labels. Give one.")
        try:
            rows = read_label_file(table, settings)
        except MissingColumnError as error:
            if settings.columns.label or settings.columns.path:
                raise
            text = f"The folders' names are taken as the labels, since {table.name} gives none."
            warnings.append(with_example(text, str(error)))
            return None
        folders = table.parent.relative_to(root).parts
        part = next(filter(part_of, folders), "")
        site = next((name for name in folders if not part_of(name)), root.name)
        for record in rows.records:
            domain = record.domain if "site" in rows.columns else site
            whole.records.append(record._replace(domain=domain, part=record.part or part))
        whole.skipped |= rows.skipped
        whole.ignored |= {name: why for name, why in rows.ignored.items() if "not in" not in why}
        whole.columns |= rows.columns
        _add_cells(whole, rows)
        whole.warnings += [text for text in rows.warnings if text not in whole.warnings]
        whole.notes += [t for t in rows.notes if t not in whole.notes and " not in " not in t]
    whole.notes.insert(0, f"The labels are read from {tables[0]}, not from the folders' names.")
    listed = {str(record.image) for record in whole.records} | {*whole.skipped, *whole.ignored}
    if unlisted := [str(image) for image in images if str(image) not in listed]:
        whole.ignored |= dict.fromkeys(unlisted, f"not in {tables[0].name}")
        text = (
            f"Left out: {counted(len(unlisted), 'image')} not in {tables[0].name}. To take the "
            "folders' names as the labels, set 'layout'."
        )
        whole.warnings.append(with_example(text, unlisted[0]))
    whole.records = _with_places(whole, root, images)
    return whole


def _with_places(whole: Collection, root: Path, images: list[Path]) -> list[Record]:
    """Where the folders' names agree with every label, they also give the site and the split."""
    try:
        by_folder = {str(record.image): record for record in arrange(root, images).records}
    except InputError:
        return whole.records
    records = []
    for record in whole.records:
        placed = by_folder.get(str(record.image))
        if not placed or name_key(placed.label) != name_key(record.label):
            return whole.records
        domain = record.domain if "site" in whole.columns else placed.domain
        records.append(record._replace(domain=domain, part=record.part or placed.part))
    return records


def with_class_names(records: Iterable[Record], settings: DataSettings) -> list[Record]:
    """The records under the names that `labels.*` and `classes` give them."""
    agreed = spellings(settings.classes)
    mapped = {_word_key(word): name for word, name in settings.labels.items()}
    renamed = []
    for record in records:
        name = mapped.get(_word_key(record.label))
        if name != IGNORE or IGNORE in agreed:
            label = name or record.label
            renamed.append(record._replace(label=agreed.get(name_key(label), label)))
    if not renamed and mapped:
        raise InputError(
            f"'labels' leaves out every image. Map some word to a class, not {IGNORE}."
        )
    return renamed


def _word_key(word: str) -> str:
    return name_key(word.replace("_", "-"))  # as a setting's key is spelt
