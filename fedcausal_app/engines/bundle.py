"""The Flower app that one run submits.

It holds none of our code, which comes from each machine's environment, but does hold a user's own
method.
"""

import json
import shutil
import sys
from pathlib import Path

from fedcausal_app.errors import InputError
from fedcausal_app.methods import registry

_APP = """\
[project]
name = "{name}"
version = "0.0.0"
description = "A Flower app that trains with fedcausal"
license = "Apache-2.0"
requires-python = ">=3.11"
dependencies = []

[tool.flwr.app]
publisher = "fedcausal"

[tool.flwr.app.components]
serverapp = "fedcausal_app.server_app:app"
clientapp = "fedcausal_app.client_app:app"

[tool.flwr.app.config]
{config}
"""


def app_manifest(name: str, config: dict[str, str]) -> str:
    """Return the `pyproject.toml` of an app that uses our ServerApp and ClientApp."""
    lines = (f"{key} = {json.dumps(text, ensure_ascii=False)}" for key, text in config.items())
    return _APP.format(name=name, config="\n".join(lines))


def write_app(folder: Path, method: str, config: dict[str, str]) -> None:
    """Write a Flower app with this run config, and with the code of `method` if it is a user's."""
    folder.mkdir()
    (folder / "pyproject.toml").write_text(app_manifest("fedcausal-app", config), encoding="utf-8")
    for source, name in _files_of(method):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)


def check_importable(method: str) -> None:
    """Raise `InputError` for a method that is defined in the running script."""
    if method.startswith("__main__:"):
        raise InputError(
            f"Other processes cannot import {method!r}. Move it to a module, or set engine=inline."
        )


def _files_of(method: str) -> list[tuple[Path, Path]]:
    """The method's module, or the Python files of its top package, and where each goes."""
    check_importable(method)
    registry.load(method)
    top = method.partition(":")[0].partition(".")[0]
    if method in registry.METHODS or top == "fedcausal_app":
        return []
    module = sys.modules[top]
    if not hasattr(module, "__path__"):
        return [(Path(str(module.__file__)), Path(f"{top}.py"))]
    roots = map(Path, module.__path__)
    return [(path, top / path.relative_to(root)) for root in roots for path in root.rglob("*.py")]
