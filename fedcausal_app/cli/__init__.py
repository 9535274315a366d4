"""The `fedcausal` command. Each command imports what it needs, so that `--help` is quick."""

import signal
import sys

import click
import typer
import typer.core

from fedcausal_app.cli import (
    cache,
    catalogue,
    comparison,
    deployment,
    inference,
    inspection,
    runs,
    site,
)
from fedcausal_app.common.names import printable
from fedcausal_app.common.startup import spare_the_collector
from fedcausal_app.errors import InputError, RunError, describe_os_error

app = typer.Typer(
    help="Train one image classifier across sites, for a site that took no part.",
    add_completion=False,
    suggest_commands=False,  # click makes its own suggestion
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(runs.run)
app.command()(runs.resume)
app.command()(runs.update)
app.command()(comparison.compare)
app.command()(runs.demo)
app.command()(runs.new)
app.command()(inference.predict)
app.command()(inference.evaluate)
app.command()(inference.label)
app.command()(inference.calibrate)
app.command()(inference.monitor)
app.command()(inference.serve)
app.command()(inference.export)
app.command()(inference.report)
app.command()(inspection.inspect)
app.add_typer(deployment.app, name="deploy")
app.add_typer(site.app, name="site")
app.command()(deployment.status)
app.command()(deployment.doctor)
app.command()(cache.cache)
app.command("list")(catalogue.list_names)


def main() -> None:
    """Exit with 0 when done, 2 for bad input, 1 for a failed run and 130 when interrupted."""
    spare_the_collector()
    # A scheduler's stop then cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    typer.core.HAS_RICH = False  # or Typer 0.20 escapes plain help too: \[required]
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="fedcausal", standalone_mode=False)
    except click.ClickException as error:
        status = _fail(f"{error.format_message()} See `fedcausal --help`.", 2)
    except InputError as error:
        status = _fail(str(error), 2)
    except OSError as error:  # from a path that the user gave: a run's own become RunError
        status = _fail(describe_os_error(error), 2)
    except RunError as error:
        if error.details:
            print(error.details.rstrip(), file=sys.stderr)
        status = _fail(str(error), 1)
    except (KeyboardInterrupt, click.Abort):
        status = 130
    if status == 130:
        print("Interrupted.", file=sys.stderr)
    sys.exit(status)


def _fail(message: str, status: int) -> int:
    print(f"Error: {printable(message)}", file=sys.stderr)
    return status
