"""What a report says of a multi-label model: which findings carry over to a new site."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from fedcausal_app.common.names import counted, some_of
from fedcausal_app.diagnostics.predictions import roc_curves_by_area
from fedcausal_app.evaluation.intervals import Estimate
from fedcausal_app.evaluation.metrics import Metrics
from fedcausal_app.evaluation.runs import FinishedRun, StoredRun
from fedcausal_app.evaluation.tables import FINDINGS_METRICS, findings_grid, percent
from fedcausal_app.report import charts
from fedcausal_app.report.page import Fact, PageTable, Section, Verdict
from fedcausal_app.report.run import fact_to_compare, privacy_facts

_MOST_TESTS, _MOST_CURVES, _MOST_BARS = 3, 10, 30
_LARGE_DROP = 0.1  # of AUC, from the sources to a new site


def _estimate(scores: Metrics, key: str) -> Estimate:
    return Estimate(scores[key], *scores[f"{key}_interval"])


def ranking_facts(scores: Metrics, where: str) -> list[Fact]:
    """The mean AUC and average precision of one test, and its weakest finding."""
    facts = []
    for key in ("auc", "average_precision") if scores.get("findings") else ():
        value, low, high = _estimate(scores, key)
        detail = f"95% interval {percent(low)} to {percent(high)}"
        facts.append(Fact(f"{FINDINGS_METRICS[key]} {where}", percent(value), detail))
    if findings := scores.get("findings"):
        name = min(findings, key=lambda name: findings[name]["auc"])
        facts.append(Fact("Weakest finding", percent(findings[name]["auc"]), f"AUC of {name}"))
    return facts


def weakest_test(run: FinishedRun) -> str | None:
    """Of the headline tests that have scores by finding, that with the lowest mean AUC."""
    tests = run.result["tests"]
    scored = [name for name in run.headline_tests if tests[name].get("findings")]
    return min(scored, key=lambda name: tests[name]["auc"], default=None)


def facts_of(run: FinishedRun, baseline: StoredRun | None) -> list[Fact]:
    """A run's facts, the most important first."""
    name, validation = weakest_test(run), run.result["validation"] or {}
    facts = ranking_facts(run.result["tests"][name], f"at {name}") if name else []
    if "auc" in validation:
        facts.append(Fact("Source validation", percent(validation["auc"]), "Mean AUC"))
    if name and baseline:
        other, score = run.baseline(baseline, "auc")
        mean = fmean(run.result["tests"][test]["auc"] for test in run.headline_tests)
        facts.append(fact_to_compare(f"Baseline: {other}", score, "The model", mean))
    return facts + privacy_facts(run)


def describe_findings(
    where: str, test: Metrics, validation: Metrics | None = None
) -> Iterator[str]:
    """Which findings the model tells at a site, and which it has lost on the way there."""
    found, before = test.get("findings", {}), (validation or {}).get("findings", {})
    unproven = [name for name in found if found[name]["auc_interval"][0] <= 0.5]
    fallen = [
        name
        for name in found.keys() & before.keys() - set(unproven)
        if before[name]["auc"]
        > max(found[name]["auc"] + _LARGE_DROP, found[name]["auc_interval"][1])
    ]
    count = len(found) - len(unproven)
    yield f"{where}, the model beats guessing on {count} of {counted(len(found), 'finding')}."
    if unproven:
        yield f"It may only guess at {some_of(unproven)}."
    if fallen:
        yield f"On {some_of(fallen)}, its AUC is over 10 points below that at the sources."


def verdict_of(run: FinishedRun) -> Verdict:
    """It speaks of the weakest test."""
    if not (name := weakest_test(run)):
        text = "No site has tested this model's findings, and it may do far worse at a new one."
        why = "Score it on labelled images of a new site:"
        return Verdict([text], why, "fedcausal evaluate RUN LABELS")
    where = f"At {name}, which took no part" if name in run.unseen else f"In the test {name}"
    return Verdict(
        list(describe_findings(where, run.result["tests"][name], run.result["validation"])),
        "Before a new site uses the model, set each finding's threshold on that site's labels:",
        "fedcausal calibrate RUN LABELS --sensitivity 0.8 --out site-model",
    )


def findings_section(
    tests: Mapping[str, Metrics],
    analyses: Mapping[str, Metrics],
    classes: Sequence[str],
    validation: Metrics | None = None,
) -> Section:
    """Each finding's scores and ROC curve, in the weakest few tests."""
    scored = sorted((n for n in tests if tests[n].get("findings")), key=lambda n: tests[n]["auc"])
    section = Section("Findings", note=charts.cut_note(_MOST_TESTS, len(scored), "tests").strip())
    for name in scored[:_MOST_TESTS]:
        found = tests[name]["findings"]
        grid = findings_grid(tests[name], validation)
        section.tables.append(PageTable(f"{name}, with 95% intervals", grid))
        weakest = sorted(found, key=lambda finding: found[finding]["auc"])[:_MOST_BARS]
        how = "Guessing has 50%. Whiskers are 95% intervals."
        how += charts.cut_note(_MOST_BARS, len(found), "findings, the weakest,")
        areas = {finding: _estimate(found[finding], "auc") for finding in weakest}
        section.charts.append(charts.whiskers(f"AUC by finding, {name}", how, areas, "AUC", "AUC"))
        if name in analyses and (curves := roc_curves_by_area(analyses[name], classes)):
            how = "A curve nearer the top left corner is better."
            how += charts.cut_note(_MOST_CURVES, len(curves), "findings, the weakest,")
            shown, axes = dict(curves[:_MOST_CURVES]), ("False positives", "True positives")
            section.charts.append(
                charts.lines(f"ROC curves, {name}", how, shown, *axes, "xy", True)
            )
        if unscored := [finding for finding in classes if finding not in found]:
            section.note += f" {name} has too few images to score {some_of(unscored)}."
    if not scored and validation and (areas_at_sources := validation.get("findings")):
        rows = [[name, percent(scores["auc"])] for name, scores in areas_at_sources.items()]
        section.tables.append(PageTable("Source validation", [["", "AUC"], *rows]))
    return section
