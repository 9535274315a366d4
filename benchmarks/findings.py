"""One multi-label run against a run for each finding: their mean AUC, and their CPU time.

    python benchmarks/findings.py LABELS.csv TARGET OUT [KEY=VALUE ...]

The separate runs come second, and so find in the cache all that they can share.
"""

import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import fedcausal_app


def timed_run(finding: str) -> tuple[dict[str, Any], float]:
    data, target, out, *pairs = sys.argv[1:]
    started = time.process_time()
    run = fedcausal_app.run(
        data=data,
        target=target,
        finding=finding,
        preset="cpu",
        engine="inline",
        report=False,
        progress=False,
        out=Path(out, finding),
        set=pairs,
    )
    return run.result["tests"][target], time.process_time() - started


if __name__ == "__main__":
    together, seconds = timed_run("all")
    low, high = together["auc_interval"]
    print(
        f"One run: {together['auc']:.1%} ({low:.1%} to {high:.1%}) in {seconds:.0f} s", flush=True
    )
    areas, total = [], 0.0
    for name, scores in together["findings"].items():
        alone, its_seconds = timed_run(name)
        areas.append(alone["auc"])
        total += its_seconds
        print(
            f"{name}: {scores['auc']:.1%}, alone {areas[-1]:.1%} in {its_seconds:.0f} s", flush=True
        )
    print(f"{len(areas)} runs: {fmean(areas):.1%} in {total:.0f} s")
