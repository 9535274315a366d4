"""The server's side of a whole run: roll call, rounds, selection, test, and the files."""

from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

from flwr.serverapp import Grid

from fedcausal_app.common.events import EventSink, listening, tell
from fedcausal_app.common.names import unit_of, without_example
from fedcausal_app.errors import InputError, RunError
from fedcausal_app.experiment import checkpoint, mlflow_log, notices, tensorboard
from fedcausal_app.experiment.alone import train_each_alone
from fedcausal_app.experiment.model_card import model_card
from fedcausal_app.experiment.resume import as_planned, check_resumable
from fedcausal_app.experiment.stages import train_and_test
from fedcausal_app.experiment.start_from import check_unseen, inherit_images, read_warm_start
from fedcausal_app.experiment.zero_shot_baseline import score_zero_shot
from fedcausal_app.inference.track_record import scores_of_run, write_scores
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.privacy.budget import LEDGER
from fedcausal_app.server.federation import Federation
from fedcausal_app.server.history import History
from fedcausal_app.settings import Settings
from fedcausal_app.settings.schema import OWN
from fedcausal_app.stored.files import atomic, read_json, write_json
from fedcausal_app.stored.result import RunResult
from fedcausal_app.stored.run_folder import REQUESTED, RunFolder, record_failure
from fedcausal_app.strategies import SiteStrategy
from fedcausal_app.version import VERSION

_UNSTORED = {"fingerprint", "task", "features", "case_depth", "examples"}  # of a site


def run_experiment(
    settings: Settings,
    grid: Grid,
    report: EventSink,
    resume: bool = False,
    given: dict[str, Any] | None = None,
) -> None:
    """Do a run on the grid's sites, or what is left of one, and write its folder.

    `given` are the user's settings, where an engine has filled some in.
    """
    if settings.backbone == OWN:
        raise InputError("The backbone 'own' is for a strategy in a Flower app of your own.")
    if settings.tensorboard:
        tensorboard.check_installed()
    if settings.mlflow:
        mlflow_log.check_installed()
    folder = RunFolder(settings.out, settings.tensorboard)
    stored = folder.path / "checkpoint"
    with listening(report), ExitStack() as held:
        if resume:
            held.enter_context(folder.locked(wait=True))
            check_resumable(settings)
        else:
            folder.check_free()
        report({"event": "status", "text": "Reading the images", "folder": str(folder.path)})
        origin = checkpoint.load_origin(stored)
        if not origin.run_id:
            origin = replace(origin, given=given or settings.given())
        elif origin.settings:
            settings, origin = as_planned(settings, origin)
        if origin.caveat:
            tell("note", origin.caveat)
        strategy = SiteStrategy(settings)
        start = None
        if settings.start_from and not (stored / "state.json").exists():
            strategy.warm_start = start = read_warm_start(Path(settings.start_from))
            origin = replace(origin, inherited=start.trained_on)
            check_unseen(settings.target, origin.inherited)
        try:
            strategy.connect(grid, origin)
        except RunError as error:
            if (folder.path / REQUESTED).exists():
                record_failure(folder.path, error)
                write_report(settings)
            raise
        if strategy.warm_start:
            check_unseen(strategy.federation.targets, origin.inherited)
        if not resume:  # only now, so that bad input leaves no folder in the way of a second try
            held.enter_context(folder.locked())
            folder.check_free(["config.yaml"])
        history = checkpoint.load_checkpoint(stored, strategy.history.state.weights)
        if strategy.budget:
            strategy.budget.keep_in(stored / LEDGER, must_exist=history is not None)
        try:
            resolved = _fully_resolved(strategy)
            if strategy.budget:  # first, so that a run with settings always has its ledger
                strategy.budget.save()
            folder.claim(resolved.to_flat(), history.records if history else ())
            if start and strategy.warm_start:
                inherit_images(Path(str(settings.start_from)), start.weights, folder.path)
            kept: dict[str, Any] = {"given": origin.given, "inherited": origin.inherited}
            origin = replace(strategy.federation.origin, settings=resolved.to_flat(), **kept)
            checkpoint.save_origin(stored, origin)
            result = _finish_run(
                strategy, resolved, history, grid, folder, report, origin.inherited
            )
            write_json(folder.path / "result.json", result)
        except Exception as error:
            record_failure(folder.path, error)
            write_report(settings)
            if settings.mlflow:
                mlflow_log.update_mlflow(folder.path, strategy.federation.plan.run_id, "FAILED")
            report({"event": "note", "text": f"To go on: fedcausal resume {folder.path}"})
            raise
        report({"event": "status", "text": "Writing the report"})
        write_report(settings)
        if settings.mlflow:
            mlflow_log.update_mlflow(folder.path, strategy.federation.plan.run_id, "FINISHED")
    report({"event": "finished", "folder": str(folder.path), "result": result})


