"""Run methods over seeds and a grid of settings, and print a Markdown table.

    python benchmarks/accuracy.py --out runs/cmnist --seeds 0,1,2 data=cmnist preset=cpu
    python benchmarks/accuracy.py --out runs/tune --tune data=cmnist preset=cpu lr=0.01,0.02

Commas in a value make a grid. `--tune` shows source validation scores alone, so that no test score
can steer the choice. Runs that have finished are read, not repeated.
"""

import argparse
import itertools
import re
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import fedcausal_app
from fedcausal_app.storage import read_json

Result = dict[str, Any]


def run_once(settings: dict[str, str], root: Path) -> Result:
    out = root / re.sub(r"[^\w.=,-]", "_", ",".join(f"{k}={v}" for k, v in settings.items()))
    if not (out / "result.json").exists():
        shutil.rmtree(out, ignore_errors=True)  # what an interrupted run of this script left
        pairs = [f"{key}={value}" for key, value in settings.items()]
        fedcausal_app.run(set=pairs, engine="inline", threads=1, out=out, progress=False)
    return read_json(out / "result.json")


def scores(result: Result, tune: bool) -> dict[str, float]:
    found = {"Validation": result["validation"]["accuracy"]}
    if tune and "minority_accuracy" in result["validation"]:
        found["Validation, minority"] = result["validation"]["minority_accuracy"]
    for name, test in {} if tune else result["tests"].items():
        if not name.startswith("p=") or name in ("p=0.0", "p=0.5", "p=0.9"):
            found[name] = test["accuracy"]
        if name == "p=0.0":
            found["p=0.0, worst"] = test["worst_accuracy"]
    return found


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
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, on one thread each")
    arguments = parser.parse_args()

    pairs = (pair.split("=", 1) for pair in [f"method={arguments.methods}", *arguments.settings])
    grid = {key: values.split(",") for key, values in pairs}
    cells = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    with ProcessPoolExecutor(arguments.jobs) as pool:
        rows = [
            [
                pool.submit(run_once, cell | {"seed": seed}, arguments.out)
                for seed in arguments.seeds.split(",")
            ]
            for cell in cells
        ]
        for cell, futures in zip(cells, rows, strict=True):
            results = [future.result() for future in futures]
            found = [scores(result, arguments.tune) for result in results]
            if cell is cells[0]:
                print("| " + " | ".join(["", *found[0], "Seconds"]) + " |")
                print("|---" * (len(found[0]) + 2) + "|")
            varied = [f"{k}={v}" for k, v in cell.items() if k != "method" and len(grid[k]) > 1]
            label = " ".join([cell["method"], *varied])
            columns = [summarise([one[name] for one in found]) for name in found[0]]
            seconds = f"{fmean(result['seconds'] for result in results):.0f}"
            print("| " + " | ".join([label, *columns, seconds]) + " |", flush=True)


if __name__ == "__main__":
    main()
