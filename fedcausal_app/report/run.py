"""What a report says of one run: the facts at its top, and the sections "Scores" and "Training"."""

from collections.abc import Mapping
from itertools import islice

from fedcausal_app.common.names import counted, name_key, some_of, spellings, unit_of
from fedcausal_app.diagnostics.predictions import (
    hidden_errors,
)
from fedcausal_app.errors import InputError
from fedcausal_app.evaluation.forecast import BASIS, describe_range
from fedcausal_app.evaluation.headline import TITLES, estimates_of
from fedcausal_app.evaluation.intervals import Estimate
from fedcausal_app.evaluation.runs import (
    Curve,
    FinishedRun,
    StoredRun,
    mean_estimate,
    mean_validation,
    weakest_class,
    weakest_site,
)
from fedcausal_app.evaluation.selection import SCORE_NAMES
from fedcausal_app.evaluation.tables import (
    describe_privacy,
    percent,
    score_grid,
    scores_alone,
    scores_of,
)
from fedcausal_app.report import charts
from fedcausal_app.report.page import Fact, PageTable, Section

_METRICS = TITLES | {"macro_f1": "Macro-F1"}
_COLUMNS = _METRICS | {
    "auc": "AUC",
    "worst_accuracy": "Worst",
    "accuracy_with_copies": "With copies",
}
_MOST_LINES, _MOST_BARS, _MOST_CELLS = 10, 25, 100
P_HOW = (
    "p is how often the shortcut agrees with the label. A model that ignores it has a flat line."
)


def fact_to_compare(label: str, score: float, subject: str, its_score: float) -> Fact:
    """A tile for `score`, which says how much higher or lower `subject` scores."""
    direction = "lower" if its_score < score else "higher"
    gap = f"{100 * abs(its_score - score):.1f} percentage points {direction}"
    return Fact(label, percent(score), f"{subject} scores {gap} than this")


def describe_interval(estimate: Estimate) -> str:
    """Text such as "95% interval 71.0% to 80.2%"."""
    return f"95% interval {percent(estimate.low)} to {percent(estimate.high)}"


def facts_of(run: FinishedRun, baseline: StoredRun | None) -> list[Fact]:
    """A run's facts, the most important first."""
    if baseline and not run.result["tests"]:
        raise InputError("This run has no test to set beside the baseline's. Leave out --baseline.")
    facts = []
    title = TITLES[run.metric]
    mean = mean_estimate([run], run.metric)
    if mean and run.result["tests"]:
        label = f"{title} at unseen sites" if run.unseen else f"{title} on the sources' own tests"
        if run.result["adapted"]:
            label += ", adapted to them"
        detail = f"{describe_interval(mean)}, on {some_of(run.headline_tests, 3)}"
        facts.append(Fact(label, percent(mean.value), detail))
        if (score := mean_validation([run], run.metric)) is not None:
            subject = "In the test, the model"
            facts.append(fact_to_compare("Source validation", score, subject, mean.value))
        name, score = run.baseline(baseline)
        facts.append(fact_to_compare(f"Baseline: {name}", score, "The model", mean.value))
    elif mean:
        detail = f"{title}, about {percent(mean.low)} to {percent(mean.high)}"
        detail += ". No unseen site was tested"
        facts.append(Fact("Source validation", percent(mean.value), detail))
    if forecast := run.result["forecast"]:
        detail = f"{SCORE_NAMES[forecast['by']]}: {BASIS}"
        facts.append(Fact("Forecast for a new site", describe_range(forecast), detail))
    return facts + weakest_facts([run], run.metric) + privacy_facts(run)


def privacy_facts(run: FinishedRun) -> list[Fact]:
    """The run's guarantee, if it has one."""
    if not (privacy := run.result["privacy"]):
        return []
    return [
        Fact("Differential privacy", f"ε = {privacy['epsilon']:.3g}", describe_privacy(privacy))
    ]


def progress_facts(run: StoredRun, has_failed: bool) -> list[Fact]:
    """How far an unfinished run has come."""
    done = run.records[-1]["round"] if run.records else 0
    state = "This run failed" if has_failed else "This run has not finished"
    facts = [Fact(state, f"Round {done} of {run.settings.rounds}", "No site has tested it yet")]
    if best := run.best_round():
        number, score = best
        detail = f"{SCORE_NAMES[run.settings.select_by]}, in round {number}"
        facts.append(Fact("Best source validation", percent(score), detail))
    return facts


