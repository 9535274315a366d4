"""Was federating worth it? Each row against `local` and `pooled`, with paired intervals."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from fedcausal_app.comparison.summary import Finished, RowSummary, TableSummary
from fedcausal_app.errors import InputError
from fedcausal_app.evaluation.headline import unseen_tests
from fedcausal_app.evaluation.resampling import BySeed, estimate, mean_score
from fedcausal_app.experiment.alone import folder_of, model_folders
from fedcausal_app.experiment.answers import Scored, read_answers

Record = dict[str, Any]


def add_intervals(table: TableSummary) -> None:
    """Fill in the table's `intervals` and `gains`, for the rows that have all of their runs."""
    rows = [row for row in table.rows if row.status == "done"]
    intervals = _Intervals(is_balanced=table.metric == "balanced_accuracy")
    for row in rows:
        try:
            table.intervals += intervals.at_unseen_sites(row, _reference("pooled", row, rows))
            if local := _reference("local", row, rows):
                table.gains += intervals.against_alone(row, local)
        except InputError as error:
            table.warnings.append(f"{row.label} has no intervals. {error}")


def _reference(method: str, row: RowSummary, rows: list[RowSummary]) -> RowSummary | None:
    """The row of `method` for the same targets. Of several, the one most like `row`."""
    own = row.by_seed[0][0].settings.to_flat()
    if own["method"] in (method, "local"):
        return None
    holdouts = [run.holdout for run in row.by_seed[0]]
    found = []
    for other in rows:
        theirs = other.by_seed[0][0].settings.to_flat()
        has_same_targets = [run.holdout for run in other.by_seed[0]] == holdouts
        if theirs["method"] == method and theirs["data"] == own["data"] and has_same_targets:
            found.append((sum(own.get(key) == value for key, value in theirs.items()), other))
    return max(found, key=lambda pair: pair[0])[1] if found else None


class _Intervals:
    """Makes the records of intervals and gains. It reads each run's answers once."""

    def __init__(self, is_balanced: bool) -> None:
        self._is_balanced = is_balanced
        self._answers = cache(read_answers)

    def at_unseen_sites(self, row: RowSummary, pooled: RowSummary | None) -> Iterator[Record]:
        """The row's mean at the unseen sites, or else on the sources' own tests."""
        scored = self._on_tests(row)
        if all(scored):
            record = {"method": row.label, **estimate(scored, self._is_balanced)._asdict()}
            gap = pooled and estimate(scored, self._is_balanced, minus=self._on_tests(pooled))
            yield record | {"against_pooled": gap and gap._asdict()}

    def against_alone(self, row: RowSummary, local: RowSummary) -> Iterator[Record]:
        """For each source, what it gains on its own images and at the unseen sites."""
        sites = sorted({site for run in local.by_seed[0] for site in run.result["alone"]})
        for site in sites:
            for images, choose in (("own", _own_images), ("unseen", _unseen_images)):
                together, alone = self._paired(row, local, site, choose)
                if not all(together):
                    continue
                yield {
                    "method": row.label,
                    "site": site,
                    "images": images,
                    "alone": mean_score(alone, self._is_balanced),
                    "together": mean_score(together, self._is_balanced),
                    "gain": estimate(together, self._is_balanced, minus=alone)._asdict(),
                }

    def _paired(
        self,
        row: RowSummary,
        local: RowSummary,
        site: str,
        choose: Callable[[Finished, str], list[Scored]],
    ) -> tuple[BySeed, BySeed]:
        """The row's answers and the site's own, from the runs in which the site was a source."""
        together, alone = [], []
        for runs, local_runs in zip(row.by_seed, local.by_seed, strict=True):
            pairs = []
            for run, by_itself in zip(runs, local_runs, strict=True):
                if site in by_itself.result["alone"]:
                    joint = self._answers(Path(run.settings.out))
                    own = self._answers(folder_of(Path(by_itself.settings.out), site))
                    pairs += [(joint[k], own[k]) for k in choose(by_itself, site) if k in joint]
            together.append([first for first, _ in pairs])
            alone.append([second for _, second in pairs])
        return together, alone

    def _on_tests(self, row: RowSummary) -> BySeed:
        return [
            [
                self._answers(folder)["test", name]
                for run in runs
                for folder in model_folders(Path(run.settings.out), run.result)
                for name in unseen_tests(run.result, run.settings.source_p) or run.result["tests"]
            ]
            for runs in row.by_seed
        ]


def _unseen_images(run: Finished, site: str) -> list[Scored]:
    return [("test", name) for name in unseen_tests(run.result, run.settings.source_p)]


def _own_images(run: Finished, site: str) -> list[Scored]:
    """The test part of the site's domain, or else the site's validation images."""
    sites = run.result["sites"]
    own = [name for name in run.result["tests"] if name in sites]
    own = [name for name in own if sites[name]["domain"] == sites[site]["domain"]]
    return [("test", name) for name in own] or [("validation", site)]
