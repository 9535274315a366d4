"""What `inspect` found, in sentences, for the console and for its page."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

_MOST_LINES, _MOST_NAMES = 10, 4


def describe_findings(found: dict[str, Any]) -> Iterator[str]:
    """The missing classes, the files that were not used, and the duplicates."""
    duplicates = found["duplicates"]
    yield from _first_few(
        f"{name} lacks {', '.join(absent)}." for name, absent in found["missing"].items()
    )
    yield from _first_few(f"Skipped {one['path']} ({one['reason']})." for one in found["skipped"])
    yield from _first_few(
        f"{one['count']:,} of the {one['total']:,} images of {one['images_of']} "
        f"also stand in {one['also_in']}."
        for one in duplicates["shared"]
    )
    yield from _first_few(
        f"{name} has {n:,} repeat(s) of its own images."
        for name, n in duplicates["repeats"].items()
    )
    yield from _first_few(
        f"{'Copies' if one['exact'] else 'Near copies'}: {_some(one['files'])}."
        for one in duplicates["sets"]
    )
    yield from _first_few(
        f"One picture has several labels: {', '.join(one.values())}."
        for one in duplicates["conflicts"]
    )


def describe_ignored(found: dict[str, Any]) -> Iterator[str]:
    """One line for each reason for which files and folders were passed over."""
    by_reason = defaultdict(list)
    for name, reason in found["ignored"].items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        if not reason.startswith("a column"):  # the note on the columns names those
            yield f"Passed over {len(names):,} ({reason}): {_some(names)}."


def _some(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest:,} more" if rest > 0 else "")


def _first_few(lines: Iterator[str]) -> Iterator[str]:
    yield from islice(lines, _MOST_LINES)
    if rest := sum(1 for _ in lines):
        yield f"... and {rest:,} more. --json lists them all."
