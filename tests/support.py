"""What several test files share."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image
from sklearn.datasets import load_digits

import fedcausal_app
from fedcausal_app.cli import main
from fedcausal_app.clients.router import route
from fedcausal_app.clients.training import SiteRound
from fedcausal_app.deployment.site.worker import DeployedSite
from fedcausal_app.engines.inline import InlineGrid
from fedcausal_app.experiment.folder import Run
from fedcausal_app.experiment.lifecycle import run_experiment
from fedcausal_app.models.views import Views
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.stored.arrays import read_arrays

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent
CLASSES = ["one", "two", "zero"]
SITES = ("blue", "grey", "yellow")
# For the browser.
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
OFFLINE += ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]

QUICK = {"engine": "inline", "progress": False, "profile": "cpu", "rounds": 2, "local_steps": 3}
QUICK |= {"report": False}
FOLDER_RUN = QUICK | {
    "method": "feduni",
    "target": "blue",
    "backbone": "mlp",
    "image_size": 8,
    "lr": 0.01,
}


def write_domains(root, per_class=20):
    digits = load_digits()
    inks = {"blue": (0.4, 0.4, 1), "grey": (1, 1, 1), "yellow": (1, 1, 0.2)}
    for order, (domain, ink) in enumerate(inks.items()):
        for digit, name in enumerate(["zero", "one", "two"]):
            folder = root / domain / name
            folder.mkdir(parents=True)
            images = digits.images[digits.target == digit][order::3][:per_class]
            for index, image in enumerate(images):
                pixels = (image[..., None] / 16 * 255 * ink).astype(np.uint8)
                Image.fromarray(pixels).resize((16, 16)).save(folder / f"{index:02}.png")
    return root


class TappedGrid(InlineGrid):
    """Records all traffic, and lets a test alter the replies."""

    def __init__(self, nodes=1, alter=lambda replies: replies):
        super().__init__(nodes)
        self.alter, self.traffic = alter, []

    def send_and_receive(self, messages, *, timeout=None):
        replies = self.alter(list(super().send_and_receive(messages)))
        self.traffic += [*messages, *replies]
        return replies


class Profiled(InlineGrid):
    """Deployed sites in this process. Keywords give each the keys of its profile."""

    def __init__(self, root, **own):
        self.sites, self.replies, self.offline = [], [], set()
        for name in SITES:
            profile = {"name": name, "data": str(root / name), "state": f"state-{name}"}
            profile["classes"] = CLASSES
            Path(f"{name}.yaml").write_text(yaml.safe_dump(profile | own.get(name, {})))
            self.sites.append(DeployedSite(f"{name}.yaml"))
        super().__init__(len(SITES), route(self.respond))

    def respond(self, message, context):
        site = self.sites[context.node_config["partition-id"]]
        self.replies.append(site.respond(message.metadata.message_type, message.content))
        return self.replies[-1]

    def get_node_ids(self):
        return [
            node for name, node in zip(SITES, range(2, 5), strict=True) if name not in self.offline
        ]

    def text(self):
        """All that the sites have sent, but for the arrays' values."""
        return str([getattr(one, "config_records", one) for one in self.replies])


def run_on_grid(grid, resume=False, **settings):
    """A whole run on this grid, and its events."""
    events = []
    resolved = resolve({key: value for key, value in settings.items() if key != "progress"})
    run_experiment(resolved, grid, events.append, resume)
    return Run(Path(resolved.out)), events


def example(page, index=0):
    """A Python block of the docs."""
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[index]


def quick_run(**settings):
    """Two inline rounds on the bundled digits, with two of their eleven test sets."""
    return fedcausal_app.run(**QUICK | {"clients": 3, "test_p": "0,0.9"} | settings)


def site_round(settings, model, splits=None, broadcast=None):
    cpu, splits, broadcast = torch.device("cpu"), splits or {}, broadcast or {}
    return SiteRound(settings, "a", 1, CLASSES, cpu, "fp32", splits, model, broadcast, {}, Views())


def weights_of(run):
    return read_arrays(Path(run) / "model" / "model.safetensors")


def contents(folder):
    """Every file's bytes, by its path in the folder."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def final_hash(run):
    return json.loads((Path(run) / "result.json").read_text())["final_weights_sha256"]


def rounds_of(run):
    return [json.loads(line) for line in (Path(run) / "rounds.jsonl").read_text().splitlines()]


def with_python_path(folder):
    """This environment, for a process that imports from `folder` first."""
    return os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}"}


def command(*arguments, **options):
    """Run the installed `fedcausal` in a new process."""
    arguments = [BIN / "fedcausal", *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=600, **options)


def call_main(capsys, monkeypatch, *arguments):
    """Run the command line in this process, and return its status, output and errors."""
    monkeypatch.setattr(sys, "argv", ["fedcausal", *map(str, arguments)])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    try:
        main()
    except SystemExit as stop:
        return stop.code or 0, *capsys.readouterr()


def noise(seed, size=(32, 32)):
    return np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)


def save_image(path, pixels=None, **options):
    """Save these pixels, or else noise that depends on the path."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise(list(bytes(path))) if pixels is None else pixels).save(path, **options)
    return path


def put_in_hub_cache(folder, repository):
    """As if the folder's files had been downloaded. Call it under the fixture `empty_hub`."""
    root = Path("hub", f"models--{repository.replace('/', '--')}")
    shutil.copytree(folder, root / "snapshots" / ("a" * 40))
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text("a" * 40)
