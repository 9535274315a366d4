"""`fedcausal site`: what a site's owner reads and decides."""

import getpass
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedcausal_app.common.names import counted, printable
from fedcausal_app.errors import InputError

if TYPE_CHECKING:
    from fedcausal_app.deployment.site.approvals import Consent
    from fedcausal_app.deployment.site.profile import SiteProfile

app = typer.Typer(
    help="At a site: decide on runs, read the record, and find the models.",
    rich_markup_mode=None,
    suggest_commands=False,
)

Site = Annotated[Path, typer.Argument(help="The site's folder, or its profile.")]
Id = Annotated[str | None, typer.Argument(help="From `pending`. Unset: the only one that waits.")]
Json = Annotated[bool, typer.Option("--json", help="Print all of it, as JSON.")]


def _profile(site: Path) -> "SiteProfile":
    from fedcausal_app.deployment.site.profile import profile_path, read_profile

    return read_profile(profile_path(site))


def _print(lines: Iterator[str]) -> None:
    for line in lines:  # the server wrote much of this, and must not move the cursor
        print(printable(line))


@app.command()
def pending(site: Site, as_json: Json = False) -> None:
    """Show the runs that await approval: who asks, the settings, what would leave, the code."""
    from fedcausal_app.deployment.site.approvals import Approvals

    proposals = Approvals(_profile(site).state).pending()
    if as_json:
        return print(json.dumps([proposal.model_dump() for proposal in proposals], indent=2))
    for proposal in proposals:
        _print(proposal.describe(site))
    return None if proposals else print("No run awaits approval.")


@app.command()
def approve(site: Site, run: Id = None) -> None:
    """Let a run go on. This holds for every run with the very same code and settings."""
    if (accept := _profile(site).accept) != "approved":
        raise InputError(f"This site accepts {accept}. Set `accept: approved` first.")
    _decide(site, run, "approved")


@app.command()
def decline(site: Site, run: Id = None) -> None:
    """Refuse a run, even one that has begun. The run goes on without this site if it can."""
    _decide(site, run, "declined")


def _decide(site: Path, run: str | None, decision: "Consent") -> None:
    from fedcausal_app.deployment.site.approvals import Approvals
    from fedcausal_app.deployment.site.record import SHORT

    approvals = Approvals(_profile(site).state)
    proposal = approvals.find(run)
    approvals.decide(proposal, decision, getpass.getuser())
    print(f"{decision.capitalize()} {proposal.id[:SHORT]}.")


@app.command()
def log(site: Site, as_json: Json = False) -> None:
    """Read and verify the site's record of runs, decisions and replies."""
    from fedcausal_app.deployment.site.record import SiteRecord, describe_entry

    record = SiteRecord(_profile(site).state)
    if as_json:
        return print(json.dumps(list(record.read()), indent=2))
    entry = None
    for entry in record.read():
        print(printable(f"{entry['time']}  {describe_entry(entry)}"))
    if not entry:
        return print("The record is empty.")
    count = counted(entry["number"], "entry", "entries")
    return print(f"Verified {count}. The last has the hash {entry['hash']}.")


@app.command("restart-record")
def restart_record(site: Site) -> None:
    """Set a broken record aside, and begin a new one that names it."""
    from fedcausal_app.deployment.site.record import SiteRecord

    old = SiteRecord(_profile(site).state).restart(getpass.getuser())
    print(printable(f"The broken record is kept as {old}." if old else "The record is whole."))


@app.command()
def models(site: Site, as_json: Json = False) -> None:
    """List the models that the site has received, with its own scores."""
    from fedcausal_app.deployment.site.models import describe_model, list_models

    received = list_models(_profile(site).state)
    if as_json:
        return print(json.dumps(received, indent=2))
    for model in received:
        _print(describe_model(model))
    return None if received else print("The site has received no model yet.")
