"""The sections that a run's result and its log of rounds give."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from typing import Any

from fedcausal_app.evaluation.headline import intervals_of
from fedcausal_app.evaluation.selection import SCORE_NAMES
from fedcausal_app.evaluation.tables import percent, scores_alone, scores_of
from fedcausal_app.names import name_key, spellings
from fedcausal_app.report import charts
from fedcausal_app.report.page import Section, Table
from fedcausal_app.report.stored import StoredRun

Record = Mapping[str, Any]
METRICS = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy", "macro_f1": "Macro-F1"}
_MOST_LINES, _MOST_BARS, _MOST_CELLS, _MOST_POINTS = 10, 25, 100, 400
P_HOW = "p is how often the shortcut agrees with the label. A flat line means that it is ignored."


def by_round(
    records: list[Any], value: Callable[[Record], float | None]
) -> tuple[list[float], list[float]]:
    found = [(record["round"], one) for record in records if (one := value(record)) is not None]
    found = found[:: max(len(found) // _MOST_POINTS, 1)]
    return [number for number, _ in found], [one for _, one in found]


def against_p(tests: Mapping[str, float]) -> tuple[list[float], list[float]]:
    found = sorted((float(name[2:]), one) for name, one in tests.items() if name.startswith("p="))
    return [p for p, _ in found], [one for _, one in found]


def scores_section(run: StoredRun) -> Section:
    section = Section("Scores")
    if not (rows := scores_of(run.result) if run.result else []):
        return section
    lead = {run.metric: METRICS[run.metric]}
    columns = (
        lead
        | METRICS
        | {
            "auc": "AUC",
            "worst_accuracy": "Worst",
            "novel_accuracy": "Without copies",
        }
    )
    columns = {key: text for key, text in columns.items() if any(key in one for _, one in rows)}
    lines = [
        [name, *(percent(one.get(key)) for key in columns), f"{one['count']:,}"]
        for name, one in rows + scores_alone(run.result)
    ]
    section.tables.append(Table("Every test", [["", *columns.values(), "Images"], *lines]))

    if run.tests and run.tests.keys().isdisjoint(run.sites):
        series = {
            text: against_p({name: test[key] for name, test in run.tests.items() if key in test})
            for key, text in (
                ("accuracy", "All images"),
                ("worst_accuracy", "Worst site's classes"),
            )
        }
        section.charts.append(charts.lines("Accuracy against p", P_HOW, series, "p", "Accuracy"))
    elif run.tests:
        shown = dict(rows[:_MOST_BARS])
        spans = dict(zip(shown, intervals_of(run.result, run.metric).values(), strict=False))
        how = "Whiskers are 95% intervals. They cover the choice of images, and not the seed."
        how += charts.cut_note(_MOST_BARS, len(rows), "tests")
        title = METRICS[run.metric]
        values = {name: {title: one[run.metric]} for name, one in shown.items()}
        section.charts.append(charts.bars(f"{title} by test", how, values, title, spans=spans))
    return section


def training_section(run: StoredRun) -> Section:
    section, records = Section("Training"), run.records
    if not records:
        return section

    def score(key: str, site: str | None) -> tuple[list[float], list[float]]:
        def value(record: Record) -> float | None:
            scores = (record["sites"].get(site, {}) if site else record).get("validation")
            return scores.get(key) if scores else None

        return by_round(records, value)

    scored = [site for site in run.sites if score("accuracy", site)[0]]
    weakest = sorted(scored, key=lambda site: score("accuracy", site)[1][-1])[:_MOST_LINES]
    kept = f"The round with the highest {SCORE_NAMES[run.settings.select_by]} is kept."
    for key, text in ({run.metric: ""} | METRICS).items() if score("accuracy", None)[0] else ():
        series = {"mean of the sites": score(key, None)} | {
            s: score(key, s) for s in sorted(weakest)
        }
        how = {
            "accuracy": f"On each source's validation images. {kept}",
            "balanced_accuracy": "Each class counts once. Below accuracy, rare classes lose out.",
            "macro_f1": "It falls when a class is missed, and when it is claimed too often.",
        }[key] + charts.cut_note(_MOST_LINES, len(scored), "sites, the weakest,")
        section.charts.append(charts.lines(f"{text} by round and site", how, series, "Round", text))

    sources = {
        name: one["counts"]["train"] for name, one in run.sites.items() if one["role"] == "source"
    }
    if any(count for counts in sources.values() for count in counts.values()):
        section.charts.append(_class_counts(sources))
    seconds = {"Seconds": by_round(records, lambda record: record["seconds"])}
    how = "A round lasts as long as its slowest site. A peak is a wait, or a site that loads."
    section.charts.append(charts.lines("Seconds by round", how, seconds, "Round", "Seconds", ""))
    traffic = {
        text: by_round(records, partial(_megabytes, way))
        for way, text in (("down", "to the sites"), ("up", "from the sites"))
    }
    how = "For all sites together. A dip is a site that was absent."
    section.charts.append(charts.lines("Megabytes by round", how, traffic, "Round", "MB", ""))
    return section


def _megabytes(way: str, record: Record) -> float:
    return float(record["bytes"][way] / 1e6)


def _class_counts(sources: Mapping[str, Mapping[str, int]]) -> charts.Chart:
    classes = spellings(name for one in sources.values() for name in one)
    cuts = (
        charts.cut_note(_MOST_CELLS, len(of), what)
        for of, what in ((sources, "sites"), (classes, "classes"))
    )
    note, sources, classes = (
        "".join(cuts),
        dict(islice(sources.items(), _MOST_CELLS)),
        dict(islice(classes.items(), _MOST_CELLS)),
    )
    keyed = [{name_key(name): count for name, count in one.items()} for one in sources.values()]
    counts = [[one.get(key, 0) for key in classes] for one in keyed]
    how = (
        "Training images, shaded by their share of the site's. Unlike rows mean label skew." + note
    )
    return charts.heatmap(
        "Class counts by site", how, list(sources), list(classes.values()), counts, True
    )
