"""The sections "Scores" and "Training", from a run's result and its log of rounds."""

from collections.abc import Mapping
from itertools import islice

from fedcausal_app.common.names import name_key, spellings
from fedcausal_app.evaluation.headline import TITLES, estimates_of
from fedcausal_app.evaluation.runs import Curve, StoredRun
from fedcausal_app.evaluation.selection import SCORE_NAMES
from fedcausal_app.evaluation.tables import score_grid, scores_alone, scores_of
from fedcausal_app.report import charts
from fedcausal_app.report.page import Section, Table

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


def against_p(tests: Mapping[str, float]) -> Curve:
    """The scores of the tests that are named like `p=0.3`, as a curve over p."""
    found = sorted((float(name[2:]), one) for name, one in tests.items() if name.startswith("p="))
    return [p for p, _ in found], [one for _, one in found]


def scores_section(run: StoredRun) -> Section:
    """A table of every test's scores, and a chart of the leading one."""
    section = Section("Scores")
    if not (rows := scores_of(run.result) if run.result else []):
        return section
    grid = score_grid([*rows, *scores_alone(run.result)], _COLUMNS, [run.metric])
    section.tables.append(Table("Every test", grid))

    if run.tests and run.tests.keys().isdisjoint(run.sites):  # a coloured benchmark
        series = {}
        for key, text in (("accuracy", "All images"), ("worst_accuracy", "Worst site's classes")):
            series[text] = against_p({n: test[key] for n, test in run.tests.items() if key in test})
        section.charts.append(charts.lines("Accuracy against p", P_HOW, series, "p", "Accuracy"))
    elif run.tests:
        estimates = estimates_of(run.result, run.metric).values()
        shown = {name: one for (name, _), one in zip(rows[:_MOST_BARS], estimates, strict=False)}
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
    sources = {n: one["counts"]["train"] for n, one in run.sites.items() if one["role"] == "source"}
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
    classes = spellings(name for one in sources.values() for name in one)
    how = "Training images, shaded by their share at the site. Rows that differ mean label skew."
    how += charts.cut_note(_MOST_CELLS, len(sources), "sites")
    how += charts.cut_note(_MOST_CELLS, len(classes), "classes")
    sites = list(sources)[:_MOST_CELLS]
    classes = dict(islice(classes.items(), _MOST_CELLS))
    keyed = [{name_key(name): count for name, count in sources[site].items()} for site in sites]
    counts = [[one.get(key, 0) for key in classes] for one in keyed]
    return charts.heatmap("Class counts by site", how, sites, list(classes.values()), counts, True)
