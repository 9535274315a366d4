"""`fedcausal site`: what a site's owner reads and decides."""

import getpass
import json
import shlex
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedcausal_app.common.names import printable
from fedcausal_app.errors import InputError

if TYPE_CHECKING:
    from fedcausal_app.clients.profile import SiteProfile
    from fedcausal_app.deployment.site.approvals import Decision, Proposal

app = typer.Typer(
    help="At a site: decide on runs, read the record, and find the models.",
    rich_markup_mode=None,
    suggest_commands=False,
)

Site = Annotated[Path, typer.Argument(help="The site's folder, or its profile.")]
Id = Annotated[str | None, typer.Argument(help="From `pending`. Unset: the only one that waits.")]
Json = Annotated[bool, typer.Option("--json", help="Print all of it, as JSON.")]


def _profile(site: Path) -> "SiteProfile":
    from fedcausal_app.clients.profile import profile_path, read_profile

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
        return print(json.dumps([one.model_dump() for one in proposals], indent=2))
    for proposal in proposals:
        _print(_describe_proposal(proposal, site))
    return None if proposals else print("No run awaits approval.")


def _unusual(settings: dict[str, Any]) -> dict[str, Any]:
    defaults = _defaults()
    return {key: value for key, value in settings.items() if value not in (defaults.get(key), "")}


@cache
def _defaults() -> dict[str, Any]:
    from fedcausal_app.settings import Settings

    return Settings.from_flat({}).to_flat()


def _describe_proposal(proposal: "Proposal", site: Path) -> Iterator[str]:
    from fedcausal_app.deployment.site.approvals import SHORT

    short = proposal.id[:SHORT]
    yield f"Id {short}"
    yield f"Asked by the server {proposal.server} at {proposal.time}, as {proposal.app}."
    yield "Settings, where they are not the defaults:"
    yield from (f"  {key}: {value}" for key, value in _unusual(proposal.settings).items())
    yield "What would leave this site:"
    yield from (f"  {line}" for line in proposal.leaving)
    yield "How the run differs from what is installed and allowed:"
    for what, diff in proposal.differences.items():
        yield f"  {what}"
        yield from (f"    {line}" for line in diff.expandtabs().splitlines())
    yield f"To decide: fedcausal site approve|decline {shlex.quote(str(site))} {short}"
    yield ""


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


def _decide(site: Path, run: str | None, decision: "Decision") -> None:
    from fedcausal_app.deployment.site.approvals import SHORT, Approvals

    approvals = Approvals(_profile(site).state)
    proposal = approvals.find(run)
    approvals.decide(proposal, decision, getpass.getuser())
    print(f"{decision.capitalize()} {proposal.id[:SHORT]}.")


@app.command()
def log(site: Site, as_json: Json = False) -> None:
    """Read and verify the site's record of runs, decisions and replies."""
    from fedcausal_app.deployment.site.record import Record

    record = Record(_profile(site).state)
    if as_json:
        return print(json.dumps(list(record.read()), indent=2))
    entry = None
    for entry in record.read():
        print(printable(f"{entry['time']}  {_describe_entry(entry)}"))
    if not entry:
        return print("The record is empty.")
    return print(f"Verified {entry['number']:,} entries. The last has the hash {entry['hash']}.")


@app.command("restart-record")
def restart_record(site: Site) -> None:
    """Set a broken record aside, and begin a new one that names it."""
    from fedcausal_app.deployment.site.record import Record

    old = Record(_profile(site).state).restart(getpass.getuser())
    print(printable(f"The broken record is kept as {old}." if old else "The record is whole."))


def _describe_entry(entry: dict[str, Any]) -> str:
    from fedcausal_app.deployment.site.approvals import SHORT
    from fedcausal_app.deployment.site.replies import in_words

    short = entry.get("proposal", "none")[:SHORT]
    match entry["event"]:
        case "start":
            return f"The site started, with accept: {entry['accept']}."
        case "run":
            code = entry.get("code_sha256", "unread")[:SHORT]
            verdict = f"{entry['decision']}: {entry['reason']}"
            method = f"{entry['method']}, " if "method" in entry else ""
            text = f"Run {entry['run']} ({method}id {short}, code {code}) is {verdict}."
            asked, in_force = _unusual(entry.get("settings", {})), entry.get("in_force", {})
            for title, settings in (("Asked", asked), ("In force", in_force)):
                if settings:
                    text += f" {title}: {' '.join(f'{k}={v}' for k, v in settings.items())}."
            return text
        case "decision":
            return f"{entry['by']} {entry['decision']} {short}."
        case "reply":
            return f"{entry['kind']}: {in_words(entry)}"
        case "end lost":
            return "record-end.json was damaged, so a cut before this line would not show."
        case "restart":
            return f"{entry['by']} began this record. The broken one is {entry['kept_as']}."
    return "The server revoked this site."


@app.command()
def models(site: Site, as_json: Json = False) -> None:
    """List the models that the site has received, with its own scores."""
    from fedcausal_app.deployment.site.models import list_models

    found = list_models(_profile(site).state)
    if as_json:
        return print(json.dumps(found, indent=2))
    for one in found:
        _print(_describe_model(one))
    return None if found else print("The site has received no model yet.")


def _describe_model(one: dict[str, Any]) -> Iterator[str]:
    yield one["path"]
    state = one["fault"] or f"Its weights have their hash, {one['weights_sha256'][:12]}."
    yield f"  {one['method']}, received {one['time']}. {state}"
    if scores := one.get("scores"):
        figures = "{accuracy:.1%} accuracy, {balanced_accuracy:.1%} balanced".format(**scores)
        yield f"  On {scores['count']:,} {one['images']} images here: {figures}."
    if one["report"]:
        yield f"  Report: {one['report']}"
