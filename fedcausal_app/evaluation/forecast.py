"""The range of scores to expect at a site that took no part."""

from fedcausal_app.evaluation.intervals import wilson_interval
from fedcausal_app.evaluation.metrics import Metrics
from fedcausal_app.evaluation.selection import SCORE_NAMES
from fedcausal_app.stored.result import Forecast, RunResult

BASIS = "from how the sources score when each is left out, to how they score in training"


def forecast_from(left_out: float, validation: Metrics | None) -> Forecast:
    """From the balanced accuracy at sources that were left out, to that of source validation.

    The first model lacks a source, and the second has seen its sites, so a new site tends to lie
    between them. Each end is widened by the sampling error of the validation images.
    """
    ends = [left_out]
    if validation:
        scores = left_out, validation["balanced_accuracy"]
        ends = [end for score in scores for end in wilson_interval(score, validation["count"])]
    return {"score": left_out, "low": min(ends), "high": max(ends), "by": "balanced"}


def describe_range(forecast: Forecast) -> str:
    """Such as "58% to 84%"."""
    return " to ".join(dict.fromkeys(f"{end:.0%}" for end in (forecast["low"], forecast["high"])))


def describe_forecast(result: RunResult) -> str | None:
    """What to expect at a new site, or that one source cannot tell, in a sentence."""
    if forecast := result["forecast"]:
        return f"At a new site, expect {describe_range(forecast)} {SCORE_NAMES[forecast['by']]}."
    could_have_one = (result["method"], result["task"]) == ("fedcausal", "single-label")
    if could_have_one and len(result["trained_on"]) == 1:
        return "There is no forecast for a new site: that takes two or more source domains."
    return None
