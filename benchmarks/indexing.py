"""Time and memory to index and cache a folder of images, at two sizes, cold and then warm.

python benchmarks/indexing.py 10000 100000
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from fedcausal_app.common.events import Event, listening
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.datasets import open_data
from fedcausal_app.planning.resolve import resolve

_SIZE = 64  # at which 100,000 cached images take 1.2 GB


def write_images(root: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for index in range(count):
        folder = root / f"site-{index % 4}" / f"class-{index // 4 % 10}"
        folder.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.jpg")


def load_every_site(root: Path) -> tuple[float, float, int]:
    """CPU seconds, the peak of private memory in MB, and the images decoded."""
    peak, events = [0], list[Event]()

    def watch() -> None:
        while True:
            memory = psutil.Process().memory_info()
            peak[0] = max(peak[0], memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    started = time.process_time()
    with listening(events.append):
        data = open_data(resolve({"data": root, "target": "site-0"}))
        for site in data.sources + data.targets:
            data.load(site, Preprocessing(_SIZE))
    decoded = sum({event["text"]: event["done"] for event in events}.values())
    return time.process_time() - started, peak[0] / 1e6, decoded


def inspect(root: Path) -> tuple[float, float]:
    """The CPU seconds and the peak MB of the whole command."""
    command = [str(Path(sys.executable).with_name("fedcausal")), "inspect", str(root)]
    usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)[2]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="+")
    print("| Images | Cache | CPU seconds | Private memory, MB | Decoded |\n|---|---|---|---|---|")
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["FEDCAUSAL_CACHE"] = str(Path(scratch, "cache"))
            write_images(Path(scratch, "images"), count)
            seconds, megabytes = inspect(Path(scratch, "images"))
            print(f"| {count:,} | `inspect` | {seconds:.1f} | {megabytes:.0f} | {count:,} |")
            for state in ("cold", "warm"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    job = pool.submit(load_every_site, Path(scratch, "images"))
                    seconds, megabytes, decoded = job.result()
                print(f"| {count:,} | {state} | {seconds:.1f} | {megabytes:.0f} | {decoded:,} |")


if __name__ == "__main__":
    main()
