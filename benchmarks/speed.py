"""The speed of a round, as ratios measured side by side.

    python benchmarks/speed.py PACS_FOLDER [KEY=VALUE ...] [--only plain,overhead,feduni,start]

It uses a GPU if there is one. The ResNet-18 has random weights, which take as long as trained ones.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import joblib
import plain_loop
import timm
from deployed import FEDCAUSAL

from fedcausal_app.common.events import Event
from fedcausal_app.common.hardware import choose_device, using_threads
from fedcausal_app.engines import launch
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.settings import Settings
from fedcausal_app.stored.run_folder import read_rounds

COMMON = {"preset": "cpu", "method": "fedavg", "engine": "inline", "report": False, "rounds": 3}
RESNET = {"backbone": "timm:resnet18", "pretrained": False, "domains": "art_painting,cartoon,photo"}


class Round(NamedTuple):
    seconds: float  # from one checkpoint to the next
    maths: float


def measure(settings: Settings, between: Callable[[], None] = lambda: None) -> Round:
    """The median round but the first, which loads and has nothing to validate."""
    spans: list[tuple[float, float]] = []

    def note(event: Event) -> None:
        if event["event"] == "round":
            ended = time.perf_counter()
            if len(spans) + 1 < settings.rounds:
                between()
            spans.append((ended, time.perf_counter()))

    with tempfile.TemporaryDirectory() as out:
        launch(settings.model_copy(update={"out": out}), note)
        maths = [record["compute_seconds"] for record in read_rounds(Path(out))[1:]]
    seconds = [ended - began for (_, began), (ended, _) in pairwise(spans)]
    return Round(median(seconds[: len(maths)]), median(maths))


def seconds_of(*arguments: str) -> float:
    def once() -> float:
        started = time.perf_counter()
        subprocess.run([*FEDCAUSAL, *arguments], capture_output=True)
        return time.perf_counter() - started

    return median(once() for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--only", default="plain,overhead,feduni,start")
    arguments = parser.parse_args()

    def on_pacs(**changes: Any) -> Settings:
        pairs = [f"{key}={value}" for key, value in (COMMON | RESNET).items()]
        return resolve({"set": [*pairs, *arguments.settings], "data": arguments.data, **changes})

    settings, plain = on_pacs(), []
    folders = [arguments.data / name for name in settings.domains]
    model = timm.create_model("resnet18", num_classes=7)
    loop = plain_loop.rounds(model, folders, settings, str(choose_device(settings.device)))
    with using_threads(settings.threads):  # its rounds alternate with ours
        is_compared = "plain" in arguments.only
        ours = measure(settings, lambda: plain.append(next(loop)) if is_compared else None)
    if plain:
        best = min(plain)
        print(f"FedAvg: {ours.seconds:.1f} s, plain loop {best:.1f} s: {best / ours.seconds:.2f}x")
    if "overhead" in arguments.only:
        # One worker, so that the sites' seconds add up to the round's.
        on_ray = measure(on_pacs(engine="ray", threads=joblib.cpu_count()))
        for name, one in (("inline", ours), ("ray", on_ray)):
            share = 1 - one.maths / one.seconds
            print(f"Around the maths, {name}: {share:.1%} of {one.seconds:.1f} s")
    if "feduni" in arguments.only:
        ratio = measure(on_pacs(method="feduni")).seconds / ours.seconds
        print(f"FedUni, ResNet-18: {ratio:.2f} rounds")
        mlp = COMMON | {"rounds": 20, "image-size": 14, "threads": settings.threads}
        fedavg, feduni = (measure(resolve(mlp | {"method": m})) for m in ("fedavg", "feduni"))
        print(
            f"FedUni, MLP: {feduni.seconds / fedavg.seconds:.2f} rounds of {fedavg.seconds:.2f} s"
        )
    if "start" in arguments.only:
        for command in ("--help", "run --set rounds=-1", "run --set feduni.beta=-1"):
            print(f"fedcausal {command}: {seconds_of(*command.split()):.2f} s")


if __name__ == "__main__":
    main()
