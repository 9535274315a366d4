"""The Flower app that a run submits, and the one that `fedcausal new` writes for a user.

Neither holds our code, which comes from each machine's environment. Both hold a user's own method.
"""

import os
import re
import shutil
import sys
from pathlib import Path

import tomli_w

from fedcausal_app.deployment import COMPONENTS
from fedcausal_app.errors import InputError
from fedcausal_app.experiment.orders import Order, write_order
from fedcausal_app.methods import registry
from fedcausal_app.settings import Settings

_NO_SYNC = """
# It lists no dependencies, so Flower downloads none, and uses the fedcausal that is installed.
[tool.uv]
default-groups = []
"""

_METHOD = '''\
"""A method of your own. Try it with --run-config "method='my_method:MyMethod'"."""

from torch.nn.functional import cross_entropy

from fedcausal_app.methods.fedavg import FedAvg


class MyMethod(FedAvg):
    def loss(self, local, images, labels):
        return cross_entropy(local.model(images), labels, label_smoothing=0.1)
'''

_README = """\
# {name}

A Flower app that trains with fedcausal. In this folder, with fedcausal's environment active:

```sh
export FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
flwr run . --stream
flwr run . --stream --run-config "data='/data/images' target='east' out='/runs/first'"
```

Give whole paths. `pyproject.toml` has every setting, and `fedcausal list settings` explains them.
`my_method.py` is a method to start your own from.
"""


def app_manifest(name: str, config: dict[str, str]) -> str:
    """Return the `pyproject.toml` of an app that uses our ServerApp and ClientApp."""
    project = {
        "name": name,
        "version": "0.0.0",
        "description": "A Flower app that trains with fedcausal",
        "license": "Apache-2.0",
        "requires-python": ">=3.11",
        "dependencies": [],
    }
    app = {"publisher": "fedcausal", "components": COMPONENTS, "config": config}
    return tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})


def write_app(folder: Path, order: Order, method: str = "") -> None:
    """Write a Flower app that holds the order, with the code of `method` if it is a user's."""
    folder.mkdir()
    config = {"order": write_order(order)}
    (folder / "pyproject.toml").write_text(app_manifest("fedcausal-app", config), encoding="utf-8")
    for source, name in _files_of(method) if method else ():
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


def write_new_app(folder: Path) -> None:
    """Write the app's files into a new or empty folder."""
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty. Give a new folder.")
    words = re.findall(r"[a-z0-9]+", folder.absolute().name.lower())
    if not (words and words[0][0].isalpha()):
        words.insert(0, "app")
    name = "-".join(words)[:32].rstrip("-")  # as Flower requires of an app's name
    keys = ["config", "set", "resume", *Settings.describe(), *registry.describe_options()]
    files = {
        "pyproject.toml": app_manifest(name, dict.fromkeys(keys, "")) + _NO_SYNC,
        "my_method.py": _METHOD,
        "README.md": _README.format(name=name),
        ".gitignore": "runs/\n",  # which also keeps them out of Flower's bundle
    }
    folder.mkdir(parents=True, exist_ok=True)
    for file, text in files.items():
        (folder / file).write_text(text, encoding="utf-8")
