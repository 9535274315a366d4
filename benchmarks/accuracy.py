"""Run methods over seeds and a grid of settings, and print a Markdown table.

    python benchmarks/accuracy.py --out runs/cmnist --seeds 0,1,2 data=cmnist preset=cpu
    python benchmarks/accuracy.py --out runs/tune --tune data=cmnist preset=cpu lr=0.01,0.02
    python benchmarks/accuracy.py --out runs/pacs --targets photo,cartoon+sketch data=PACS

Commas in a value make a grid. Each of `--targets` is held out in a run of its own, and `+` holds
out several at once. Runs that have finished are read, not repeated.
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

Cell = dict[str, str]
Result = dict[str, Any]


def run_once(settings: Cell, root: Path) -> Result:
    pairs = [f"{key}={value}" for key, value in sorted(({"threads": "1"} | settings).items())]
    out = root / f"{settings['method']}-{hashlib.sha256(repr(pairs).encode()).hexdigest()[:12]}"
    if not (out / "result.json").exists():
        shutil.rmtree(out, ignore_errors=True)  # what an interrupted run of this script left
        fedcausal_app.run(set=pairs, engine="inline", out=out, progress=False)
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


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE[,VALUE]")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--methods", default="fedavg,feduni")
    parser.add_argument("--seeds", default="0")
    parser.add_argument("--targets", default="")
    parser.add_argument("--tune", action="store_true", help="show source validation scores alone")
    parser.add_argument(
        "--select",
        action="store_true",
        help="for each target, keep the settings with the best source validation at the first seed",
    )
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, on one thread each")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    grid = {key: text.split(",") for key, text in (p.split("=", 1) for p in arguments.settings)}
    cells = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    targets = [name.replace("+", ",") for name in arguments.targets.split(",") if name]
    holdouts = [{"target": names} for names in targets] or [{}]
    seeds = arguments.seeds.split(",")

    with ProcessPoolExecutor(arguments.jobs) as pool:

        def start(cell: Cell, seed: str) -> Future[Result]:
            return pool.submit(run_once, cell | {"seed": seed}, arguments.out)

        def best(tried: list[tuple[Cell, Future[Result]]]) -> Cell:
            return max(tried, key=lambda pair: pair[1].result()["validation"]["accuracy"])[0]

        rows: list[list[Cell]] = []  # a row has a cell for each holdout
        for method in arguments.methods.split(","):
            options = [
                [cell | holdout | {"method": method} for holdout in holdouts] for cell in cells
            ]
            if arguments.select:
                columns = zip(*options, strict=True)
                trials = [[(cell, start(cell, seeds[0])) for cell in column] for column in columns]
                options = [[best(tried) for tried in trials]]
            rows += options

        started = [[[start(cell, seed) for cell in row] for seed in seeds] for row in rows]
        for row, by_seed in zip(rows, started, strict=True):
            results = [[future.result() for future in futures] for futures in by_seed]
            found = [scores(of_seed, arguments.tune) for of_seed in results]
            if row is rows[0]:
                print("| " + " | ".join(["", *found[0], "Seconds"]) + " |")
                print("|---" * (len(found[0]) + 2) + "|")
            shown = row if arguments.select else row[:1]
            varied = [f"{k}={'/'.join(c[k] for c in shown)}" for k in grid if len(grid[k]) > 1]
            figures = [summarise([one[name] for one in found]) for name in found[0]]
            seconds = fmean(one["seconds"] for of_seed in results for one in of_seed)
            label = " ".join([row[0]["method"], *varied])
            print("| " + " | ".join([label, *figures, f"{seconds:.0f}"]) + " |", flush=True)


if __name__ == "__main__":
    main()
