"""Read a run's bundle without unpacking or importing it, and compare it with what is installed."""

import difflib
import hashlib
import io
import tomllib
import zipfile
from dataclasses import dataclass
from importlib.metadata import requires
from pathlib import Path, PurePosixPath
from typing import Any, Self

from packaging.requirements import Requirement

from fedcausal_app.errors import DeclinedError, one_line
from fedcausal_app.stored.files import json_sha256

COMPONENTS = {
    "serverapp": "fedcausal_app.server_app:app",
    "clientapp": "fedcausal_app.client_app:app",
}
_MANIFEST = "pyproject.toml"
_INSTALLED = Path(__file__).parents[3]  # the folder that holds `fedcausal_app`
_MOST_BYTES, _MOST_FILES = 2**26, 10_000  # unpacked
# Only the server reads these: cards, presets and profiles of simulated sites.
_SERVERS_FOLDERS = ("clients", "datasets", "strategies")
_RUNS_OWN = ("order", "resume", "out")  # keys of the run config that differ at each submission


@dataclass(frozen=True)
class Bundle:
    """A bundle's files by name, and the content of its `pyproject.toml`."""

    files: dict[str, bytes]
    manifest: dict[str, Any]

    @classmethod
    def read(cls, content: bytes) -> Self:
        """Raises `DeclinedError` unless each name stands for one plain file inside the bundle."""
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                entries = [entry for entry in archive.infolist() if not entry.is_dir()]
                if len(entries) > _MOST_FILES or sum(e.file_size for e in entries) > _MOST_BYTES:
                    raise ValueError("it is too large")
                names = [entry.orig_filename for entry in entries]
                if len({*map(str.casefold, names)}) < len(names) or not all(map(_is_plain, names)):
                    raise ValueError("its files' names are ambiguous")
                files = {entry.filename: archive.read(entry) for entry in entries}
            manifest = tomllib.loads(files.pop(_MANIFEST).decode())
            if not isinstance(manifest["tool"]["flwr"]["app"].get("config", {}), dict):
                raise ValueError("its run config is no table")
        except Exception as error:  # a server can send anything
            raise DeclinedError(f"its bundle cannot be read ({one_line(error)[:200]})") from None
        return cls({k: v for k, v in files.items() if not k.startswith(".info/")}, manifest)

    @property
    def _app(self) -> dict[str, Any]:
        return dict(self.manifest["tool"]["flwr"]["app"])

    def config(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """The run config, less what is unset and what differs at each submission."""
        config = self._app.get("config", {}) | overrides
        return {key: value for key, value in config.items() if key not in _RUNS_OWN and value != ""}

    @property
    def sha256(self) -> str:
        """A hash of every file, and of all in `pyproject.toml` but the run config."""
        tool = self.manifest["tool"]
        flower = tool["flwr"] | {"app": self._app | {"config": None}}
        manifest = self.manifest | {"tool": tool | {"flwr": flower}}
        hashes = {name: hashlib.sha256(raw).hexdigest() for name, raw in self.files.items()}
        return json_sha256([repr(manifest), sorted(hashes.items())])

    def differences(self) -> dict[str, str]:
        """Each way in which it is not the installed package, with a diff if it is a file."""
        found = {}
        if (components := self._app.get("components")) != COMPONENTS:
            found[f"its components are {components}"] = ""
        if strays := self._strange_dependencies():
            found[f"it depends on {', '.join(strays)}"] = ""
        for name, raw in sorted(self.files.items()):
            own = _installed(name)
            if raw != own and not _is_inert(PurePosixPath(name)):
                found[f"it {'adds' if own is None else 'changes'} {name}"] = _diff(name, own, raw)
        return found

    def _strange_dependencies(self) -> list[str]:
        project = self.manifest.get("project")
        listed = project.get("dependencies", []) if isinstance(project, dict) else []
        ours = {Requirement(text) for text in requires("fedcausal") or ()}

        def is_ours(text: str) -> bool:
            try:
                wanted = Requirement(text)
            except ValueError:
                return False
            return wanted in ours or (wanted.name == "fedcausal" and not wanted.url)

        texts = map(str, listed if isinstance(listed, list) else [listed])
        return [text for text in texts if not is_ours(text)]


def _is_plain(name: str) -> bool:
    parts = name.split("/")
    return name.isprintable() and not {"", ".", ".."} & {*parts} and not {"\\", ":"} & {*name}


def _is_inert(path: PurePosixPath) -> bool:
    is_servers = path.parts[0] in _SERVERS_FOLDERS and path.suffix == ".yaml"
    return is_servers or (len(path.parts) == 1 and (path.suffix == ".md" or path.name == "LICENSE"))


def _installed(name: str) -> bytes | None:
    path = _INSTALLED / name
    return path.read_bytes() if name.startswith("fedcausal_app/") and path.is_file() else None


def _diff(name: str, before: bytes | None, after: bytes) -> str:
    old, new = (
        raw.decode(errors="backslashreplace").splitlines() for raw in (before or b"", after)
    )
    return "\n".join(difflib.unified_diff(old, new, f"installed/{name}", name, lineterm=""))
