"""A run's `result.json`: its type, and how it is read."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

from fedcausal_app.common.events import tell
from fedcausal_app.errors import DamagedFileError
from fedcausal_app.stored import migrations
from fedcausal_app.stored.files import damaged, read_json, set_aside


class ModelScores(TypedDict):
    """One model's scores, each by a name such as `accuracy`, `loss` or `count`."""

    validation: dict[str, Any] | None  # the mean over the sources, unless it is withheld
    tests: dict[str, dict[str, Any]]  # by the target's name, or a benchmark's such as `p=0.1`


class KeptModel(ModelScores):
    """The model that a run kept."""

    selected_round: int | None  # `None` for the mean over sites that trained alone
    choices: dict[str, Any]  # what the method settled while it trained


class RunSite(TypedDict):
    """What the server learnt of one site."""

    name: str
    role: Literal["source", "target"]
    domain: str  # shared by the sites that divide one domain's images
    counts: dict[str, dict[str, int]]  # split: class: images. A privacy mode gives zeros
    skipped: dict[str, str]  # why each unreadable file is so. The files are numbered, not named
    warnings: list[str]
    notes: list[str]  # how its data was read
    scale: list[float] | None  # of its deep images
    window: str  # that its profile sets in place of the run's
    device: str
    precision: str
    threads: int


class Forecast(TypedDict):
    """The scores to expect at a new site."""

    score: float  # at sources that were left out
    low: float
    high: float
    by: str  # which score it is, as a value of `select-by`


class Outcome(KeptModel):
    """The part of a result that training and testing give."""

    selected_weights_sha256: str  # of the kept round
    final_weights_sha256: str  # of the last round
    zero_shot: NotRequired[ModelScores]  # of the untrained backbone, if it has a text tower
    alone: NotRequired[dict[str, KeptModel]]  # for `local`, each source's model
    absent_targets: list[str]  # deployed targets that did not test the model
    undelivered: list[str]  # deployed sites that did not receive it
    forecast: Forecast | None
    calibrated: bool | None  # whether a temperature was fitted. `None` if that is not recorded
    skipped: list[str]  # what the model goes without, and why
    warnings: list[str]
    seconds: float


class RunResult(Outcome):
    """The content of `result.json`."""

    format: NotRequired[int]
    method: str
    data: str
    task: str  # as the setting names it
    backbone: str
    frozen: bool  # whether only a head trained
    tune: str  # what trained: `head`, `lora`, `last-blocks` or `all`
    interventions: list[str]
    predict_views: int  # recoloured copies of an image that a prediction averages
    average_views: int  # copies under the interventions that it averages
    decisions: list[str]  # the plan's reasons, as sentences
    adapted: bool  # whether test-time adaptation changed a test
    seed: int
    rounds: int
    secure_aggregation: bool
    privacy: dict[str, Any] | None  # `epsilon`, `delta`, `unit` and the rest of what DP spent
    classes: list[str]  # in the order of the model's outputs
    sites: dict[str, RunSite]
    trained_on: list[str]  # whose data the model holds, also through `start-from`
    declined: dict[str, str]  # site: why it took no part
    versions: dict[str, str]  # of fedcausal, Flower and torch


def read_result(folder: Path) -> RunResult:
    """The result of the run in `folder`. Raises `DamagedFileError` if it is not whole."""
    path = folder / "result.json"
    try:
        result = migrations.run_result(read_json(path))
        if missing := RunResult.__required_keys__ - result.keys():
            raise KeyError(min(missing))
    except KeyError as error:
        raise damaged(path, ValueError(f"it lacks {error}")) from None
    except (AttributeError, TypeError) as error:
        raise damaged(path, error) from error
    return cast(RunResult, result)


def result_if_whole(folder: Path) -> RunResult | None:
    """The run's result, if it has one. A damaged one is set aside, so that it is made again."""
    if not (folder / "result.json").exists():
        return None
    try:
        return read_result(folder)
    except DamagedFileError:
        aside = set_aside(folder / "result.json")
        tell("warning", f"The run's result.json was damaged, and is set aside as {aside}.")
        return None


def validation_by_site(
    result: RunResult, records: Sequence[Mapping[str, Any]]
) -> dict[str, dict[str, Any]]:
    """Each source's validation scores of the kept model, where the server knows them."""
    kept = (record["sites"] for record in records if record["round"] == result["selected_round"])
    logs: Mapping[str, Any] = result["alone"] if "alone" in result else next(kept)
    return {site: log["validation"] for site, log in logs.items() if "validation" in log}
