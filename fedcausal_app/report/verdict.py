"""What a report opens with: how the model did, in plain words, and what to do next."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedcausal_app.common.names import counted, unit_of
from fedcausal_app.diagnostics.predictions import omitted_by_class, only_guesses
from fedcausal_app.evaluation.forecast import describe_range
from fedcausal_app.evaluation.runs import FinishedRun
from fedcausal_app.report.page import Verdict
from fedcausal_app.settings.schema import AT_SITES

_MOST_CLASSES = 2


def verdict_of(run: FinishedRun) -> Verdict:
    """It speaks of the weakest of the headline tests, or else of source validation."""
    tests = run.result["tests"]
    if "alone" in run.result:
        text = "Each site trained alone, as a baseline. The scores are means over their models."
        return Verdict([text], "For one site's own report:", "fedcausal report RUN/alone/SITE")
    name = min(run.headline_tests, key=lambda name: tests[name][run.metric], default=None)
    if name is None:
        where, group = "On validation images of the sites that trained", run.analysis["validation"]
    else:
        is_new_site = name in run.sites and name in run.unseen
        where = f"At {name}, which took no part" if is_new_site else f"In the test {name}"
        group = run.analysis["tests"].get(name)
    unit = unit_of(run.result["task"])
    sentences = list(describe_errors(where, group, run.result["classes"], unit)) if group else []
    if name and len(run.headline_tests) > 1:
        sentences.append(f"That is the weakest of {len(run.headline_tests)} tests.")
    if name in run.unseen:
        sentences += _against_forecast(run, tests[str(name)]["balanced_accuracy"])
    else:
        sentences.append("No new site has tested the model, and it may do far worse at one.")

    if only_guesses(run.analysis["validation"]):
        data = "--engine FEDERATION" if run.settings.data == AT_SITES else "DATA --html data.html"
        why = "It learnt nothing at its own sites. Look at the images and their labels:"
        return Verdict(sentences, why, f"fedcausal inspect {data}")
    if not run.unseen:
        why = "Score it on labelled images of a new site:"
        return Verdict(sentences, why, "fedcausal evaluate RUN IMAGES")
    if unit == "case":
        why = "Before a new site uses the model, calibrate it to 30 of that site's labelled cases:"
        return Verdict(sentences, why, "fedcausal calibrate RUN CASES --out site-model")
    return Verdict(
        sentences,
        "Before a new site uses the model, label 30 of its images and calibrate to them:",
        "fedcausal label RUN IMAGES --out labels.csv\n"
        "fedcausal calibrate RUN labels.csv --out site-model",
    )


def verdict_of_unfinished(has_failed: bool) -> Verdict:
    """For a run that has failed, has been stopped, or is going on."""
    state = "The run failed" if has_failed else "The run has not finished"
    why = "Mend the cause below, and go on:" if has_failed else "If it has stopped, go on:"
    return Verdict(
        [f"{state}, so there is no verdict on its model yet."], why, "fedcausal resume RUN"
    )


def describe_errors(
    where: str, group: Mapping[str, Any], classes: Sequence[str], unit: str
) -> Iterator[str]:
    """How many images the model got wrong, and of which classes. `group` is their analysis."""
    omission = omitted_by_class(group)
    right = omission.images - omission.errors
    yield f"{where}, the model got {right:,} of {counted(omission.images, unit)} right."
    if only_guesses(group):
        yield "That is no better than guessing."
    by_class = zip(classes, group["counts"], group["hits"], strict=True)
    missed = sorted((hits / n, name, n - hits, n) for name, n, hits in by_class if hits < n)
    for _, name, errors, count in missed[:_MOST_CLASSES]:
        verb = "was" if errors == 1 else "were"
        yield f"{errors:,} of {counted(count, unit)} labelled {name} {verb} missed."
    if hidden := omission.errors - omission.shown_errors:
        yield f"Classes too small to show hold {counted(hidden, 'error')}."


def _against_forecast(run: FinishedRun, score: float) -> Iterator[str]:
    if not (forecast := run.result["forecast"]):
        return
    start = f"Its balanced accuracy there, {score:.0%}, is"
    expected = f"the forecast of {describe_range(forecast)}"
    if score < forecast["low"]:
        yield (
            f"{start} below {expected}. The forecast knows only the sources, and this site differs "
            "from them more than they do from each other. Trust the test."
        )
    elif score > forecast["high"]:
        yield f"{start} above {expected}, so other sites may be harder."
    else:
        yield f"{start} within {expected}."
