"""Balanced accuracy by set, and each row's gain over the first, with an interval over sites.

    python benchmarks/paired.py 'fedavg=runs/new-site/runs/fedavg-*' 'ours=runs/new-site/runs/fedc*'

A row is NAME=PATTERN, for the folders of runs that each held out one site.
"""

import sys
from collections import defaultdict
from collections.abc import Mapping
from glob import glob
from pathlib import Path
from statistics import mean

from scipy.stats import ttest_rel

from fedcausal_app.stored.result import read_result

Scores = Mapping[tuple[str, str], float]  # in percent, by set and site


def print_table(rows: Mapping[str, Scores]) -> None:
    first = next(iter(rows.values()))
    sets = list(dict.fromkeys(name for scores in rows.values() for name, _ in scores))
    print("|", " | ".join(["", *sets, "Mean", "Gain, 95% interval"]), "|")
    for label, scores in rows.items():
        by_set = defaultdict(list)
        for (name, _), score in scores.items():
            by_set[name].append(score)
        cells = [f"{mean(by_set[name]):.1f}" if name in by_set else "" for name in sets]
        overall = mean(map(mean, by_set.values()))
        print("|", " | ".join([label, *cells, f"{overall:.1f}", gain(scores, first)]), "|")


def gain(scores: Scores, base: Scores) -> str:
    """The mean difference over the sites that both have, with Student's interval."""
    both = sorted(scores.keys() & base.keys())
    if scores is base or len(both) < 2:
        return ""
    test = ttest_rel([scores[site] for site in both], [base[site] for site in both])
    low, high = test.confidence_interval()
    return f"{(low + high) / 2:+.1f} ({low:+.1f} to {high:+.1f}, {len(both)} sites)"


def scores_of(pattern: str) -> Scores:
    results = [read_result(Path(path).parent) for path in sorted(glob(f"{pattern}/result.json"))]
    if not results:
        sys.exit(f"No finished run matches {pattern}.")
    return {
        (Path(result["data"]).stem, site): 100 * test["balanced_accuracy"]
        for result in results
        for site, test in result["tests"].items()
    }


if __name__ == "__main__":
    named = (argument.partition("=") for argument in sys.argv[1:])
    print_table({name: scores_of(pattern) for name, _, pattern in named})
