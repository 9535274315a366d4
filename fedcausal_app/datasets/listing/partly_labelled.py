"""One site's images, of which none, some or all have a label. The others get the label ""."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from fedcausal_app.common.names import name_key
from fedcausal_app.datasets.listing.cases import gather_cases
from fedcausal_app.datasets.listing.columns import MissingColumnError
from fedcausal_app.datasets.listing.folders import NO_CLASS, arrange
from fedcausal_app.datasets.listing.label_files import NoLabelsError
from fedcausal_app.datasets.listing.labels import BLANK
from fedcausal_app.datasets.listing.patients import add_groups
from fedcausal_app.datasets.listing.user_data import (
    METADATA_NAMES,
    UNLABELLED,
    list_images,
    read_user_data,
    unlabelled_table,
)
from fedcausal_app.datasets.records import Collection, Record
from fedcausal_app.errors import InputError
from fedcausal_app.settings.schema import DataSettings

PICKED_FROM = "picked_from"  # a label file's column for the folder that its rows are a sample of
_NO_LABEL = (NO_CLASS, BLANK, UNLABELLED)


def read_partly_labelled(
    path: Path, settings: DataSettings, classes: Sequence[str], expects_labels: bool
) -> Collection:
    """List a folder or a label file.

    Unlabelled are the images beside the classes' folders or in one such as `unlabelled`, rows with
    a blank label, and the rest of the folder that a label file was `PICKED_FROM`.

    Args:
        expects_labels: Whether to refuse folders or columns that may be unrecognised labels.
    """
    if path.is_dir():
        images, notes = list_images([path], settings)
        samples = sorted(filter(_is_sample, path.glob("*.csv")))
        has_labels = _has_labels(path, images, settings, classes, expects_labels and not samples)
        if len(samples) + has_labels > 1:
            raise InputError(
                f"{path} has labels beside those of {samples[0]}. Give one of the two."
            )
        if has_labels:
            listed = read_user_data(path, settings, has_domains=False)
            return _with_unlabelled(listed, _take_unlabelled(listed), {}, settings)
        if not samples:
            placed = (
                arrange(path, images, layout=settings.layout).records if settings.layout else []
            )
            rows = {Path(str(record.image)): record for record in placed}
            return _with_unlabelled(Collection([], notes=notes), images, rows, settings)
        path = samples[0]
        settings = settings.model_copy(update={"data": str(path)})

    table = Collection([]) if path.suffix.lower() == ".npz" else unlabelled_table(path, settings)
    rows = {Path(str(row.image)): row for row in table.records}
    try:
        listed = read_user_data(path, settings, has_domains=False)
    except NoLabelsError:
        return _with_unlabelled(Collection([]), list(rows), rows, settings)
    except MissingColumnError as error:
        has_others = bool(table.unused_cells)
        if settings.columns.label or (has_others and expects_labels):
            raise
        warnings = [f"The images count as unlabelled. {error}"] if has_others else []
        return _with_unlabelled(Collection([], warnings=warnings), list(rows), rows, settings)
    images = _take_unlabelled(listed)
    column = next((n for n in listed.unused_cells if name_key(n) == name_key(PICKED_FROM)), "")
    if folders := {*listed.unused_cells.pop(column, {}).values()} - {""}:
        found = list_images([path.parent / folder for folder in sorted(folders)], settings)[0]
        named = {image.resolve() for image in rows}
        images += [image for image in found if image.resolve() not in named]
        unused = f"not in {path.name}", repr(column)  # which would now be untrue
        listed.notes = [text for text in listed.notes if not any(word in text for word in unused)]
    return _with_unlabelled(listed, images, rows, settings)


def _is_sample(table: Path) -> bool:
    with table.open("rb") as file:
        return PICKED_FROM.encode() in file.readline(1000).lower()


def _has_labels(
    root: Path, images: list[Path], settings: DataSettings, classes: Sequence[str], expects: bool
) -> bool:
    """Whether a setting, a table or the folders' names say that there are labels."""
    folders = {image.parent.relative_to(root) for image in images}
    names = {name_key(name) for folder in folders for name in folder.parts}
    known = names & set(map(name_key, chain(classes, settings.labels)))
    # Among numbered patients, one may have a class's number.
    is_named = any(not name.isdigit() for name in known) or 0 < len(names) <= 2 * len(known)
    tops = {folder.parts[0] for folder in folders if folder.parts}
    has_table = any(path.name.lower() in METADATA_NAMES for path in root.iterdir())
    may_be_classes = expects and 2 <= len(tops) <= len(classes)
    return (
        "class" in settings.layout
        if settings.layout
        else bool(is_named or has_table or may_be_classes)
    )


def _take_unlabelled(listed: Collection) -> list[Path]:
    """Move out of what was skipped or ignored those files that only lack a label."""
    images = []
    for passed_over in (listed.skipped, listed.ignored):
        for name in [name for name, why in passed_over.items() if why.startswith(_NO_LABEL)]:
            images.append(Path(name))
            del passed_over[name]
    listed.notes = [text for text in listed.notes if "unlabelled image" not in text]
    return images


def _with_unlabelled(
    listed: Collection, images: list[Path], rows: dict[Path, Record], settings: DataSettings
) -> Collection:
    """Add the images, and find patients among all together, since one may have both kinds."""
    domain = listed.records[0].domain if listed.records else "images"
    rest = Collection([rows.get(i, Record(i, "", ""))._replace(domain=domain) for i in images])
    if settings.has_cases and images:
        gather_cases(rest, settings.case_depth)
    listed.records += rest.records
    if images:
        add_groups(listed, settings)
        listed.notes = list(dict.fromkeys(listed.notes))
    return listed
