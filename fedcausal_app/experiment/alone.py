"""The method `local`: an ordinary run for each source alone, and the mean of their results."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from fedcausal_app.common.events import Event, EventSink
from fedcausal_app.common.names import folder_name
from fedcausal_app.evaluation.metrics import COUNTS, Metrics
from fedcausal_app.evaluation.selection import mean_over_sites
from fedcausal_app.experiment.resume import finished_result
from fedcausal_app.settings import Settings
from fedcausal_app.stored.files import json_sha256
from fedcausal_app.stored.result import KeptModel, Outcome, RunResult, read_result
from fedcausal_app.stored.run_folder import has_begun

RunOne = Callable[[Settings, EventSink, bool], None]  # the last is whether it resumes


def folder_of(run: Path, site: str) -> Path:
    """The folder of the run in which this site trains alone."""
    return run / "alone" / folder_name(site)


def model_folders(run: Path, result: Mapping[str, Any]) -> list[Path]:
    """The run folders that hold a finished run's models: its own, or one for each source."""
    return [folder_of(run, site) for site in result.get("alone", ())] or [run]


def train_each_alone(
    settings: Settings, sources: Iterable[str], run_one: RunOne, sink: EventSink
) -> Outcome:
    """Do the runs that are missing, and return their part of `result.json`."""

    def progress_only(event: Event) -> None:
        if event["event"] in ("status", "round", "job"):  # their warnings are gathered below
            sink(event)

    results: dict[str, RunResult] = {}
    for site in sources:
        folder = folder_of(Path(settings.out), site)
        changes = {
            "method": settings.algorithm,
            "base_method": "auto",
            "alone": site,
            "report": False,
        }
        run = settings.model_copy(update=changes | {"out": str(folder)})
        if not finished_result(run):
            sink({"event": "note", "text": f"Training {site} alone"})
            run_one(run, progress_only, has_begun(folder))
        results[site] = read_result(folder)

    runs = list(results.values())
    names = [name for name in runs[0]["tests"] if all(name in run["tests"] for run in runs)]
    return {
        "selected_round": None,
        "selected_weights_sha256": json_sha256([run["selected_weights_sha256"] for run in runs]),
        "final_weights_sha256": json_sha256([run["final_weights_sha256"] for run in runs]),
        "validation": mean_over_sites(run["validation"] or {} for run in runs),
        "tests": {name: _mean_test([run["tests"][name] for run in runs]) for name in names},
        "absent_targets": sorted({name for run in runs for name in run["absent_targets"]}),
        "alone": {site: _kept(run) for site, run in results.items()},
        "undelivered": [],
        "choices": {},
        "forecast": None,
        "calibrated": all(run["calibrated"] for run in runs),
        "skipped": list(dict.fromkeys(text for run in runs for text in run["skipped"])),
        "warnings": [text for run in runs for text in run["warnings"]],
        "seconds": round(sum(run["seconds"] for run in runs), 1),
    }


def _kept(run: RunResult) -> KeptModel:
    return {
        "selected_round": run["selected_round"],
        "validation": run["validation"],
        "tests": run["tests"],
        "choices": run["choices"],
    }


def _mean_test(scores: list[Metrics]) -> Metrics:
    """Every model was tested on the same images, so their count is not summed."""
    counts = {key: scores[0][key] for key in COUNTS if key in scores[0]}
    return {"auc": None} | mean_over_sites(scores) | counts
