"""A run as its folder holds it, and the scores that a report gives for one run or for several."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from fedcausal_app.common.names import without_example
from fedcausal_app.errors import InputError
from fedcausal_app.evaluation import headline
from fedcausal_app.evaluation.intervals import Estimate
from fedcausal_app.evaluation.selection import selection_score
from fedcausal_app.settings.schema import REFERENCE_METHODS, Settings
from fedcausal_app.stored import migrations
from fedcausal_app.stored.files import read_json
from fedcausal_app.stored.result import RunResult, RunSite, read_result, validation_by_site
from fedcausal_app.stored.run_folder import read_config, read_rounds

Curve = tuple[Sequence[float], Sequence[float]]  # the x and the y of its points
_MOST_POINTS = 400


class Weakest(NamedTuple):
    """A site or a class, its score, and how many images the score rests on."""

    name: str
    score: float
    images: int


@dataclass(frozen=True)
class StoredRun:
    """What a run's folder holds, whether the run has finished, has failed or is going on."""

    folder: Path
    settings: Settings
    records: list[dict[str, Any]]  # the lines of rounds.jsonl
    sites: dict[str, RunSite]

    @property
    def metric(self) -> str:
        """The key of the score that its report leads with."""
        return "accuracy"

    def curve(self, value: Callable[[dict[str, Any]], float | None]) -> Curve:
        """The rounds in which `value(record)` is known, and its values. A long run's is thinned."""
        points = [
            (record["round"], y) for record in self.records if (y := value(record)) is not None
        ]
        points = points[:: max(len(points) // _MOST_POINTS, 1)]
        return [number for number, _ in points], [y for _, y in points]

    def validation_curve(self, metric: str, site: str | None = None) -> Curve:
        """A validation score by round, of one site or of the mean over sites."""

        def value(record: dict[str, Any]) -> float | None:
            log = record["sites"].get(site, {}) if site else record
            return (log.get("validation") or {}).get(metric)

        return self.curve(value)

    def weakest_sources(self) -> list[str]:
        """The sites that have validation scores, the lowest last accuracy first."""
        scores = {site: self.validation_curve("accuracy", site)[1] for site in self.sites}
        return sorted((site for site in scores if scores[site]), key=lambda site: scores[site][-1])

    def best_round(self) -> tuple[int, float] | None:
        """The round with the best validation score by `select-by` so far, and that score."""
        scored = {r["round"]: r["validation"] for r in self.records if r["validation"]}
        scores = [(n, selection_score(scored[n], self.settings.select_by)) for n in scored]
        return max(scores, key=lambda pair: pair[1], default=None)


@dataclass(frozen=True)
class FinishedRun(StoredRun):
    """A stored run that has its result."""

    result: RunResult
    analysis: dict[str, Any]  # the content of analysis.json

    @property
    def metric(self) -> str:
        return headline.leading_metric_of([self.result])

    @property
    def unseen(self) -> list[str]:
        """The tests whose images are unlike the sources'."""
        return headline.unseen_tests(self.result, self.settings.source_p)

    @property
    def headline_tests(self) -> list[str]:
        """The tests that its report leads with: the unseen ones, or else all."""
        return self.unseen or list(self.result["tests"])

    @property
    def headline_analyses(self) -> list[dict[str, Any]]:
        """The analyses of the headline tests, or of source validation if there is no test."""
        groups = [self.analysis["tests"].get(name) for name in self.headline_tests]
        by_class = filter(None, groups or [self.analysis["validation"]])
        return [] if headline.is_multi_label(self.result) else list(by_class)

    def baseline(self, other: StoredRun | None, metric: str = "") -> tuple[str, float]:
        """The name of a baseline, and its mean score on this run's headline tests.

        It is the `other` run, or else zero-shot, or else always guessing the commonest class.
        """
        names, metric = self.headline_tests, metric or self.metric
        if other:
            tests = other.result["tests"] if isinstance(other, FinishedRun) else {}
            if missing := set(names) - tests.keys():
                raise InputError(
                    f"{other.folder} has no test {min(missing)!r}. Give another --baseline."
                )
            return other.settings.method, fmean(tests[name][metric] for name in names)
        zero_shot = self.result.get("zero_shot")
        if zero_shot and set(names) <= zero_shot["tests"].keys():
            return "zero-shot", fmean(zero_shot["tests"][name][metric] for name in names)
        if headline.is_multi_label(self.result):
            return "guessing", 0.5
        tested = [headline.counts_in_test(self.result, name) for name in names]
        shares = [
            max(n) / sum(n) if metric == "accuracy" and all(n) else 1 / len(n) for n in tested
        ]
        return "the commonest class", fmean(shares)


def read_run(folder: Path) -> StoredRun:
    """The run in `folder`, as a `FinishedRun` if it is one. Raises `InputError` without one."""
    if (config := read_config(folder)) is None:
        raise InputError(
            f"There is no run in {folder}. Give a run's or a comparison's folder, "
            "or a model's with --images."
        )
    settings = Settings.from_flat(config)
    result = read_result(folder) if (folder / "result.json").exists() else None
    records = read_rounds(folder) if (folder / "rounds.jsonl").exists() else []
    if not result or result["rounds"] != settings.rounds:  # or it is being extended
        path = folder / "checkpoint" / "run.json"
        origin = read_json(path, migrations.ORIGIN_FORMAT) if path.exists() else {}
        return StoredRun(folder, settings, records, origin.get("sites", {}))
    analysis: dict[str, Any] = {"validation": None, "tests": {}}
    if (path := folder / "analysis.json").exists():
        analysis = migrations.run_analysis(read_json(path), result["tests"])
    return FinishedRun(folder, settings, records, result["sites"], result, analysis)


def read_failure(folder: Path) -> str | None:
    """Why the run in `folder` failed, in one line. `None` if it has not failed."""
    if not (path := folder / "error.txt").exists():
        return None
    line = path.read_text(encoding="utf-8", errors="replace").partition("\n")[0]
    return without_example(line) or "unknown"


def mean_estimate(runs: Sequence[FinishedRun], metric: str) -> Estimate | None:
    """The mean score on the runs' headline tests, or on source validation if they have none.

    Its bounds are the means of Wilson's bounds, which hold also for tests that share images.
    """
    estimates: list[Estimate] = []
    for run in runs:
        by_test = headline.estimates_of(run.result, metric)
        estimates += [by_test[name] for name in run.headline_tests] or by_test.values()
    return Estimate(*np.mean(estimates, axis=0).tolist()) if estimates else None


def mean_validation(runs: Sequence[FinishedRun], metric: str) -> float | None:
    """The mean of the runs' source validation scores. `None` if all of them are withheld."""
    scores = [run.result["validation"][metric] for run in runs if run.result["validation"]]
    return fmean(scores) if scores else None


def mean_analysis(runs: Sequence[FinishedRun], key: str) -> float | None:
    """The mean of one number in the runs' analyses of source validation. `None` if one lacks it."""
    values: list[Any] = [(run.analysis["validation"] or {}).get(key) for run in runs]
    return None if None in values else float(np.mean(values))


def weakest_site(runs: Sequence[FinishedRun], metric: str) -> Weakest | None:
    """The source or the test with the lowest mean score over the runs."""
    by_site = defaultdict(list)
    for run in runs:
        tests = run.result["tests"]
        for name, scores in (validation_by_site(run.result, run.records) | tests).items():
            by_site[f"test {name}" if name in tests else name].append(scores)
    sites = [
        Weakest(name, fmean(scores[metric] for scores in by_run), by_run[0]["count"])
        for name, by_run in by_site.items()
    ]
    return min(sites, key=lambda site: site.score, default=None)


def weakest_class(runs: Sequence[FinishedRun]) -> Weakest | None:
    """The class with the lowest recall over these runs' headline tests together."""
    counts, hits = Counter[str](), Counter[str]()
    for run in runs:
        for group in run.headline_analyses:
            counts.update(dict(zip(run.result["classes"], group["counts"], strict=True)))
            hits.update(dict(zip(run.result["classes"], group["hits"], strict=True)))
    classes = [Weakest(name, hits[name] / count, count) for name, count in counts.items() if count]
    return min(classes, key=lambda label: label.score, default=None)


def best_and_baselines(rows: Mapping[str, Sequence[StoredRun]]) -> list[str]:
    """From a comparison's rows, best first: the best federated row, and then its baselines.

    The baselines are the rows of `local` and `pooled`, and FedAvg's or else the runner-up.
    """
    references = [name for name in rows if rows[name][0].settings.method in REFERENCE_METHODS]
    best, *others = [name for name in rows if name not in references] or references
    rival = ["fedavg"] if "fedavg" in others else others[:1]
    return list(dict.fromkeys([best, *references, *rival]))
