"""`fedcausal inspect`."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any

import typer

from fedcausal_app import api
from fedcausal_app.events import listening
from fedcausal_app.names import printable

_MOST_LINES = 10
_MOST_COLUMNS = 8


def inspect(
    data: Annotated[str, typer.Argument(help="A folder, a CSV manifest or a card's name.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print all of it, as JSON.")] = False,
) -> None:
    """Count the images, and find missing classes, unreadable files and duplicates."""
    from fedcausal_app.evaluation.tables import table
    from fedcausal_app.experiment.progress import plain_console, showing

    with showing(stderr=True) as report, listening(report):
        found = api.inspect(data)
    if as_json:
        print(json.dumps(found, indent=2))
        return
    console = plain_console()
    domains = list(found["domains"].items())
    for start in range(0, len(domains), _MOST_COLUMNS):
        some = dict(domains[start : start + _MOST_COLUMNS])
        rows = [[c, *(f"{one.get(c, 0):,}" for one in some.values())] for c in found["classes"]]
        rows.append(["All", *(f"{sum(one.values()):,}" for one in some.values())])
        rows.append(["Largest / smallest", *(f"{found['imbalance'][name]:.1f}" for name in some)])
        console.print(table(["Class", *map(printable, some)], rows))
    lines = list(_findings(found)) or ["No missing classes, skipped files or duplicates."]
    for line in lines:
        console.print(printable(line))


def _findings(found: dict[str, Any]) -> Iterator[str]:
    from fedcausal_app.datasets.confounding import describe_confounding

    duplicates = found["duplicates"]
    yield from found["warnings"]
    if found["confounding"]:
        yield describe_confounding(found["confounding"])
    if found["splits"].keys() != found["domains"].keys():
        yield "Splits: " + ", ".join(f"{name} {n:,}" for name, n in found["splits"].items())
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
        f"One picture has several labels: {', '.join(one.values())}."
        for one in duplicates["conflicts"]
    )


def _first_few(lines: Iterator[str]) -> Iterator[str]:
    yield from islice(lines, _MOST_LINES)
    if rest := len(list(lines)):
        yield f"... and {rest:,} more. --json lists them all."
