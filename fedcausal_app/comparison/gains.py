"""Was federating worth it? Each row against `local` and `pooled`, with paired intervals."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from fedcausal_app.comparison.summary import Finished, RowSummary, TableSummary
from fedcausal_app.errors import InputError
from fedcausal_app.evaluation.headline import unseen_tests
from fedcausal_app.evaluation.intervals import Answers, BySeed, estimate, mean_score
from fedcausal_app.experiment.alone import folder_of, model_folders
from fedcausal_app.experiment.answers import Scored, read_answers

Gain = dict[str, Any]
ReadAnswers = Callable[[Path], dict[Scored, Answers]]  # from a run's folder to its answers
Chooser = Callable[[Finished, str], list[Scored]]  # from a run and a site to the splits to score


def add_intervals(table: TableSummary) -> None:
    """Fill in the table's `intervals` and `gains`, for the rows that have all of their runs."""
    rows = [row for row in table.rows if row.status == "done"]
    is_balanced = table.metric == "balanced_accuracy"
    read = cache(read_answers)
    for row in rows:
        try:
            if all(scored := _on_tests(row, read)):
                record = {"method": row.label, **estimate(scored, is_balanced)._asdict()}
                pooled = _reference("pooled", row, rows)
                gap = pooled and estimate(scored, is_balanced, minus=_on_tests(pooled, read))
                table.intervals.append(record | {"against_pooled": gap and gap._asdict()})
            if local := _reference("local", row, rows):
                table.gains += _gains(row, local, is_balanced, read)
        except InputError as error:
            table.warnings.append(f"{row.label} has no intervals. {error}")


def _reference(method: str, row: RowSummary, rows: list[RowSummary]) -> RowSummary | None:
    """The row of `method` for the same targets. Of several, the one most like `row`."""
    flat = row.by_seed[0][0].settings.to_flat()
    if flat["method"] in (method, "local"):
        return None
    holdouts = [run.holdout for run in row.by_seed[0]]
    candidates = []
    for other in rows:
        theirs = other.by_seed[0][0].settings.to_flat()
        has_same_targets = [run.holdout for run in other.by_seed[0]] == holdouts
        if theirs["method"] == method and theirs["data"] == flat["data"] and has_same_targets:
            candidates.append((sum(flat.get(key) == value for key, value in theirs.items()), other))
    return max(candidates, key=lambda pair: pair[0])[1] if candidates else None


def _on_tests(row: RowSummary, read: ReadAnswers) -> BySeed:
    """The row's answers at the unseen sites, or else on the sources' own tests."""
    return [
        [
            read(folder)["test", name]
            for run in runs
            for folder in model_folders(Path(run.settings.out), run.result)
            for name in unseen_tests(run.result, run.settings.source_p) or run.result["tests"]
        ]
        for runs in row.by_seed
    ]


def _gains(
    row: RowSummary, local: RowSummary, is_balanced: bool, read: ReadAnswers
) -> Iterator[Gain]:
    """For each source, what it gains on its own images and at the unseen sites."""
    for site in sorted({site for run in local.by_seed[0] for site in run.result["alone"]}):
        for images, choose in (("own", _own_images), ("unseen", _unseen_images)):
            together, alone = _paired(row, local, site, choose, read)
            if all(together):
                yield {
                    "method": row.label,
                    "site": site,
                    "images": images,
                    "alone": mean_score(alone, is_balanced),
                    "together": mean_score(together, is_balanced),
                    "gain": estimate(together, is_balanced, minus=alone)._asdict(),
                }


def _paired(
    row: RowSummary, local: RowSummary, site: str, choose: Chooser, read: ReadAnswers
) -> tuple[BySeed, BySeed]:
    """The row's answers and the site's own, from the runs in which the site was a source."""
    together, alone = [], []
    for runs, local_runs in zip(row.by_seed, local.by_seed, strict=True):
        pairs = []
        for run, by_itself in zip(runs, local_runs, strict=True):
            if site in by_itself.result["alone"]:
                joint = read(Path(run.settings.out))
                single = read(folder_of(Path(by_itself.settings.out), site))
                pairs += [
                    (joint[key], single[key]) for key in choose(by_itself, site) if key in joint
                ]
        together.append([first for first, _ in pairs])
        alone.append([second for _, second in pairs])
    return together, alone


def _unseen_images(run: Finished, site: str) -> list[Scored]:
    return [("test", name) for name in unseen_tests(run.result, run.settings.source_p)]


def _own_images(run: Finished, site: str) -> list[Scored]:
    """The test part of the site's domain, or else the site's validation images."""
    sites = run.result["sites"]
    of_domain = [name for name in run.result["tests"] if name in sites]
    of_domain = [name for name in of_domain if sites[name]["domain"] == sites[site]["domain"]]
    return [("test", name) for name in of_domain] or [("validation", site)]
