"""The presets, profiles, cards and recipes that ship with the package."""

from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

from fedcausal_app.errors import unknown
from fedcausal_app.stored.yaml_files import read_yaml

_PACKAGE = Path(__file__).resolve().parent.parent
_FOLDERS = {"preset": "strategies", "profile": "clients", "card": "datasets", "recipe": "recipes"}


@cache
def shipped(kind: str) -> dict[str, Path]:
    """The built-in files of one kind (`preset`, `profile`, `card` or `recipe`), by name."""
    # A wheel holds these folders inside the package; a checkout or a Flower bundle, beside it.
    root = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent
    return {path.stem: path for path in sorted((root / _FOLDERS[kind]).glob("*.yaml"))}


_read_once = cache(read_yaml)


def read_shipped(kind: str, name: str) -> dict[str, Any]:
    """The content of a shipped file, merged over the one that it `extends`."""
    paths = shipped(kind)
    if name not in paths:
        raise unknown(kind, name, paths)
    content = deepcopy(_read_once(paths[name]))
    base = read_shipped(kind, content.pop("extends")) if "extends" in content else {}
    if "sets" in base:  # a card adds test sets, with the same classes, to another's
        added = [
            {"classes": base["sets"][0]["classes"], **test_set} for test_set in content["sets"]
        ]
        content["sets"] = base["sets"] + added
    return base | content
