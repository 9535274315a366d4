"""Code that a stored run or model names is not imported from its own folder, unless trusted.

Such a folder may come from anyone, and importing a file runs it.
"""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from fedcausal_app.common.events import tell
from fedcausal_app.errors import InputError, import_named
from fedcausal_app.settings.layers import gather, names_python_object
from fedcausal_app.settings.schema import DataSettings
from fedcausal_app.stored.files import user_path

_MARKS = ("rounds.jsonl", "comparison.json")  # of a run's and of a comparison's folder


class UntrustedCodeError(InputError):
    """Going on would run code that came with a model or a run."""


def check_code_of(settings: DataSettings, folder: Path, trust_code: bool) -> None:
    """Import the method and dataset of the run in `folder`, under `import_stored`'s checks."""
    import_stored("method", settings.algorithm, folder, trust_code)
    if names_python_object(settings.data):
        import_stored("dataset", settings.data, folder, trust_code)


def check_config(path: str | os.PathLike[str], flags: Mapping[str, Any], trust_code: bool) -> None:
    """Import the code that a stored run's config.yaml names, under `import_stored`'s checks.

    A key that `flags` replace is passed over, and so is a file outside a run's or comparison's
    folder.
    """
    folder = user_path(path).absolute().parent
    if any((folder / mark).exists() for mark in _MARKS):
        stored = gather({"config": path})
        for key in ("method", "base-method", "data"):
            if not flags.get(key) and names_python_object(name := str(stored.get(key))):
                import_stored(key, name, folder, trust_code)


def import_stored(kind: str, name: str, folder: Path, trust_code: bool) -> None:
    """Import the `package.module:object` that a file in `folder` names, and say from where.

    Raises `UntrustedCodeError` if such code lies in that folder, or in the run around it.
    """
    module, colon, _ = name.partition(":")
    if not colon or module in sys.modules:  # built in, or imported by the user's own program
        return
    if module.endswith(".__main__"):
        raise InputError(f"The {kind} {name!r} in {folder} names a program. It is not imported.")
    folders = _own_folders(folder)
    places = [*sys.path, os.getcwd(), *map(str, folders)]
    files = list(_files_behind(module, places))
    inside = [file for file in files if any(_lies_in(file, place) for place in folders)]
    if inside and not trust_code:
        raise UntrustedCodeError(
            f"The {kind} {name!r} is code in the model's or run's own folder, {inside[-1]}. Read "
            "it, and add --trust-code if you trust it."
        )
    if inside:
        sys.path += [place for place in places if place not in sys.path]
    if files:
        tell("note", f"Importing the {kind} {name} from {files[-1]}")
    # In such a folder, no other import may find its files by way of the working folder.
    is_inside = any(_lies_in(Path.cwd(), place) for place in folders)
    import_named(kind, name, name if is_inside else None)


def _own_folders(folder: Path) -> list[Path]:
    """The folder and any run or comparison around it, with links both kept and resolved."""
    folders = []
    for place in (Path(os.path.abspath(folder)), folder.resolve()):
        folders.append(place)
        folders += [
            parent for parent in place.parents if any((parent / mark).exists() for mark in _MARKS)
        ]
        if place.name == "model" and place.parent != Path.cwd():
            folders.append(place.parent)
    return folders


def _lies_in(path: Path, folder: Path) -> bool:
    """Whether `path` is in `folder` by name or through links, which can lead out as well as in."""
    named = Path(os.path.abspath(path))
    return any(step.resolve().is_relative_to(folder.resolve()) for step in (named, *named.parents))


def _files_behind(module: str, places: Sequence[str]) -> Iterator[Path]:
    """The files that importing `module` would run, found without running any."""
    for name in module.split("."):
        if not (spec := PathFinder.find_spec(name, places)):
            return
        if spec.origin:
            yield Path(spec.origin)
            places = spec.submodule_search_locations or []
        else:  # a folder without __init__.py, whose parts may lie in several places
            places = [os.path.join(place, name) for place in places]
