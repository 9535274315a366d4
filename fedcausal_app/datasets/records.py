"""`Record` and `Collection`: the list of labelled images that every reader returns."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from fedcausal_app.common.names import name_key, spellings
from fedcausal_app.datasets.types import Pixels
from fedcausal_app.errors import InputError

MOST_CLASSES = 25_000

Part = Literal["train", "validation", "test"]
_PARTS: dict[Part, tuple[str, ...]] = {
    "train": ("train", "training", "trainset", "trainingset", "trainimages"),
    "validation": (
        "val",
        "valid",
        "validation",
        "validate",
        "valset",
        "validationset",
        "dev",
        "valimages",
    ),
    "test": ("test", "testing", "testset", "testingset", "testimages"),
}


class Collage(NamedTuple):
    """A picture cut out by its mask, and laid on a background."""

    picture: Path
    mask: Path
    background: Path


class Corrupted(NamedTuple):
    """A picture with one of `corruptions.CORRUPTIONS` applied to it."""

    picture: "Source"
    corruption: str
    severity: int


Source = Path | Pixels | Collage | Corrupted  # an array is (height, width) or (height, width, 3)


class Record(NamedTuple):
    """One labelled image, not yet decoded."""

    image: Source
    label: str
    domain: str
    part: str = ""  # as the user spelt it; `part_of` says which it is
    group: str = ""  # such as a patient, whose images stay on one side of every split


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

    def files(self) -> list[Path]:
        """The label files, and every file that was listed as an image."""
        images = [record.image for record in self.records if isinstance(record.image, Path)]
        return [*self.tables, *images, *map(Path, self.skipped)]

    def by_domain(self) -> dict[str, list[Record]]:
        """The records in order of domain and class, with one spelling for each name."""
        domains = spellings(record.domain for record in self.records)
        found: dict[str, list[Record]] = {name: [] for name in domains.values()}
        for record in sorted(self.records, key=lambda record: name_key(record.label)):
            found[domains[name_key(record.domain)]].append(record)
        if (count := len({name_key(record.label) for record in self.records})) > MOST_CLASSES:
            raise InputError(
                f"The data has {count:,} classes, and the limit is {MOST_CLASSES:,}. "
                "Check that the labels are not file or patient names."
            )
        return found


@lru_cache
def part_of(name: str) -> Part | None:
    """The split that a name such as `Training` or `val` stands for, if any."""
    return next((part for part, keys in _PARTS.items() if name_key(name) in keys), None)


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
