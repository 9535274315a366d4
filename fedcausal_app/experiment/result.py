"""What a finished run says of itself: its `result.json`, and its model's card and scores."""

from importlib.metadata import version
from typing import Any, cast

from fedcausal_app.common.names import unit_of
from fedcausal_app.experiment.model_card import model_card
from fedcausal_app.experiment.stages import Experiment
from fedcausal_app.inference.track_record import scores_of_run, write_scores
from fedcausal_app.stored.files import FORMAT, atomic, read_json
from fedcausal_app.stored.result import Outcome, RunResult, RunSite
from fedcausal_app.strategies import SiteStrategy
from fedcausal_app.version import VERSION

_UNSTORED = {"fingerprint", "task", "features", "case_depth", "examples"}  # of a site


def run_result(run: Experiment, outcome: Outcome) -> RunResult:
    """The outcome, with what was planned and who took part."""
    settings, federation = run.strategy.settings, run.strategy.federation
    return {
        "format": FORMAT,
        "method": settings.method,
        "data": settings.data,
        "task": settings.task_name,
        "backbone": settings.backbone,
        "frozen": bool(settings.frozen),
        "tune": settings.trained_part,
        "interventions": list(settings.interventions),
        "predict_views": settings.predict_views,
        "average_views": settings.average_views or 0,
        "decisions": list(federation.plan.reasons),
        "adapted": any(test.get("adaptation") for test in outcome["tests"].values()),
        "seed": settings.seed,
        "rounds": settings.rounds,
        **outcome,
        "secure_aggregation": bool(settings.secure_aggregation),
        "privacy": _guarantee(run.strategy),
        "classes": federation.classes,
        "sites": {
            name: cast(RunSite, site.without_file_names().model_dump(exclude=_UNSTORED))
            for name, site in federation.sites.items()
            if name in {*federation.sources, *federation.targets}
        },
        "trained_on": run.trained_on,
        "declined": federation.declined,
        "warnings": [*federation.declined.values(), *outcome["warnings"]],
        "versions": {
            "fedcausal": VERSION,
            **{name: version(name) for name in ("flwr", "torch")},
        },
    }


def write_card(run: Experiment, result: RunResult) -> None:
    """Put the model's card and its scores into its folder."""
    federation, model = run.strategy.federation, run.folder.path / "model"
    card = model_card(result, federation.class_counts, federation.total_examples)
    with atomic(model / "README.md") as scratch:
        scratch.write_text(card, encoding="utf-8")
    write_scores(model, scores_of_run(result, read_json(run.folder.path / "analysis.json")))


def _guarantee(strategy: SiteStrategy) -> dict[str, Any] | None:
    """What differential privacy has spent. Where an example is a case, so is the unit `image`."""
    summary = strategy.budget.summary() if strategy.budget else None
    if summary and summary["unit"] == "image":
        summary["unit"] = unit_of(strategy.settings.task_name)
    return summary
