"""`fedcausal inspect`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fedcausal_app import api
from fedcausal_app.cli.flags import Config, Pairs, flag
from fedcausal_app.common.events import listening
from fedcausal_app.common.names import printable
from fedcausal_app.errors import InputError

_MOST_COLUMNS = 8


def inspect(
    data: Annotated[
        str | None, typer.Argument(help="A folder, a label file or a card's name.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print all of it, as JSON.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a page that shows the images.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the settings that read the data.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace those files.")] = False,
    engine: Annotated[
        str | None, flag("NAME", "A deployment, whose sites count their own.")
    ] = None,
    config: Config = None,
    pairs: Pairs = None,
) -> None:
    """Say whether the data is ready for a run, and what to mend in it."""
    from fedcausal_app.evaluation.tables import table
    from fedcausal_app.experiment.progress import plain_console, showing
    from fedcausal_app.report.data import (
        counts_of,
        describe_count,
        describe_findings,
        describe_ignored,
    )

    if data and engine:
        raise InputError("Deployed sites read their own data. Give either DATA or --engine.")
    with showing(stderr=True) as sink, listening(sink):
        summary = api.inspect(
            data, html=html, save=save, overwrite=overwrite, engine=engine, config=config, set=pairs
        )
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    console = plain_console()
    if data:
        console.print(summary["verdict"]["text"], style="bold")
    classes, counts = counts_of(summary)
    domains = list(counts.items())
    for start in range(0, len(domains), _MOST_COLUMNS):
        some = dict(domains[start : start + _MOST_COLUMNS])
        rows = [[c, *(describe_count(summary, name, c) for name in some)] for c in classes]
        totals = summary.get("totals", {})
        rows.append(["All", *(f"{totals.get(n, sum(some[n].values())):,}" for n in some)])
        if data:
            ratios = (f"{summary['imbalance'][name]:.1f}" if some[name] else "" for name in some)
            rows.append(["Largest / smallest", *ratios])
        console.print(table(["Class", *map(printable, some)], rows))
    if not data:
        for line in (*summary["notes"], *(f"Warning: {text}" for text in summary["warnings"])):
            console.print(printable(line))
        return
    lines = [*summary["notes"], *describe_ignored(summary)]
    if summary["splits"].keys() != summary["domains"].keys():
        lines.append("Splits: " + ", ".join(f"{k} {n:,}" for k, n in summary["splits"].items()))
    lines += [*describe_findings(summary), *(f"Wrote {path}" for path in (html, save) if path)]
    for line in lines:
        console.print(printable(line))