def weakest_facts(runs: list[FinishedRun], metric: str) -> list[Fact]:
    """The site and the class on which these runs of one method score lowest."""
    facts, unit = [], unit_of(runs[0].result["task"])
    if site := weakest_site(runs, metric):
        detail = f"{site.name}, on {counted(site.images, unit)}"
        facts.append(Fact("Weakest site", percent(site.score), detail))
    if hidden := hidden_errors(runs):  # a class that a site hid may be the weakest
        detail = f"Classes too small to show hold {counted(hidden, 'error')}"
        facts.append(Fact("Weakest class", "Withheld", detail))
    elif label := weakest_class(runs):
        detail = f"{label.name}, over {label.images:,} predictions on its {unit}s"
        facts.append(Fact("Weakest class", percent(label.score), detail))
    return facts


def against_p(tests: Mapping[str, float]) -> Curve:
    """The scores of the tests that are named like `p=0.3`, as a curve over p."""
    points = sorted((float(name[2:]), tests[name]) for name in tests if name.startswith("p="))
    return [p for p, _ in points], [score for _, score in points]


def scores_section(run: FinishedRun) -> Section:
    """A table of every test's scores, and a chart of the leading one."""
    section, tests = Section("Scores"), run.result["tests"]
    if not (rows := scores_of(run.result)):
        return section
    grid = score_grid(
        [*rows, *scores_alone(run.result)], run.metric, headings=_COLUMNS, task=run.result["task"]
    )
    section.tables.append(PageTable("Every test", grid))

    if tests and tests.keys().isdisjoint(run.sites):  # a coloured benchmark
        series = {}
        for key, text in (("accuracy", "All images"), ("worst_accuracy", "Worst site's classes")):
            series[text] = against_p({n: test[key] for n, test in tests.items() if key in test})
        section.charts.append(charts.lines("Accuracy against p", P_HOW, series, "p", "Accuracy"))
    elif tests:
        estimates = estimates_of(run.result, run.metric).values()
        shown = dict(zip(dict(rows[:_MOST_BARS]), estimates, strict=False))
        how = "Whiskers are 95% intervals. They allow for the sample of images, not for the seed."
        how += charts.cut_note(_MOST_BARS, len(rows), "tests")
        title = TITLES[run.metric]
        section.charts.append(charts.whiskers(f"{title} by test", how, shown, title, title))
    return section


def training_section(run: StoredRun) -> Section:
    """Validation scores, time and traffic by round, and the sources' class counts."""
    if not run.records:
        return Section("Training")
    figures = _validation_charts(run) if run.validation_curve("accuracy")[0] else []
    sources = {n: s["counts"]["train"] for n, s in run.sites.items() if s["role"] == "source"}
    if any(count for counts in sources.values() for count in counts.values()):
        figures.append(_class_counts(sources))
    seconds = {"Seconds": run.curve(lambda record: record["seconds"])}
    how = "A round lasts as long as its slowest site. In a peak, a site was late or loading data."
    figures.append(charts.lines("Seconds by round", how, seconds, "Round", "Seconds", ""))
    traffic = {
        "to the sites": run.curve(lambda record: record["bytes"]["down"] / 1e6),
        "from the sites": run.curve(lambda record: record["bytes"]["up"] / 1e6),
    }
    how = "The traffic of all sites together. It dips when a site is absent."
    figures.append(charts.lines("Megabytes by round", how, traffic, "Round", "MB", ""))
    return Section("Training", figures)


def _validation_charts(run: StoredRun) -> list[charts.Chart]:
    sites = run.weakest_sources()
    kept = f"The round with the highest {SCORE_NAMES[run.settings.select_by]} is kept."
    hows = {
        "accuracy": f"Measured on each source's validation images. {kept}",
        "balanced_accuracy": "Each class counts once. If it is below accuracy, rare ones do worse.",
        "macro_f1": "It falls when a class is missed, and when a class is predicted too often.",
    }
    figures = []
    for key in dict.fromkeys([run.metric, *_METRICS]):
        series = {"mean of the sites": run.validation_curve(key)}
        series |= {site: run.validation_curve(key, site) for site in sorted(sites[:_MOST_LINES])}
        how = hows[key] + charts.cut_note(_MOST_LINES, len(sites), "sites, the weakest,")
        title = _METRICS[key]
        figures.append(charts.lines(f"{title} by round and site", how, series, "Round", title))
    return figures


def _class_counts(sources: Mapping[str, Mapping[str, int]]) -> charts.Chart:
    classes = spellings(name for site in sources.values() for name in site)
    how = "Training images, shaded by their share at the site. Rows that differ mean label skew."
    how += charts.cut_note(_MOST_CELLS, len(sources), "sites")
    how += charts.cut_note(_MOST_CELLS, len(classes), "classes")
    sites = list(sources)[:_MOST_CELLS]
    classes = dict(islice(classes.items(), _MOST_CELLS))
    keyed = [{name_key(name): count for name, count in sources[site].items()} for site in sites]
    counts = [[site.get(key, 0) for key in classes] for site in keyed]
    return charts.heatmap("Class counts by site", how, sites, list(classes.values()), counts, True)
