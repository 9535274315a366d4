"""`Record` and `Collection`: the list of labelled images that every reader returns."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fedcausal_app.common.names import name_key, spellings
from fedcausal_app.datasets.types import Pixels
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


ImageSource = (
    Path | Pixels | Collage | Corrupted
)  # an array is (height, width) or (height, width, 3)


class Record(NamedTuple):
    """One labelled image, not yet decoded."""

    image: ImageSource
    label: str
    domain: str
    part: str = ""  # as the user spelt it; `part_of` says which it is
    group: str = ""  # such as a patient, whose images stay on one side of every split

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
        images = [record.image for record in self.records if isinstance(record.image, Path)]
        return [*self.tables, *images, *map(Path, self.skipped)]

    def by_domain(self) -> dict[str, list[Record]]:
        """The records in order of domain and class, with one spelling for each name."""
        domains = spellings(record.domain for record in self.records)
        grouped: dict[str, list[Record]] = {name: [] for name in domains.values()}
        for record in sorted(self.records, key=lambda record: name_key(record.label)):
            grouped[domains[name_key(record.domain)]].append(record)
        if (count := len({name_key(record.label) for record in self.records})) > MOST_CLASSES:
            raise InputError(
                f"The data has {count:,} classes, and the limit is {MOST_CLASSES:,}. "
                "Check that the labels are not file or patient names."
            )
        return grouped


@lru_cache
def part_of(name: str) -> Part | None:
    """The split that a name such as `Training` or `val` stands for, if any."""
    return next((part for part in _PARTS if re.fullmatch(_PARTS[part], name_key(name))), None)


def describe(record: Record, row: int) -> str:
    """How a message names an image: by its path, or else by its `row` in its domain."""
    image = record.image.picture if isinstance(record.image, Collage | Corrupted) else record.image
    return str(image) if isinstance(image, Path) else f"{record.domain}, image {row}"


def check_distinct(names: Iterable[str], where: str) -> None:
    """Raise `InputError` if two of the names differ only in how they are typed."""
    seen: dict[str, str] = {}
    for name in sorted(names):
        if (other := seen.setdefault(name_key(name), name)) != name:
            raise InputError(
                f"{where} has both {other!r} and {name!r}, which differ only in how they are "
                "typed. Merge them, or give them names that differ more."
            )
