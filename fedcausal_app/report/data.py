"""What `inspect` found: in sentences, and as a page with each site and class as a model sees it."""

import io
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedcausal_app.common.names import counted
from fedcausal_app.report.page import Fact, Gallery, Page, Section, TextTable, data_url

_MOST_LINES, _MOST_NAMES = 10, 4
_SHARED = "{count:,} of the {total:,} images of {images_of} also appear in {also_in}."
_LARGEST = 160  # pixels
Sample = tuple[str, str, str, NDArray[np.uint8]]  # its site, class, name and pixels


def describe_findings(summary: dict[str, Any]) -> Iterator[str]:
    """The missing classes, the files that were not used, and the duplicates."""
    duplicates = summary["duplicates"]
    kinds = (
        [f"{name} lacks {', '.join(absent)}." for name, absent in summary["missing"].items()],
        [f"Skipped {file['path']} ({file['reason']})." for file in summary["skipped"]],
        [_SHARED.format_map(overlap) for overlap in duplicates["shared"]],
        [
            f"{name} has {counted(count, 'repeat')} of its own images."
            for name, count in duplicates["repeats"].items()
        ],
        [
            f"{'Copies' if copies['exact'] else 'Near copies'}: {_some(copies['files'])}."
            for copies in duplicates["sets"]
        ],
        [
            f"One picture has several labels: {', '.join(labels.values())}."
            for labels in duplicates["conflicts"]
        ],
    )
    for lines in kinds:
        yield from lines[:_MOST_LINES]
        if len(lines) > _MOST_LINES:
            yield f"... and {len(lines) - _MOST_LINES:,} more. --json lists them all."


def describe_ignored(summary: dict[str, Any]) -> Iterator[str]:
    """One line for each reason for which files and folders were passed over."""
    by_reason = defaultdict(list)
    for name, reason in summary["ignored"].items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        if not reason.startswith("a column"):  # the note on the columns names those
            yield f"Passed over {len(names):,} ({reason}): {_some(names)}."


def _some(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest:,} more" if rest > 0 else "")


def data_page(
    title: str, summary: dict[str, Any], samples: Iterable[Sample], view: str, warnings: list[str]
) -> Page:
    """`summary` is what `inspect` returns, and `view` says whose view of the images this is."""
    domains, classes = summary["domains"], summary["classes"]
    copies = sum(len(group["files"]) - 1 for group in summary["duplicates"]["sets"])
    facts = [
        Fact(
            "Images",
            f"{sum(summary['splits'].values()):,}",
            f"in {counted(len(classes), 'class', 'classes')}",
        ),
        Fact("Sites or splits", f"{len(domains):,}"),
        Fact("Skipped", f"{len(summary['skipped']):,}", "unreadable or unlabelled"),
        Fact("Copies", f"{copies:,}", "exact or near"),
    ]
    counts = [[c, *(f"{site.get(c, 0):,}" for site in domains.values())] for c in classes]
    sizes = [
        [name, *(f"{w} × {h}" for w, h in site.values())] for name, site in summary["sizes"].items()
    ]
    tables = [
        TextTable("Images of each class", [["Class", *domains], *counts]),
        TextTable("Sizes in pixels", [["Site", "Smallest", "Median", "Largest"], *sizes]),
    ]
    notes = " ".join([*summary["notes"], *describe_ignored(summary)])
    pictures = defaultdict(list)
    for site, label, name, pixels in samples:
        pictures[site, label].append((name, _link(pixels)))
    sections = {site: Section(site) for site in domains}
    for (site, label), shown in pictures.items():
        caption = f"{label}: {counted(domains[site][label], 'image')}"
        sections[site].galleries.append(Gallery(caption, shown))
    parts = [Section("Counts", tables=tables, note=notes), *sections.values()]
    return Page(title, view, facts, [*warnings, *describe_findings(summary)], parts)


def _link(pixels: NDArray[np.uint8]) -> str:
    image, file = Image.fromarray(pixels.transpose(1, 2, 0)), io.BytesIO()
    image.thumbnail((_LARGEST, _LARGEST))
    image.save(file, "JPEG", quality=90, subsampling=0)
    return data_url("image/jpeg", file.getvalue())
