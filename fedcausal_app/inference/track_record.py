"""`scores.json` in a model's folder: how it scored, for whoever uses it without its run."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from fedcausal_app.diagnostics.predictions import only_guesses
from fedcausal_app.evaluation.headline import with_interval
from fedcausal_app.evaluation.metrics import Metrics
from fedcausal_app.evaluation.runs import FinishedRun, read_run
from fedcausal_app.stored.files import damaged, read_json, write_json
from fedcausal_app.stored.result import RunResult

_SCORES = "scores.json"


class Score(BaseModel, frozen=True):
    """A score on some images, with its 95% interval."""

    where: str  # as it ends a sentence, such as "in the test at north"
    value: float
    low: float
    high: float
    is_guessing: bool
    name: str = "balanced accuracy"

    def describe(self) -> str:
        """The score in a sentence."""
        text = f"{self.value:.0%} ({self.low:.0%} to {self.high:.0%}) {self.where}"
        return f"Its {self.name} was {text}."


def write_scores(folder: Path, scores: Iterable[Score]) -> None:
    """Store the scores with the model in this folder."""
    write_json(folder / _SCORES, {"scores": [score.model_dump() for score in scores]})


def read_scores(folder: Path) -> list[Score]:
    """The scores that are stored with the model in this folder, or else with its run."""
    if not (path := folder / _SCORES).exists():
        has_run = folder.name == "model" and (folder.parent / "result.json").exists()
        run = read_run(folder.parent) if has_run else None
        return list(scores_of_run(run.result, run.analysis)) if isinstance(run, FinishedRun) else []
    try:
        return TypeAdapter(list[Score]).validate_python(read_json(path).get("scores"))
    except ValidationError as error:
        raise damaged(path, ValueError("it holds no scores")) from error


def score_of(where: str, scores: Metrics, analysis: Mapping[str, Any] | None) -> Score:
    """The `Score` of some images, from their metrics and their analysis, if they have one."""
    if interval := scores.get("auc_interval"):  # a test of several findings
        low, high = interval
        found = {"value": scores["auc"], "low": low, "high": high, "is_guessing": low <= 0.5}
        return Score(where=where, name="mean AUC", **found)
    value, low, high = with_interval(scores, "balanced_accuracy")
    return Score(where=where, value=value, low=low, high=high, is_guessing=only_guesses(analysis))


def scores_of_run(result: RunResult, analysis: Mapping[str, Any]) -> Iterator[Score]:
    """Those of each site's test, and then that of source validation."""
    for name in sorted(result["tests"].keys() & result["sites"].keys()):
        where = f"in the test at {name}" + (", adapted to it" if result["adapted"] else "")
        yield score_of(where, result["tests"][name], analysis["tests"].get(name))
    if validation := result["validation"]:
        yield score_of("at the sites that trained it", validation, analysis["validation"])
