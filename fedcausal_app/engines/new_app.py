"""A Flower app of the user's own, which runs the installed package under `flwr run`."""

import os
import re
from pathlib import Path

from fedcausal_app.engines.bundle import app_manifest
from fedcausal_app.errors import InputError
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
