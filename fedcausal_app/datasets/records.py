"""`Record` and `Collection`: the list of labelled images that every reader returns."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from fedcausal_app.common.names import name_key, spellings
from fedcausal_app.datasets.types import UNKNOWN, Indices, Pixels
from fedcausal_app.errors import InputError

MOST_CLASSES = 25_000
IGNORE = "ignore"  # in place of a class, in `labels.WORD`

Part = Literal["train", "validation", "test"]
_PARTS: dict[Part, str] = {
    "train": "train(ing)?(set)?|trainimages",
    "validation": "val(idation)?(set)?|valid(ate)?|valimages|dev",
    "test": "test(ing)?(set)?|testimages",
}


class Collage(NamedTuple):
    """A picture cut out by its mask, and laid on a background."""

    picture: Path
    mask: Path
    background: Path


class Corrupted(NamedTuple):
    """A picture with one of `corruptions.CORRUPTIONS` applied to it."""

    picture: "ImageSource"
    corruption: str
    severity: int


@dataclass(frozen=True)
class Case:
    """Files whose images have one label, and get one answer. A file may hold many images."""

    name: str  # its folder, its only file, or its id in a label file
    files: tuple[Path, ...]

    def __str__(self) -> str:
        return self.name


# An array is (height, width) or (height, width, 3).
ImageSource = Path | Pixels | Collage | Corrupted | Case
Findings = tuple[tuple[str, bool], ...]  # each known finding, and whether it is present


class Record(NamedTuple):
    """One labelled image or case, not yet decoded."""

    image: ImageSource
    label: str
    domain: str
    part: str = ""  # as the user spelt it; `part_of` says which it is
    group: str = ""  # such as a patient, whose images stay on one side of every split
    case: str = ""  # that it belongs to, until `gather_cases` has joined them
    findings: Findings = ()  # in a multi-label task, where `label` only lists those present

    @property
    def classes(self) -> list[str]:
        """Its class, or the findings that it says something of."""
        return [name for name, _ in self.findings] or [self.label]

    @property
    def is_test(self) -> bool:
        """Whether the data's own split puts it in the test part."""
        return part_of(self.part) == "test"


@dataclass
class Collection:
    """All the records that a reader found, with the files that it skipped and its warnings."""

    records: list[Record]
    skipped: dict[str, str] = field(default_factory=dict)  # path: why it has no record
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # how the data was understood
    columns: dict[str, str] = field(default_factory=dict)  # role: the column that has it
    # A column, file or folder that is no image to learn from: why it was passed over.
    ignored: dict[str, str] = field(default_factory=dict)
    tables: list[Path] = field(default_factory=list)  # the label files that were read
    layout: str = ""  # the folders' levels, if they were guessed
    # The cells of a label file's unused columns, by column and image. They may tie images together.
    unused_cells: dict[str, dict[Any, str]] = field(default_factory=dict)

    def files(self) -> list[Path]:
        """The label files, and every file that was listed as an image."""
        images = [file for record in self.records for file in files_of(record.image)]
        return [*self.tables, *images, *map(Path, self.skipped)]

    def by_domain(self) -> dict[str, list[Record]]:
        """The records in order of domain and class, with one spelling for each name."""
        domains = spellings(record.domain for record in self.records)
        grouped: dict[str, list[Record]] = {name: [] for name in domains.values()}
        for record in sorted(self.records, key=lambda record: name_key(record.label)):
            grouped[domains[name_key(record.domain)]].append(record)
        if (count := len(classes_of(self.records))) > MOST_CLASSES:
            raise InputError(
                f"The data has {count:,} classes, and the limit is {MOST_CLASSES:,}. "
                "Check that the labels are not file or patient names."
            )
        return grouped


def files_of(image: ImageSource) -> tuple[Path, ...]:
    """An image's file, or a case's files."""
    return image.files if isinstance(image, Case) else (image,) if isinstance(image, Path) else ()


def classes_of(records: Iterable[Record]) -> dict[str, str]:
    """The records' classes or findings, as `spellings` gives them."""
    return spellings(name for record in records for name in record.classes)


def number_labels(
    records: Sequence[Record], classes: Sequence[str], is_multi_label: bool
) -> Indices:
    """The records' labels as a `Split` has them. One that is none of the `classes` is unknown."""
    number = {name_key(name): index for index, name in enumerate(classes)}
    if not is_multi_label:
        return np.array([number.get(name_key(r.label), UNKNOWN) for r in records], np.int64)
    labels = np.full((len(records), len(classes)), UNKNOWN)
    for row, record in enumerate(records):
        for name, is_present in record.findings:
            if (column := number.get(name_key(name))) is not None:
                labels[row, column] = is_present
    return labels


@lru_cache
def part_of(name: str) -> Part | None:
    """The split that a name such as `Training` or `val` stands for, if any."""
    return next((part for part in _PARTS if re.fullmatch(_PARTS[part], name_key(name))), None)


def describe(record: Record, row: int) -> str:
    """How a message names an image: by its path, or else by its `row` in its domain."""
    image = record.image.picture if isinstance(record.image, Collage | Corrupted) else record.image
    return str(image) if isinstance(image, Path | Case) else f"{record.domain}, image {row}"


def check_distinct(names: Iterable[str], where: str) -> None:
    """Raise `InputError` if two of the names differ only in how they are typed."""
    seen: dict[str, str] = {}
    for name in sorted(names):
        if (other := seen.setdefault(name_key(name), name)) != name:
            raise InputError(
                f"{where} has both {other!r} and {name!r}, which differ only in how they are "
                "typed. Merge them, or give them names that differ more."
            )
