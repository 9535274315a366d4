"""Let each site of a set join and leave, and compare with runs from scratch.

    python benchmarks/joining.py DATA TARGET [KEY=VALUE]...

TARGET stays held out. The seconds are those of a process that has its libraries loaded, with the
features that the run on all sites has cached.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import fedcausal_app
from fedcausal_app.experiment.folder import Run


def timed(call: Callable[[], Run]) -> tuple[Run, str]:
    started = time.perf_counter()
    run = call()
    scores = run.result["validation"] or {}, *run.result["tests"].values()
    shown = " | ".join(f"{100 * one['balanced_accuracy']:.1f}" for one in scores)
    return run, f"{shown} | {time.perf_counter() - started:.0f}"


def main(data: str, target: str, *pairs: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        own = {"data": data, "target": target, "set": pairs, "engine": "inline", "report": False}
        run = partial(fedcausal_app.run, dry_run=False, progress=False, trust_code=False, **own)
        update = partial(fedcausal_app.update, progress=False)
        whole, figures = timed(partial(run, out=f"{scratch}/all"))
        print(f"| | Source validation | Target | Seconds |\n|---|---|---|---|\n| all | {figures} |")
        sites = whole.result["trained_on"]
        for site in sites:
            out = f"{scratch}/{site}"
            left, figures = timed(partial(update, whole, remove=site, out=f"{out}/left"))
            print(f"| {site} leaves | {figures} |", flush=True)
            _, figures = timed(partial(update, left, add=site, out=f"{out}/joined"))
            print(f"| {site} joins | {figures} |", flush=True)
        never = run(domains=[target, *sites[:-1]], out=f"{scratch}/never")
        hashes = {one.result["selected_weights_sha256"] for one in (never, left)}
        print(f"As if {site} had never joined: {len(hashes) == 1}")


if __name__ == "__main__":
    main(*sys.argv[1:])
