"""`fedcausal compare`."""

from typing import Annotated

import typer

from fedcausal_app import api
from fedcausal_app.cli import flags
from fedcausal_app.cli.flags import flag
from fedcausal_app.common.names import counted
from fedcausal_app.errors import RunError


def compare(
    context: typer.Context,
    methods: Annotated[
        list[str] | None, flag("A,B", "The rows. feduni+fedomg is a method under a server rule.")
    ] = None,
    data: flags.Data = None,
    target: Annotated[
        list[str] | None, flag("DOMAIN", "Hold out in turn; repeatable. Also `each`, and `a+b`.")
    ] = None,
    seeds: Annotated[list[str] | None, flag("0,1,2", "A run for each (0).")] = None,
    grid: Annotated[
        list[str] | None, flag("KEY=A,B", "Pick on source validation data; repeatable.")
    ] = None,
    sweep: Annotated[list[str] | None, flag("KEY=A,B", "A row for each; repeatable.")] = None,
    tune_on: Annotated[str | None, flag("SEEDS", "all-seeds (default) or first-seed.")] = None,
    recipe: Annotated[
        str | None, flag("NAME", "One of `fedcausal list recipes`, or a file.")
    ] = None,
    clients: flags.Clients = None,
    rounds: flags.Rounds = None,
    backbone: flags.Backbone = None,
    image_size: flags.ImageSize = None,
    preset: flags.Preset = None,
    engine: Annotated[str | None, flag("NAME", "ray (default), or inline: one at a time.")] = None,
    config: flags.Config = None,
    pairs: flags.Pairs = None,
    jobs: Annotated[int | None, typer.Option(min=1, metavar="N", help="Most runs at once.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the runs, missing data and the cost.")
    ] = False,
    out: Annotated[str | None, flag("FOLDER", "Give the same one again to go on.")] = None,
    trust_code: flags.TrustCode = False,
) -> None:
    """Run methods over targets, seeds and settings, and write the tables."""
    comparison = api.compare(**flags.keywords(context))
    if comparison.failed:
        raise RunError(f"{counted(comparison.failed, 'run')} failed. The same command tries again.")
