"""Run methods over seeds and a grid of settings, and print a Markdown table.

    python benchmarks/accuracy.py --out runs/cmnist --seeds 0,1,2 data=cmnist preset=cpu
    python benchmarks/accuracy.py --out runs/tune --tune data=cmnist preset=cpu lr=0.01,0.02
    python benchmarks/accuracy.py --out runs/pacs --targets photo,cartoon+sketch data=PACS

Commas in a value make a grid. Each of `--targets` is held out in a run of its own, and `+` holds
out several at once. `--tune` shows source scores alone, so that no test score can steer the choice.
Runs that have finished are read, not repeated.
"""

import argparse
import hashlib
import itertools
import shutil
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import fedcausal_app
from fedcausal_app.storage import read_json

Result = dict[str, Any]


def run_once(settings: dict[str, str], root: Path) -> Result:
    pairs = [f"{key}={value}" for key, value in sorted(settings.items())]
    out = root / f"{settings['method']}-{hashlib.sha256(repr(pairs).encode()).hexdigest()[:12]}"
    if not (out / "result.json").exists():
        shutil.rmtree(out, ignore_errors=True)  # what an interrupted run of this script left
        fedcausal_app.run(set=pairs, engine="inline", threads=1, out=out, progress=False)
    return read_json(out / "result.json")


def scores(results: list[Result], tune: bool) -> dict[str, float]:
    """One seed's columns, from its run for each target."""
    validations = [result["validation"] for result in results]
    found = {"Validation": fmean(one["accuracy"] for one in validations)}
    if tune:
        if "minority_accuracy" in validations[0]:
            found["Validation, minority"] = fmean(one["minority_accuracy"] for one in validations)
        return found
    tests = []
    for result in results:
        for name, test in result["tests"].items():
            together = "+".join(result["tests"])
            if not name.startswith("p="):
                found[name if name == together else f"{name} ({together})"] = test["accuracy"]
                tests.append(test["accuracy"])
            elif name in ("p=0.0", "p=0.5", "p=0.9"):
                found[name] = test["accuracy"]
            if name == "p=0.0":
                found["p=0.0, worst"] = test["worst_accuracy"]
    return found | ({"Mean": fmean(tests)} if len(tests) > 1 else {})


def summarise(fractions: list[float]) -> str:
    spread = f" ± {100 * stdev(fractions):.1f}" if len(fractions) > 1 else ""
    return f"{100 * fmean(fractions):.1f}{spread}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE[,VALUE]")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--methods", default="fedavg,feduni")
    parser.add_argument("--seeds", default="0")
    parser.add_argument("--targets", default="")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, on one thread each")
    arguments = parser.parse_args()

    pairs = (pair.split("=", 1) for pair in [f"method={arguments.methods}", *arguments.settings])
    grid = {key: values.split(",") for key, values in pairs}
    cells = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    targets = [name.replace("+", ",") for name in arguments.targets.split(",") if name]
    holdouts = [{"target": names} for names in targets] or [{}]
    with ProcessPoolExecutor(arguments.jobs) as pool:

        def start(cell: dict[str, str], seed: str) -> list[Future[Result]]:
            runs = (cell | holdout | {"seed": seed} for holdout in holdouts)
            return [pool.submit(run_once, settings, arguments.out) for settings in runs]

        rows = [[start(cell, seed) for seed in arguments.seeds.split(",")] for cell in cells]
        for cell, seeds in zip(cells, rows, strict=True):
            results = [[future.result() for future in futures] for futures in seeds]
            found = [scores(of_seed, arguments.tune) for of_seed in results]
            if cell is cells[0]:
                print("| " + " | ".join(["", *found[0], "Seconds"]) + " |")
                print("|---" * (len(found[0]) + 2) + "|")
            varied = [f"{k}={v}" for k, v in cell.items() if k != "method" and len(grid[k]) > 1]
            label = " ".join([cell["method"], *varied])
            columns = [summarise([one[name] for one in found]) for name in found[0]]
            seconds = f"{fmean(one['seconds'] for of_seed in results for one in of_seed):.0f}"
            print("| " + " | ".join([label, *columns, seconds]) + " |", flush=True)


if __name__ == "__main__":
    main()
