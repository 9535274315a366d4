"""Summarise a dataset for `fedcausal inspect`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedcausal_app.common.names import name_key, set_flag, some_of, spellings
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.common.windows import describe_differences
from fedcausal_app.datasets.cache.images import DecodedDomain, check_readable, decode_domain
from fedcausal_app.datasets.checks.classes import find_confounding
from fedcausal_app.datasets.checks.duplicates import number_copies
from fedcausal_app.datasets.findings import list_findings, verdict
from fedcausal_app.datasets.groups import DICOM_GROUP, FOUND, LOCAL, Groups
from fedcausal_app.datasets.images.picture import CT_WINDOW, Remark
from fedcausal_app.datasets.images.reader import Reader
from fedcausal_app.datasets.images.resize import to_pixels
from fedcausal_app.datasets.listing.folders import EMPTY
from fedcausal_app.datasets.listing.tables import TABLE_SUFFIXES
from fedcausal_app.datasets.records import IGNORE, Collection, Record, describe
from fedcausal_app.datasets.splits.domains import DomainData
from fedcausal_app.datasets.splits.partitioner import Partitioner
from fedcausal_app.datasets.types import Pixels
from fedcausal_app.errors import InputError
from fedcausal_app.settings.listing import task_name
from fedcausal_app.settings.schema import DataSettings, Settings
from fedcausal_app.stored.files import FORMAT

_DEEPEST = 6  # folders between an image and its site


class _Image(NamedTuple):
    record: Record
    domain: str
    row: int
    label: str
    column: str  # of the table: its domain, or its split if there is one domain
    split: str
    copy: int  # shared by exact and near copies

    @property
    def classes(self) -> list[str]:
        """Its class, or the findings that it has."""
        if not self.record.findings:
            return [self.label]
        return [name for name, is_present in self.record.findings if is_present]

    @property
    def name(self) -> str:
        return describe(self.record, self.row)


class Inspection:
    """A collection with all its images read."""

    def __init__(self, collection: Collection, settings: Settings) -> None:
        self._collection, self._reader, self._settings = collection, Reader.of(settings), settings
        smallest = Preprocessing(1, interpolation="nearest", fit=settings.fit)
        self._domains = {
            name: decode_domain(name, records, smallest, self._reader, settings.has_groups)
            for name, records in collection.by_domain().items()
        }
        self._classes = spellings(name for d in self._domains.values() for name in d.classes)
        self._groups = Groups((r for d in self._domains.values() for r in d.records), settings)
        self._scales = {n: d.cached.scale for n, d in self._domains.items() if d.cached.scale}
        self._copies = number_copies(self._domains, settings)
        self._images = [
            image
            for name, copies in self._copies.items()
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
            label = record.label if record.findings else self._classes[name_key(record.label)]
            yield _Image(record, domain, row, label, column, split, copy)

    def summary(self) -> dict[str, Any]:
        """The verdict and the findings, the counts, and all that was skipped, ignored or copied."""
        whole, domains = self._collection, self._domains.values()
        counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for image in self._images:
            counts[image.column].update(image.classes)
        skipped = whole.skipped | {path: why for d in domains for path, why in d.skipped.items()}
        warnings = whole.warnings + [text for d in domains for text in d.warnings]
        refusals = list(dict.fromkeys(map(str, self._refusals())))
        is_multi_label = self._settings.is_multi_label
        found: dict[str, Any] = {
            "task": task_name(is_multi_label, any(d.images.cases is not None for d in domains)),
            "totals": dict(Counter(image.column for image in self._images)),
            "classes": list(self._classes.values()),
            "domains": {name: dict(row) for name, row in counts.items()},
            "splits": dict(Counter(image.split for image in self._images)),
            "missing": {
                name: absent
                for name, row in counts.items()
                if (absent := [label for label in self._classes.values() if label not in row])
            },
            "empty": self._empty(),
            "imbalance": {
                name: max(row.values(), default=1) / min(row.values(), default=1)
                for name, row in counts.items()
            },
            "confounding": find_confounding(counts)
            if len(domains) > 1 and not is_multi_label
            else None,
            "sizes": {name: _sizes(d) for name, d in self._domains.items() if d.records},
            "windows": {name: list(CT_WINDOW) for name, d in self._domains.items() if _has_ct(d)}
            | {name: list(scale.window) for name, scale in self._scales.items()},
            "columns": whole.columns,
            "ignored": whole.ignored | {p: why for d in domains for p, why in d.ignored.items()},
            "skipped": [{"path": path, "reason": reason} for path, reason in skipped.items()],
            "duplicates": self._duplicates(),
            "shared_groups": self._shared_groups(),
            "warnings": warnings + refusals,
            "notes": [*whole.notes, *self._groups.notes(), *(n for d in domains for n in d.notes)],
        }
        if is_multi_label:
            found["unknown"] = self._unknown(found["totals"])
        findings = list(list_findings(found, refusals, warnings))
        advice = {"verdict": verdict(findings), "findings": [each.as_json() for each in findings]}
        return {"format": FORMAT, **advice, **found}

    def _unknown(self, totals: dict[str, int]) -> dict[str, dict[str, int]]:
        """For each column of the table, the images of which each finding is not known."""
        known = Counter((i.column, name) for i in self._images for name in i.record.classes)
        return {
            column: {n: total - known[column, n] for n in self._classes.values()}
            for column, total in totals.items()
        }

    def _refusals(self) -> Iterator[InputError]:
        """What a run would stop with, by the checks that it makes."""
        settings, domains = self._settings, self._domains
        yield from (fault for d in domains.values() if d.records for fault in d.faults)
        if unread := [name for name, domain in domains.items() if not domain.records]:
            yield InputError(f"No file of {some_of(map(repr, unread))} can be read as an image.")
        if settings.window == "auto" and (differences := describe_differences(self._scales)):
            yield InputError(differences)
        try:
            data = DomainData(self._collection, settings)
            yield from data.class_faults
            for name, domain in domains.items():
                check_readable(name, len(domain.records), domain.skipped, settings)
                _ = domain.features  # which refuses cases of several kinds
            sources = {name: domains[name] for name in data.sites_of}
            sites = Partitioner(sources, data.sites_of, settings, self._copies).sites
        except InputError as error:
            yield error
            return
        trained = {
            name_key(label)
            for name, its_sites in data.sites_of.items()
            for site in its_sites
            for row in sites[site]["train"].tolist()
            for label in domains[name].records[row].classes
        }
        classes = spellings(label for domain in sources.values() for label in domain.classes)
        if len(classes) < 2:
            yield InputError("The sources have only one class. Add images of another.")
        for name in (name for key, name in classes.items() if key not in trained):
            flag = set_flag(f"labels.{name}", IGNORE)
            yield InputError(f"No image of {name!r} would train. Add some, or leave it out: {flag}")

    def _empty(self) -> dict[str, list[str]]:
        """The sites and the classes that are named, as by a folder, but have no readable image."""
        records = {(r.domain, r.label): r for r in self._collection.records}.values()
        folders = [Path(name) for name, why in self._collection.ignored.items() if why == EMPTY]

        def unfilled(names: Iterable[tuple[str, Record]], filled: list[str]) -> list[str]:
            named, homes = [], set()
            for name, record in names:
                named.append(name)
                above = record.image.parents if isinstance(record.image, Path) else ()
                homes |= {folder.parent for folder in above[:_DEEPEST] if folder.name == name}
            named += [folder.name for folder in folders if folder.parent in homes]
            return [n for key, n in spellings(named).items() if key not in map(name_key, filled)]

        sites = [name for name, domain in self._domains.items() if domain.records]
        has_sites = any(Path(self._settings.data).name != name for name in self._domains)
        return {
            "sites": unfilled(((r.domain, r) for r in records), sites) if has_sites else [],
            "classes": unfilled(((r.classes[0], r) for r in records), [*self._classes]),
        }

    def worked_out(self, is_ready: bool) -> dict[str, Any]:
        """The settings that read the data in this way, for a run's `config` or a site's profile."""
        whole, of_data = self._collection, (*DataSettings.describe(), "columns")
        flat = {k: v for k, v in self._settings.given().items() if k.partition(".")[0] in of_data}
        # Agreed classes would silence the refusals that concern them.
        flat |= {"classes": list(self._classes.values())} if is_ready else {}
        flat |= {"layout": whole.layout} if whole.layout else {}
        if Path(self._settings.data).suffix.lower() in TABLE_SUFFIXES:
            flat = {f"columns.{role}": name for role, name in whole.columns.items()} | flat
        return flat

    def pixels_of(self, names: Iterable[str], preprocessing: Preprocessing) -> dict[str, Pixels]:
        """Those of the named images that can be read, as a model would see them."""
        wanted = set(names)
        return {i.name: self._pixels(i, preprocessing) for i in self._images if i.name in wanted}

    def _pixels(self, image: _Image, preprocessing: Preprocessing) -> Pixels:
        picture = self._reader.load(image.record.image)
        rendered = self._reader.render(picture, self._domains[image.domain].cached.scale)[0]
        return to_pixels(rendered, preprocessing)

    def samples(
        self, count: int, preprocessing: Preprocessing
    ) -> Iterator[tuple[str, str, str, Pixels]]:
        """Up to `count` images of each column and class, each with these two and its own name."""
        cells = defaultdict(list)
        for image in self._images:
            for label in image.classes:
                cells[image.column, label].append(image)
        for (column, label), images in cells.items():
            for place in np.unique(np.linspace(0, len(images) - 1, count).round().astype(int)):
                image = images[place]
                yield column, label, image.name, self._pixels(image, preprocessing)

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
                name = None if group.startswith((DICOM_GROUP, LOCAL)) else group.removeprefix(FOUND)
                shared.append({"group": name, "at": [*by_split], "files": files})
        return shared


def _has_ct(domain: DecodedDomain) -> bool:
    return bool(domain.cached.table["remarks"][:, [*Remark].index(Remark.CT)].any())


def _sizes(domain: DecodedDomain) -> dict[str, list[int]]:
    """The width and height of the smallest, the median and the largest image."""
    sizes = domain.cached.table["size"][domain.images.rows]
    ranked = sizes[np.argsort(sizes.prod(axis=1), kind="stable")].tolist()
    return {"smallest": ranked[0], "median": ranked[len(ranked) // 2], "largest": ranked[-1]}
