"""Find the SuperLink that `engine` names. It imports no Flower, so a typo fails quickly."""

import os
import tomllib
from dataclasses import dataclass
from pathlib import Path

from fedcausal_app.deployment.server_folder import ServerFolder
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.settings.schema import LOCAL_ENGINES
from fedcausal_app.stored.files import decode_text, user_path


@dataclass(frozen=True)
class Connection:
    """How to reach a SuperLink's control routes: one entry of Flower's `config.toml`."""

    address: str
    certificate: Path | None
    is_insecure: bool = False
    federation: str = ""
    classes: tuple[str, ...] = ()  # those in a deployment's `server.yaml`


def find_connection(engine: str) -> Connection:
    """Look `engine` up as a deployment's folder, or else as a name in Flower's `config.toml`."""
    if user_path(engine).is_dir():
        server = ServerFolder.find(engine)
        certificate = server.path / "ca.crt"
        return Connection(server.control_address, certificate, classes=server.config.classes)
    path = user_path(os.environ.get("FLWR_HOME") or "~/.flwr") / "config.toml"
    try:
        tables = tomllib.loads(decode_text(path.read_bytes())) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"Cannot read {path} ({error}). Correct it.") from None
    known = {
        name: table
        for name, table in tables.get("superlink", {}).items()
        if isinstance(table, dict) and not str(table.get("address", ":")).startswith(":")
    }
    if engine not in known:
        hint = f"Give 'ray' or 'inline', a deployment's folder, or a connection in {path}."
        raise unknown("engine", engine, [*LOCAL_ENGINES, *known], hint)
    table = known[engine]
    trusted = Path(table["root-certificates"]) if "root-certificates" in table else None
    is_insecure = table.get("insecure") is True
    return Connection(table["address"], trusted, is_insecure, table.get("federation", ""))
