"""The top of a run's report: how the model does at the unseen sites."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import fmean

import numpy as np

from fedcausal_app.errors import InputError
from fedcausal_app.evaluation.headline import TITLES, counts_in_test, intervals_of
from fedcausal_app.evaluation.selection import SCORE_NAMES, selection_score
from fedcausal_app.evaluation.tables import describe_privacy, percent
from fedcausal_app.names import some_of
from fedcausal_app.report import omissions
from fedcausal_app.report.page import Fact
from fedcausal_app.report.stored import StoredRun
from fedcausal_app.run_folder import validation_by_site


def points(difference: float) -> str:
    return f"{100 * abs(difference):.1f} points {'lower' if difference < 0 else 'higher'}"


def facts_of(run: StoredRun, baseline: StoredRun | None) -> Iterator[Fact]:
    if not run.result:
        yield from _progress(run)
        return
    names, validation = run.unseen or list(run.tests), run.result["validation"]
    metric, intervals = run.metric, intervals_of(run.result, run.metric)
    if names:
        accuracy = fmean(run.tests[name][metric] for name in names)
        # The mean of the bounds holds also for tests that share their images.
        low, high = np.mean([intervals[name] for name in names], axis=0)
        label = TITLES[metric] + (
            " at unseen sites" if run.unseen else " on the sources' own tests"
        )
        detail = f"95% interval {percent(low)} to {percent(high)}, on {some_of(names, 3)}"
        yield Fact(label + ", adapted to them" * run.result["adapted"], percent(accuracy), detail)
        if validation:
            gap = points(accuracy - validation[metric])
            yield Fact("Source validation", percent(validation[metric]), f"the test is {gap}")
        for name, other in _baseline(run, names, baseline):
            yield Fact(
                f"Baseline: {name}", percent(other), f"this model is {points(accuracy - other)}"
            )
    elif baseline:
        raise InputError("This run has no test to set beside the baseline's. Leave out --baseline.")
    elif validation:
        low, high = intervals[None]
        detail = f"{TITLES[metric]}, about {percent(low)} to {percent(high)}"
        detail += ". No unseen site was tested"
        yield Fact("Source validation", percent(validation[metric]), detail)
    yield from weakest([run], metric)
    if privacy := run.result.get("privacy"):
        yield Fact(
            "Differential privacy", f"ε = {privacy['epsilon']:.3g}", describe_privacy(privacy)
        )


def _progress(run: StoredRun) -> Iterator[Fact]:
    done = run.records[-1]["round"] if run.records else 0
    state = "This run failed" if run.error else "This run has not finished"
    yield Fact(state, f"Round {done} of {run.settings.rounds}", "No site has tested it yet")
    if scored := [record for record in run.records if record["validation"]]:
        by = run.settings.select_by
        best = max(scored, key=lambda record: selection_score(record["validation"], by))
        score = percent(selection_score(best["validation"], by))
        yield Fact("Best source validation", score, f"{SCORE_NAMES[by]}, in round {best['round']}")


def _baseline(
    run: StoredRun, names: list[str], other: StoredRun | None
) -> Iterator[tuple[str, float]]:
    if other:
        if missing := set(names) - other.tests.keys():
            raise InputError(
                f"{other.folder} has no test {min(missing)!r}. Give another --baseline."
            )
        yield other.settings.method, fmean(other.tests[name][run.metric] for name in names)
    elif set(names) <= (tests := run.result.get("zero_shot", {}).get("tests", {})).keys():
        yield "zero-shot", fmean(tests[name][run.metric] for name in names)
    else:
        tested = [counts_in_test(run.result, name) for name in names]
        if run.metric == "accuracy":
            shares = [max(counts) / sum(counts) for counts in tested]
        else:
            shares = [1 / len(counts) for counts in tested]
        yield "the commonest class", fmean(shares)


def weakest(runs: list[StoredRun], metric: str) -> Iterator[Fact]:
    """The site and the class that these runs of one method serve worst."""
    accuracies, counts, hits = defaultdict(list), Counter[str](), Counter[str]()
    hidden = 0
    for run in runs:
        scores = validation_by_site(run.result, run.records)
        for name, one in (scores | run.tests).items():
            accuracies[f"test {name}" if name in run.tests else name].append(one)
        tested = run.analysis.get("tests", {})
        groups = [tested.get(name) for name in run.unseen or run.tests]
        for group in filter(None, groups or [run.analysis.get("validation")]):
            omission = omissions.by_class(group)
            hidden += omission.errors - omission.shown_errors
            counts.update(dict(zip(run.result["classes"], group["counts"], strict=True)))
            hits.update(dict(zip(run.result["classes"], group["hits"], strict=True)))
    if accuracies:
        means = {name: fmean(one[metric] for one in found) for name, found in accuracies.items()}
        site = min(means, key=means.__getitem__)
        yield Fact(
            "Weakest site",
            percent(means[site]),
            f"{site}, on {accuracies[site][0]['count']:,} images",
        )
    if hidden:  # a class that a site hid may be the weakest
        yield Fact(
            "Weakest class", "Withheld", f"{hidden:,} error(s) are in classes too small to show"
        )
    elif shares := {name: hits[name] / count for name, count in counts.items() if count}:
        name = min(shares, key=shares.__getitem__)
        yield Fact(
            "Weakest class", percent(shares[name]), f"{name}, of {counts[name]:,} predictions"
        )
