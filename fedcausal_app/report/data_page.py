"""The page of `inspect --html`: each site and class, as the model will see it."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedcausal_app.report.data_findings import describe_findings, describe_ignored
from fedcausal_app.report.page import Fact, Gallery, Page, Section, Table

_LARGEST = 160  # pixels
Sample = tuple[str, str, str, NDArray[np.uint8]]  # its site, class, name and pixels


def data_page(
    title: str, found: dict[str, Any], samples: Iterable[Sample], view: str, warnings: list[str]
) -> Page:
    """`found` is what `inspect` returns, and `view` says whose view of the images this is."""
    domains, classes = found["domains"], found["classes"]
    copies = sum(len(one["files"]) - 1 for one in found["duplicates"]["sets"])
    facts = [
        Fact("Images", f"{sum(found['splits'].values()):,}", f"in {len(classes):,} classes"),
        Fact("Sites or splits", f"{len(domains):,}"),
        Fact("Skipped", f"{len(found['skipped']):,}", "unreadable or unlabelled"),
        Fact("Copies", f"{copies:,}", "exact or near"),
    ]
    counts = [[c, *(f"{own.get(c, 0):,}" for own in domains.values())] for c in classes]
    sizes = [
        [name, *(f"{w} × {h}" for w, h in own.values())] for name, own in found["sizes"].items()
    ]
    tables = [
        Table("Images of each class", [["Class", *domains], *counts]),
        Table("Sizes in pixels", [["Site", "Smallest", "Median", "Largest"], *sizes]),
    ]
    notes = " ".join([*found["notes"], *describe_ignored(found)])
    pictures = defaultdict(list)
    for site, label, name, pixels in samples:
        pictures[site, label].append((name, _link(pixels)))
    sections = {site: Section(site) for site in domains}
    for (site, label), shown in pictures.items():
        caption = f"{label}: {domains[site][label]:,} images"
        sections[site].galleries.append(Gallery(caption, shown))
    parts = [Section("Counts", tables=tables, note=notes), *sections.values()]
    return Page(title, view, facts, [*warnings, *describe_findings(found)], parts)


def _link(pixels: NDArray[np.uint8]) -> str:
    image, file = Image.fromarray(pixels.transpose(1, 2, 0)), io.BytesIO()
    image.thumbnail((_LARGEST, _LARGEST))
    image.save(file, "JPEG", quality=90, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
