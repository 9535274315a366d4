"""The facts at the top of a report: how the model does at the unseen sites."""

from fedcausal_app.common.names import some_of
from fedcausal_app.diagnostics import errors, omissions
from fedcausal_app.errors import InputError
from fedcausal_app.evaluation.headline import TITLES
from fedcausal_app.evaluation.intervals import Estimate
from fedcausal_app.evaluation.runs import StoredRun, mean_estimate, mean_validation, weakest_site
from fedcausal_app.evaluation.selection import SCORE_NAMES
from fedcausal_app.evaluation.tables import FORECAST_BASIS, describe_privacy, percent
from fedcausal_app.report.page import Fact


def fact_to_compare(label: str, score: float, subject: str, its_score: float) -> Fact:
    """A tile for `score`, which says how much higher or lower `subject` scores."""
    direction = "lower" if its_score < score else "higher"
    gap = f"{100 * abs(its_score - score):.1f} percentage points {direction}"
    return Fact(label, percent(score), f"{subject} scores {gap} than this")


def describe_interval(estimate: Estimate) -> str:
    """Text such as "95% interval 71.0% to 80.2%"."""
    return f"95% interval {percent(estimate.low)} to {percent(estimate.high)}"


def facts_of(run: StoredRun, baseline: StoredRun | None) -> list[Fact]:
    """One run's facts, the most important first. An unfinished run's say how far it has come."""
    if not run.result:
        return _progress(run)
    if baseline and not run.tests:
        raise InputError("This run has no test to set beside the baseline's. Leave out --baseline.")
    facts = []
    title = TITLES[run.metric]
    found = mean_estimate([run], run.metric)
    if found and run.tests:
        label = f"{title} at unseen sites" if run.unseen else f"{title} on the sources' own tests"
        if run.result["adapted"]:
            label += ", adapted to them"
        detail = f"{describe_interval(found)}, on {some_of(run.headline_tests, 3)}"
        facts.append(Fact(label, percent(found.value), detail))
        if (score := mean_validation([run], run.metric)) is not None:
            subject = "In the test, the model"
            facts.append(fact_to_compare("Source validation", score, subject, found.value))
        name, score = run.baseline(baseline)
        facts.append(fact_to_compare(f"Baseline: {name}", score, "The model", found.value))
    elif found:
        detail = f"{title}, about {percent(found.low)} to {percent(found.high)}"
        detail += ". No unseen site was tested"
        facts.append(Fact("Source validation", percent(found.value), detail))
    if forecast := run.result.get("forecast"):
        detail = f"{SCORE_NAMES[forecast['by']]}: {FORECAST_BASIS}"
        facts.append(Fact("Forecast for a new site", percent(forecast["score"]), detail))
    facts += weakest_facts([run], run.metric)
    if privacy := run.result.get("privacy"):
        epsilon = f"ε = {privacy['epsilon']:.3g}"
        facts.append(Fact("Differential privacy", epsilon, describe_privacy(privacy)))
    return facts


def _progress(run: StoredRun) -> list[Fact]:
    done = run.records[-1]["round"] if run.records else 0
    state = "This run failed" if run.error else "This run has not finished"
    facts = [Fact(state, f"Round {done} of {run.settings.rounds}", "No site has tested it yet")]
    if best := run.best_round():
        number, score = best
        detail = f"{SCORE_NAMES[run.settings.select_by]}, in round {number}"
        facts.append(Fact("Best source validation", percent(score), detail))
    return facts


def weakest_facts(runs: list[StoredRun], metric: str) -> list[Fact]:
    """The site and the class on which these runs of one method score lowest."""
    facts = []
    if site := weakest_site(runs, metric):
        detail = f"{site.name}, on {site.images:,} images"
        facts.append(Fact("Weakest site", percent(site.score), detail))
    if hidden := omissions.hidden_errors(runs):  # a class that a site hid may be the weakest
        detail = f"{hidden:,} error(s) are in classes too small to show"
        facts.append(Fact("Weakest class", "Withheld", detail))
    elif label := errors.weakest_class(runs):
        detail = f"{label.name}, over {label.images:,} predictions on its images"
        facts.append(Fact("Weakest class", percent(label.score), detail))
    return facts
