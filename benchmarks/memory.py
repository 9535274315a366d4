"""Peak memory against the number of sites, and memory against the number of rounds.

    python benchmarks/memory.py

Each run has a process of its own, and uses the bundled digits or generated images.
"""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import numpy as np
import psutil

from fedcausal_app.common.events import Event
from fedcausal_app.datasets.listing.python import export_dataset
from fedcausal_app.engines import launch
from fedcausal_app.planning.resolve import resolve

COMMON = {"engine": "inline", "profile": "cpu", "report": False, "local-steps": 1, "batch-size": 8}
RESNET = {"backbone": "torchvision:resnet18", "pretrained": False, "image-size": 16}


def run(settings: dict[str, Any]) -> tuple[float, dict[int, float]]:
    """The peak, and the memory after each round, in MB."""
    by_round = {}

    def note(event: Event) -> None:
        if event["event"] == "round":
            by_round[event["round"]] = psutil.Process().memory_info().rss / 1e6

    with tempfile.TemporaryDirectory() as out:
        launch(resolve(COMMON | settings | {"out": out}), note)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e3), by_round


def apart(**settings: Any) -> tuple[float, dict[int, float]]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(run, settings).result()


def main() -> None:
    rng = np.random.default_rng(0)
    data = export_dataset([(rng.integers(0, 256, (8, 8, 3), np.uint8), n % 2) for n in range(5000)])
    few, many = (
        apart(**RESNET, method="fedavg", data=data, clients=n, rounds=1)[0] for n in (10, 100)
    )
    print(f"ResNet-18, 10 and 100 sites: {few:.0f} and {many:.0f} MB: {many / few:.2f}x")
    started = time.monotonic()
    small = {"backbone": "mlp", "image-size": 8, "method": "feduni"}
    peak, _ = apart(**small, data=data, clients=1000, rounds=2)
    print(f"FedUni, 1,000 sites, 2 rounds: {peak:.0f} MB, {time.monotonic() - started:.0f} s")
    _, by_round = apart(method="feduni", rounds=200)
    print(f"FedUni, after rounds 3 and 200: {by_round[3]:.0f} and {by_round[200]:.0f} MB")


if __name__ == "__main__":
    main()
