"""The server's side of a whole run: roll call, rounds, selection, test, and the files."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedcausal_app.common.events import EventSink, listening, tell
from fedcausal_app.common.names import without_example
from fedcausal_app.errors import InputError, RunError
from fedcausal_app.experiment import checkpoint, mlflow_log, notices, tensorboard
from fedcausal_app.experiment.alone import train_each_alone
from fedcausal_app.experiment.result import run_result, write_card
from fedcausal_app.experiment.resume import as_planned, check_resumable
from fedcausal_app.experiment.stages import Experiment, train_and_test, write_run_report
from fedcausal_app.experiment.start_from import check_unseen, inherit_images, read_warm_start
from fedcausal_app.experiment.zero_shot_baseline import score_zero_shot
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.privacy.budget import LEDGER
from fedcausal_app.server.federation import Federation
from fedcausal_app.server.history import History
from fedcausal_app.settings import Settings
from fedcausal_app.settings.schema import OWN
from fedcausal_app.stored.files import write_json
from fedcausal_app.stored.result import RunResult
from fedcausal_app.stored.run_folder import REQUESTED, RunFolder, record_failure
from fedcausal_app.strategies import SiteStrategy


def run_experiment(
    settings: Settings,
    grid: Grid,
    sink: EventSink,
    resume: bool = False,
    given: dict[str, Any] | None = None,
) -> None:
    """Do a run on the grid's sites, or what is left of one, and write its folder.

    `given` are the user's settings, where an engine has filled some in.
    """
    _check_can_run(settings)
    folder = RunFolder(settings.out, settings.tensorboard)
    with listening(sink), ExitStack() as held:
        if resume:
            held.enter_context(folder.locked(wait=True))
            check_resumable(settings)
        else:
            folder.check_free()
        sink({"event": "status", "text": "Reading the images", "folder": str(folder.path)})
        run = _connect(settings, grid, folder, given or settings.given())
        if not resume:  # only now, so that bad input leaves no folder in the way of a second try
            held.enter_context(folder.locked())
            folder.check_free(["config.yaml"])
        history = checkpoint.load_checkpoint(folder.checkpoint, run.strategy.history.state.weights)
        if run.strategy.budget:
            run.strategy.budget.keep_in(folder.checkpoint / LEDGER, must_exist=history is not None)

        try:
            _store_plan(run, history)
            result = _train_and_summarise(run, history, sink)
            write_json(folder.path / "result.json", result)
        except Exception as error:
            record_failure(folder.path, error)
            _publish(run, "FAILED")
            tell("note", f"To go on: fedcausal resume {folder.path}")
            raise
        sink({"event": "status", "text": "Writing the report"})
        _publish(run, "FINISHED")
    sink({"event": "finished", "folder": str(folder.path), "result": result})


def announce_plan(settings: Settings, grid: Grid, sink: EventSink) -> None:
    """Survey the sites, and tell the user what the run would do, and why."""
    with listening(sink):
        strategy = SiteStrategy(settings)
        if settings.start_from:
            strategy.warm_start = read_warm_start(Path(settings.start_from))
            check_unseen(settings.target, strategy.warm_start.trained_on)
        strategy.connect(grid, is_dry=True)
        _announce(strategy.method, strategy.federation)
    sink({"event": "planned"})


def _check_can_run(settings: Settings) -> None:
    if settings.backbone == OWN:
        raise InputError("The backbone 'own' is for a strategy in a Flower app of your own.")
    if settings.tensorboard:
        tensorboard.check_installed()
    if settings.mlflow:
        mlflow_log.check_installed()


def _connect(
    settings: Settings, grid: Grid, folder: RunFolder, given: dict[str, Any]
) -> Experiment:
    """Call the roll, and make the plan or read the one that the run began with."""
    origin = checkpoint.load_origin(folder.checkpoint)
    if not origin.run_id:
        origin = replace(origin, given=given)
    elif origin.settings:
        settings, origin = as_planned(settings, origin)
    if origin.caveat:
        tell("note", origin.caveat)
    strategy = SiteStrategy(settings)
    if settings.start_from and not (folder.checkpoint / "state.json").exists():
        strategy.warm_start = read_warm_start(Path(settings.start_from))
        origin = replace(origin, inherited=strategy.warm_start.trained_on)
        check_unseen(settings.target, origin.inherited)
    start = strategy.warm_start
    try:
        strategy.connect(grid, origin)
    except RunError as error:
        if (folder.path / REQUESTED).exists():
            record_failure(folder.path, error)
            write_run_report(settings)
        raise
    if strategy.warm_start:
        check_unseen(strategy.federation.targets, origin.inherited)
    origin = replace(strategy.federation.origin, given=origin.given, inherited=origin.inherited)
    return Experiment(strategy, grid, folder, origin, start if strategy.warm_start else None)


def _store_plan(run: Experiment, history: History | None) -> None:
    """Write all that `resume` needs, before the first round."""
    if run.strategy.budget:  # first, so that a run with settings always has its ledger
        run.strategy.budget.save()
    settings = _fully_resolved(run.strategy).to_flat()
    run.folder.claim(settings, history.records if history else ())
    if run.start:
        inherit_images(Path(settings["start-from"]), run.start.weights, run.folder.path)
    checkpoint.save_origin(run.folder.checkpoint, replace(run.origin, settings=settings))


def _train_and_summarise(run: Experiment, history: History | None, sink: EventSink) -> RunResult:
    """Do the rounds that `history` lacks, test the model, and return the result."""
    strategy, sources = run.strategy, run.strategy.federation.sources
    warnings = _announce(strategy.method, strategy.federation)
    sink({"event": "status", "text": "Starting"})

    def run_one(settings: Settings, own_sink: EventSink, resume: bool) -> None:
        run_experiment(settings, run.grid, own_sink, resume)

    is_local = strategy.settings.method == "local"
    if is_local:
        outcome = train_each_alone(_fully_resolved(strategy), sources, run_one, sink)
    else:
        outcome = train_and_test(run, history)
    try:
        if zero_shot := score_zero_shot(strategy, run.grid):
            outcome["zero_shot"] = zero_shot
    except (InputError, RunError) as error:  # a failed baseline must not fail the run
        outcome["warnings"].append(f"Zero-shot was not scored. {error}")
    later = [text for text in dict.fromkeys(outcome["warnings"]) if text not in warnings]
    for warning in later:
        tell("warning", warning)
    outcome["warnings"] = [*map(without_example, warnings), *later]
    result = run_result(run, outcome)
    if not is_local:
        write_card(run, result)
    return result


def _publish(run: Experiment, status: str) -> None:
    """Write the report, and tell MLflow how the run ended."""
    write_run_report(run.strategy.settings)
    if run.strategy.settings.mlflow:
        mlflow_log.update_mlflow(run.folder.path, run.strategy.federation.plan.run_id, status)


def _announce(method: FedAvg, federation: Federation) -> list[str]:
    """Tell the user the plan, and return the warnings that go with it."""
    for note in notices.notes_at_start(method, federation):
        tell("note", note)
    warnings = list(notices.warnings_at_start(method, federation))
    for warning in warnings:
        tell("warning", warning)
    return warnings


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
