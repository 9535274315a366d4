"""Time `serve` with 16 clients against `predict`, in turns, and watch its memory.

python benchmarks/serving.py MODEL IMAGE_FOLDER [REQUESTS]
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families
from served import serving
from timing import seconds_in_turns

import fedcausal_app
from fedcausal_app.datasets.listing.user_data import list_images

CLIENTS, TIMED, READINGS = 16, 128, 5


def main(path: str, folder: str, requests: str = "5000") -> None:
    model = fedcausal_app.load(path, adapt=False)
    files = list_images([Path(folder)], model.settings)[0]
    with (
        serving("serve", path, "--port", "0") as address,
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=600) as client,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):

        def send(file: Path) -> None:
            client.post("/predict", content=file.read_bytes()).raise_for_status()

        def megabytes() -> float:
            families = text_string_to_metric_families(client.get("/metrics").text)
            (memory,) = (one for one in families if one.name == "process_resident_memory_bytes")
            return float(memory.samples[0].value) / 2**20

        timed = list(islice(cycle(files), TIMED))
        ways = {
            "predict": lambda: model.predict(timed),
            "serve": lambda: list(pool.map(send, timed)),
        }
        seconds = seconds_in_turns(ways, 3)
        for name, own in seconds.items():
            print(f"{name}: {TIMED / own:.1f} images a second")
        print(f"Ratio: {seconds['predict'] / seconds['serve']:.2f}")
        step, endless = int(requests) // READINGS, cycle(files)
        for reading in range(READINGS + 1 if step else 0):
            list(pool.map(send, islice(endless, step if reading else 0)))
            print(f"After {reading * step:,} more requests: {megabytes():.0f} MB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
