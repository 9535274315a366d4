"""What `inspect` found: in sentences, and as a page with each site and class as a model sees it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.common.data_urls import picture_url
from fedcausal_app.common.names import counted, unit_of
from fedcausal_app.report.page import Fact, Gallery, Page, PageTable, Section

_MOST_CASES, _MOST_NAMES = 5, 4  # in a line of text. The page has them all
_LEVELS = {"blocks": "Blocks a run", "harms": "Warning", "minor": "Minor"}
_LARGEST = 160  # pixels

Pixels = NDArray[np.uint8]
Sample = tuple[str, str, str, Pixels]  # its site, class, name and pixels


def describe_findings(summary: dict[str, Any]) -> Iterator[str]:
    """Each finding in lines of text, with its cost, its remedy and its first cases."""
    for finding in summary["findings"]:
        yield f"{_LEVELS[finding['level']]}: {finding['what']}"
        if finding["fix"]:
            yield "  " + f"{finding['cost']} {finding['fix']}".strip()
        yield from (f"  - {case['text']}" for case in finding["cases"][:_MOST_CASES])
        if (rest := len(finding["cases"]) - _MOST_CASES) > 0:
            yield f"  - and {rest:,} more. --html and --json list them all."


def counts_of(summary: dict[str, Any]) -> tuple[list[str], dict[str, dict[str, int]]]:
    """The classes, and each site's images of each. Those with no image are among them."""
    empty = summary.get("empty", {"sites": [], "classes": []})
    return summary["classes"] + empty["classes"], summary["domains"] | {
        n: {} for n in empty["sites"]
    }


def describe_count(summary: dict[str, Any], site: str, name: str) -> str:
    """A site's images of a class or with a finding, and how many leave that finding unknown."""
    count = summary["domains"].get(site, {}).get(name, 0)
    unknown = summary.get("unknown", {}).get(site, {}).get(name)
    return f"{count:,} ({unknown:,} unknown)" if unknown else f"{count:,}"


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
    title: str,
    summary: dict[str, Any],
    samples: Iterable[Sample],
    view: str,
    concerned: Mapping[str, Pixels],
) -> Page:
    """The page of what `inspect` returns.

    Args:
        samples: Some images of each site and class.
        view: Says whose view of the images this is.
        concerned: The pictures that the findings name, as far as the page has room.
    """
    classes, domains = counts_of(summary)
    copies = sum(len(group["files"]) - 1 for group in summary["duplicates"]["sets"])
    headline, detail = re.split(r"[,.:] ", summary["verdict"]["text"], maxsplit=1)
    facts = [
        Fact("Verdict", headline, detail),
        Fact(
            f"{unit_of(summary['task']).title()}s",
            f"{sum(summary['splits'].values()):,}",
            f"in {counted(len(classes), 'class', 'classes')}",
        ),
        Fact("Sites or splits", f"{len(domains):,}"),
        Fact("Skipped", f"{len(summary['skipped']):,}", "unreadable or unlabelled"),
        Fact("Copies", f"{copies:,}", "exact or near"),
    ]
    counts = [[c, *(describe_count(summary, site, c) for site in domains)] for c in classes]
    sizes = [
        [name, *(f"{w} × {h}" for w, h in site.values())] for name, site in summary["sizes"].items()
    ]
    tables = [
        PageTable("Images of each class", [["Class", *domains], *counts]),
        PageTable("Sizes in pixels", [["Site", "Smallest", "Median", "Largest"], *sizes]),
    ]
    notes = " ".join([*summary["notes"], *describe_ignored(summary)])
    unused = [[name, why] for name, why in summary["ignored"].items()]
    rest = Section("Passed over", tables=[PageTable("All of it", [["Name", "Why"], *unused])])
    pictures = defaultdict(list)
    for site, label, name, pixels in samples:
        pictures[site, label].append((name, _link(pixels)))
    sections = {site: Section(site) for site in domains}
    for (site, label), shown in pictures.items():
        caption = f"{label}: {counted(domains[site][label], 'image')}"
        sections[site].galleries.append(Gallery(caption, shown))
    parts = [_finding_section(n, each, concerned) for n, each in enumerate(summary["findings"], 1)]
    parts += [Section("Counts", tables=tables, note=notes), *sections.values()]
    return Page(title, view, facts, [], [*parts, rest] if unused else parts)


def _finding_section(number: int, finding: dict[str, Any], pixels: Mapping[str, Pixels]) -> Section:
    texts = finding["what"], finding["cost"], finding["fix"]
    texts = texts if finding["fix"] else texts[::-1]  # a message ends in its remedy or an example
    section = Section(f"{number}. {_LEVELS[finding['level']]}", note=" ".join(filter(None, texts)))
    plain = []
    for case in finding["cases"]:
        if shown := [(name, _link(pixels[name])) for name in case["files"] if name in pixels]:
            section.galleries.append(Gallery(case["text"], shown))
        else:
            plain.append([case["text"]])
    section.tables += [PageTable("Each of them", [["Where"], *plain])] if plain else []
    return section


def _link(pixels: Pixels) -> str:
    return picture_url(pixels, _LARGEST)
