"""`fedcausal cache`."""

import json
from datetime import date
from typing import Annotated

import typer

from fedcausal_app.cli.flags import flag
from fedcausal_app.errors import InputError
from fedcausal_app.stored import cache as cached
from fedcausal_app.stored.files import cache_folder

_CONTENT = {
    "images": "decoded images",
    "features": "frozen encoders' features",
    "encoders": "descriptions of encoders",
    "datasets": "copies of Python datasets; never trimmed",
    "sites": "OwnSite's private state; never trimmed",
    "seen": "where each model's list of used images lies; never trimmed",
}


def cache(
    trim: Annotated[
        str | None, flag("SIZE", "Remove the least recently used, down to a size such as 5GB or 0.")
    ] = None,
    older_than: Annotated[
        float | None, typer.Option(min=0, metavar="DAYS", help="Remove what was not used so long.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Show how much the cache takes, and trim it. A run makes again what it needs."""
    from rich.filesize import decimal

    from fedcausal_app.evaluation.tables import table
    from fedcausal_app.experiment.progress import plain_console

    removed = sum(entry.size for entry in cached.trim(_bytes(trim) if trim else None, older_than))
    present = list(cached.entries())
    by_kind = {kind: [entry for entry in present if entry.kind == kind] for kind in _CONTENT}
    sizes = {kind: sum(entry.size for entry in entries) for kind, entries in by_kind.items()}
    if as_json:
        print(json.dumps({"folder": str(cache_folder()), "bytes": sizes, "removed": removed}))
        return
    rows = [
        [kind, decimal(sizes[kind]), str(date.fromtimestamp(max(entries).used)), _CONTENT[kind]]
        for kind, entries in by_kind.items()
        if entries
    ]
    console = plain_console()
    if trim or older_than is not None:
        console.print(f"Removed {decimal(removed)}.")
    console.print(f"{cache_folder()} holds {decimal(sum(sizes.values()))}.")
    if rows:
        console.print(table(["Folder", "Size", "Last used", "Content"], rows, numbers=False))


def _bytes(size: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        return int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        raise InputError(f"Cannot read the size {size!r}. Write it as 500MB, 5GB or 0.") from None