def report_plan(settings: Settings, grid: Grid, report: EventSink) -> None:
    """Survey the sites, and tell the user what the run would do, and why."""
    with listening(report):
        strategy = SiteStrategy(settings)
        if settings.start_from:
            strategy.warm_start = read_warm_start(Path(settings.start_from))
            check_unseen(settings.target, strategy.warm_start.trained_on)
        strategy.connect(grid, is_dry=True)
        _announce(strategy.method, strategy.federation)
    report({"event": "planned"})


def _announce(method: FedAvg, federation: Federation) -> list[str]:
    """Tell the user the plan, and return the warnings that go with it."""
    for note in notices.notes_at_start(method, federation):
        tell("note", note)
    warnings = list(notices.warnings_at_start(method, federation))
    for warning in warnings:
        tell("warning", warning)
    return warnings


def write_report(settings: Settings) -> None:
    """Write the run's report.html, if it wants one. A failure is only a warning."""
    if settings.report:
        from fedcausal_app.experiment.reports import report_during_run, report_quietly

        report_quietly(report_during_run, Path(settings.out))


def _finish_run(
    strategy: SiteStrategy,
    resolved: Settings,
    resumed: History | None,
    grid: Grid,
    folder: RunFolder,
    report: EventSink,
    inherited: list[str],
) -> dict[str, Any]:
    """Do what is left of the run, and return the content of its `result.json`."""
    settings, federation = strategy.settings, strategy.federation
    trained_on = sorted({*inherited, *federation.contributors})
    warnings = _announce(strategy.method, federation)
    report({"event": "status", "text": "Starting"})

    def run_one(site_settings: Settings, own_report: EventSink, resume: bool) -> None:
        run_experiment(site_settings, grid, own_report, resume)

    if settings.method == "local":
        outcome = train_each_alone(resolved, federation.sources, run_one, report)
    else:
        outcome = train_and_test(
            strategy, resumed, grid, folder, report, lambda: write_report(settings), trained_on
        )
    try:
        outcome |= score_zero_shot(strategy, grid)
    except (InputError, RunError) as error:  # a failed baseline must not fail the run
        outcome["warnings"].append(f"Zero-shot was not scored. {error}")
    later = [text for text in dict.fromkeys(outcome["warnings"]) if text not in warnings]
    for warning in later:
        tell("warning", warning)
    result = {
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
        "privacy": _guarantee(strategy),
        "classes": federation.classes,
        "sites": {
            name: site.without_file_names().model_dump(exclude=_UNSTORED)
            for name, site in federation.sites.items()
            if name in {*federation.sources, *federation.targets}
        },
        "trained_on": trained_on,
        "declined": federation.declined,
        "warnings": [*federation.declined.values(), *map(without_example, warnings), *later],
        "versions": {
            "fedcausal": VERSION,
            **{name: version(name) for name in ("flwr", "torch")},
        },
    }
    if settings.method != "local":
        with atomic(folder.path / "model" / "README.md") as scratch:
            card = model_card(
                cast(RunResult, result), federation.class_counts, federation.total_examples
            )
            scratch.write_text(card, encoding="utf-8")
        analysis = read_json(folder.path / "analysis.json")
        write_scores(folder.path / "model", scores_of_run(cast(RunResult, result), analysis))
    return result


def _guarantee(strategy: SiteStrategy) -> dict[str, Any] | None:
    """What differential privacy has spent. Where an example is a case, so is the unit `image`."""
    summary = strategy.budget.summary() if strategy.budget else None
    if summary and summary["unit"] == "image":
        summary["unit"] = unit_of(strategy.settings.task_name)
    return summary


def _fully_resolved(strategy: SiteStrategy) -> Settings:
    """The settings, with each automatic choice filled in where all sources made the same one."""
    settings, federation, method = strategy.settings, strategy.federation, strategy.method
    sources = [site for site in federation.sites.values() if site.role == "source"]
    is_dealt_otherwise = settings.clients_per_domain or settings.method == "pooled"
    update: dict[str, Any] = {
        "clients": settings.clients if is_dealt_otherwise else len(sources),
        "image_size": federation.plan.preprocessing.size,
        "local_epochs": None if settings.local_steps else settings.local_epochs or 1,
        "options": method.flat_options(),
    }
    if not settings.frozen:  # the rest now holds all that `continuation` has changed
        update["continuation"] = False
    if dp := federation.policy.dp:
        update["options"] |= {f"dp.{k}": v for k, v in dp.model_dump(mode="json").items()}
    if federation.is_deployed:  # its sites choose for themselves
        return settings.model_copy(update=update | {"clients": settings.clients})
    for key in ("device", "precision", "threads"):
        if len(choices := {getattr(site, key) for site in sources}) == 1:
            update[key] = choices.pop()
    return settings.model_copy(update=update)
