"""Summarise a dataset for `fedcausal inspect`."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fedcausal_app.common.names import counted, name_key, some_of, spellings
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.common.windows import describe_differences
from fedcausal_app.datasets.cache.images import DecodedDomain, decode_domain
from fedcausal_app.datasets.checks.classes import class_faults, find_confounding
from fedcausal_app.datasets.checks.duplicates import number_copies
from fedcausal_app.datasets.groups import DICOM_GROUP, Groups
from fedcausal_app.datasets.images.reader import Reader
from fedcausal_app.datasets.images.resize import to_pixels
from fedcausal_app.datasets.records import Collection, Record, describe
from fedcausal_app.datasets.types import Pixels
from fedcausal_app.settings.schema import DataSettings
from fedcausal_app.stored.files import FORMAT


class _Image(NamedTuple):
    record: Record
    domain: str
    row: int
    label: str
    column: str  # of the table: its domain, or its split if there is one domain
    split: str
    copy: int  # shared by exact and near copies

    @property
    def name(self) -> str:
        return describe(self.record, self.row)


class Inspection:
    """A collection with all its images read."""

    def __init__(self, collection: Collection, settings: DataSettings) -> None:
        self._collection, self._reader, self._settings = collection, Reader.of(settings), settings
        smallest = Preprocessing(1, interpolation="nearest", fit=settings.fit)
        self._domains = {
            name: decode_domain(name, records, smallest, self._reader)
            for name, records in collection.by_domain().items()
        }
        self._classes = spellings(name for d in self._domains.values() for name in d.classes)
        self._groups = Groups((r for d in self._domains.values() for r in d.records), settings)
        self._images = [
            image
            for name, copies in number_copies(self._domains, settings).items()
            for image in self._images_of(name, copies.tolist())
        ]

    def _images_of(self, domain: str, copies: list[int]) -> Iterator[_Image]:
        records = self._domains[domain].records
        parts = spellings(record.part for record in records)
        splits = {key: f"{domain}/{part}" if part else domain for key, part in parts.items()}
        for row, (record, copy) in enumerate(zip(records, copies, strict=True)):
            column, split = domain, splits[name_key(record.part)]
            if len(self._domains) == 1:
                column = split = parts[name_key(record.part)] or domain
            label = self._classes[name_key(record.label)]
            yield _Image(record, domain, row, label, column, split, copy)

    def summary(self) -> dict[str, Any]:
        """The counts, and all that was skipped, ignored or copied."""
        whole, domains = self._collection, self._domains.values()
        counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for image in self._images:
            counts[image.column][image.label] += 1
        skipped = whole.skipped | {path: why for d in domains for path, why in d.skipped.items()}
        scales = {name: d.cached.scale for name, d in self._domains.items() if d.cached.scale}
        warnings = whole.warnings + [text for d in domains for text in d.warnings]
        if empty := [name for name, d in self._domains.items() if not d.records]:
            warnings.append(f"No file of {some_of(map(repr, empty))} can be read as an image.")
        faults = [*class_faults(whole.by_domain(), {}, self._settings.classes)]
        warnings += map(str, faults + [fault for d in domains for fault in d.faults])
        if self._settings.window == "auto":
            warnings += filter(None, [describe_differences(scales)])
        if shared := self._shared_groups():
            first = shared[0]
            count = counted(len(shared), "patient or group is", "patients or groups are")
            who = repr(first["group"]) if first["group"] else "that of " + first["files"][0]
            warnings.append(
                f"{count} at several sites or splits, such as {who} at "
                f"{' and '.join(first['at'])}. A test leaves out those that a source has."
            )
        return {
            "format": FORMAT,
            "classes": list(self._classes.values()),
            "domains": {name: dict(row) for name, row in counts.items()},
            "splits": dict(Counter(image.split for image in self._images)),
            "missing": {
                name: absent
                for name, row in counts.items()
                if (absent := [label for label in self._classes.values() if label not in row])
            },
            "imbalance": {name: max(c.values()) / min(c.values()) for name, c in counts.items()},
            "confounding": find_confounding(counts) if len(domains) > 1 else None,
            "sizes": {name: _sizes(d) for name, d in self._domains.items() if d.records},
            "windows": {name: list(scale.window) for name, scale in scales.items()},
            "columns": whole.columns,
            "ignored": whole.ignored,
            "skipped": [{"path": path, "reason": reason} for path, reason in skipped.items()],
            "duplicates": self._duplicates(),
            "shared_groups": shared,
            "warnings": warnings,
            "notes": [*whole.notes, *self._groups.notes(), *(n for d in domains for n in d.notes)],
        }

    def samples(
        self, count: int, preprocessing: Preprocessing
    ) -> Iterator[tuple[str, str, str, Pixels]]:
        """Up to `count` images of each column and class, each with these two and its own name."""
        cells = defaultdict(list)
        for image in self._images:
            cells[image.column, image.label].append(image)
        for (column, label), images in cells.items():
            for place in np.unique(np.linspace(0, len(images) - 1, count).round().astype(int)):
                image = images[place]
                picture = self._reader.load(image.record.image)
                rendered = self._reader.render(picture, self._domains[image.domain].cached.scale)[0]
                yield column, label, image.name, to_pixels(rendered, preprocessing)

    def _duplicates(self) -> dict[str, Any]:
        sizes = Counter(image.copy for image in self._images)
        totals = Counter(image.split for image in self._images)
        sets = defaultdict(list)
        for image in self._images:
            if sizes[image.copy] > 1:
                sets[image.copy].append(image)
        repeats: Counter[str] = Counter()
        shared: Counter[tuple[str, str]] = Counter()
        conflicts, files = [], []
        for images in sets.values():
            homes = Counter(image.split for image in images)
            repeats.update({name: count - 1 for name, count in homes.items() if count > 1})
            shared.update({(a, b): homes[a] for a in homes for b in homes if a != b})
            if len(labels := {image.label: image.name for image in images[::-1]}) > 1:
                conflicts.append(dict(sorted(labels.items())))
            pictures = {self._domains[image.domain].pictures[image.row] for image in images}
            files.append({"exact": len(pictures) == 1, "files": [image.name for image in images]})
        return {
            "repeats": dict(repeats),
            "shared": [
                {"images_of": name, "also_in": other, "count": count, "total": totals[name]}
                for (name, other), count in sorted(shared.items())
            ],
            "conflicts": conflicts,
            "sets": files,
        }

    def _shared_groups(self) -> list[dict[str, Any]]:
        """The groups that have images at several sites or splits, with one file from each."""
        homes: defaultdict[str, dict[str, _Image]] = defaultdict(dict)
        for image in self._images:
            if image.record.group:
                homes[self._groups.key(image.record)].setdefault(image.split, image)
        shared = []
        for by_split in homes.values():
            if len(images := list(by_split.values())) > 1:
                group, files = images[0].record.group, [image.name for image in images]
                name = None if group.startswith(DICOM_GROUP) else group
                shared.append({"group": name, "at": [*by_split], "files": files})
        return shared


def _sizes(domain: DecodedDomain) -> dict[str, list[int]]:
    """The width and height of the smallest, the median and the largest image."""
    sizes = domain.cached.table["size"][domain.images.rows]
    ranked = sizes[np.argsort(sizes.prod(axis=1), kind="stable")].tolist()
    return {"smallest": ranked[0], "median": ranked[len(ranked) // 2], "largest": ranked[-1]}
