"""The server's side of a whole run: roll call, rounds, selection, test, and the files."""

import time
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp import Grid

from fedcausal_app import wire
from fedcausal_app.arrays import Arrays, sha256
from fedcausal_app.compatibility import VERSION
from fedcausal_app.diagnostics.analysis import Analysis
from fedcausal_app.errors import InputError, RunError
from fedcausal_app.evaluation.selection import SCORE_NAMES, selection_score
from fedcausal_app.events import EventSink, listening, tell
from fedcausal_app.experiment import checkpoint, notices, tensorboard
from fedcausal_app.experiment.alone import train_each_alone
from fedcausal_app.experiment.model_card import model_card
from fedcausal_app.experiment.resuming import check_resumable
from fedcausal_app.inference.model_files import save_model
from fedcausal_app.methods.rounds import ServerState
from fedcausal_app.privacy.budget import LEDGER
from fedcausal_app.run_folder import REQUESTED, RunFolder, record_failure, warnings_of_faults
from fedcausal_app.server.federation import Origin
from fedcausal_app.server.history import History, KeptRound
from fedcausal_app.settings import Settings
from fedcausal_app.settings.schema import OWN
from fedcausal_app.storage import atomic, write_json
from fedcausal_app.strategies import SiteStrategy

_SECONDS_BETWEEN_REPORTS = 600


def run_experiment(settings: Settings, grid: Grid, report: EventSink, resume: bool = False) -> None:
    if settings.backbone == OWN:
        raise InputError("The backbone 'own' is for a strategy in a Flower app of your own.")
    if settings.tensorboard:
        tensorboard.check_installed()
    strategy = SiteStrategy(settings)
    folder = RunFolder(strategy.settings)
    stored = folder.path / "checkpoint"
    with listening(report), ExitStack() as held:
        if resume:
            held.enter_context(folder.locked(wait=True))
            check_resumable(settings)
        else:
            folder.check_free()
        report({"event": "status", "text": "Reading the images"})
        try:
            strategy.connect(grid, checkpoint.load_origin(stored))
        except RunError as error:
            if (folder.path / REQUESTED).exists():
                record_failure(folder.path, error)
                write_report(settings)
            raise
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
            folder.claim(resolved, history.records if history else ())
            checkpoint.save_origin(stored, resolved, strategy.federation.origin)
            result = _result_of(strategy, resolved, history, grid, folder, report)
            write_json(folder.path / "result.json", result)
        except Exception as error:
            record_failure(folder.path, error)
            write_report(settings)
            report({"event": "note", "text": f"To go on: fedcausal resume {folder.path}"})
            raise
        report({"event": "status", "text": "Writing the report"})
        write_report(settings)
    report({"event": "finished", "folder": str(folder.path), "result": result})


def write_report(settings: Settings) -> None:
    if settings.report:
        from fedcausal_app.experiment.reporting import report_during_run, report_quietly

        report_quietly(report_during_run, Path(settings.out))


def _result_of(
    strategy: SiteStrategy,
    resolved: Settings,
    resumed: History | None,
    grid: Grid,
    folder: RunFolder,
    report: EventSink,
) -> dict[str, Any]:
    """Do what is left of the run, and return the content of its `result.json`."""
    settings, federation = strategy.settings, strategy.federation
    for note in notices.notes_at_start(strategy.method, federation):
        tell("note", note)
    warnings = list(notices.warnings_at_start(strategy.method, federation))
    for warning in warnings:
        tell("warning", warning)
    report({"event": "status", "text": "Starting"})

    def run_one(one: Settings, own_report: EventSink, resume: bool) -> None:
        run_experiment(one, grid, own_report, resume)

    if settings.method == "local":
        own = train_each_alone(resolved, federation.sources, run_one, report)
    else:
        own = _train_and_test(strategy, resumed, grid, folder, report)
    try:
        own |= _zero_shot(strategy, grid)
    except (InputError, RunError) as error:  # which must not cost the run its own result
        own["warnings"].append(f"Zero-shot was not scored. {error}")
    later = [text for text in dict.fromkeys(own["warnings"]) if text not in warnings]
    for warning in later:
        tell("warning", warning)
    result = {
        "method": settings.method,
        "data": settings.data,
        "backbone": settings.backbone,
        "frozen": bool(settings.frozen),
        "predict_views": settings.predict_views,
        "adapted": settings.adapt,
        "seed": settings.seed,
        "rounds": settings.rounds,
        **own,
        "secure_aggregation": settings.secure_aggregation,
        "privacy": strategy.budget.summary() if strategy.budget else None,
        "classes": federation.classes,
        "sites": {
            name: {key: value for key, value in asdict(site).items() if key != "fingerprint"}
            for name, site in federation.sites.items()
            if name in {*federation.sources, *federation.targets}
        },
        "warnings": warnings + later,
        "versions": {
            "fedcausal": VERSION,
            **{name: version(name) for name in ("flwr", "torch")},
        },
    }
    if settings.method != "local":
        with atomic(folder.path / "model" / "README.md") as scratch:
            scratch.write_text(model_card(result, federation.class_counts), encoding="utf-8")
    return result


def _train_and_test(
    strategy: SiteStrategy,
    resumed: History | None,
    grid: Grid,
    folder: RunFolder,
    report: EventSink,
) -> dict[str, Any]:
    settings, federation, started = strategy.settings, strategy.federation, time.monotonic()
    if resumed:
        tell("note", f"Going on after round {resumed.rounds_done}")
        started -= sum(r["seconds"] for r in (*resumed.records, resumed.unscored) if r)
    kept = _train(strategy, resumed, grid, folder, report)

    report({"event": "status", "text": f"Testing round {kept.number}"})

    def ask(sites: list[str], fitted: Arrays, groups: dict[str, int]) -> dict[str, Arrays]:
        kinds, state = dict.fromkeys(sites, wire.ANALYSE), ServerState(kept.weights, fitted)
        info: dict[str, Any] = {"weights-sha256": sha256(kept.weights), "groups": groups}
        replies = strategy.gather(grid, kinds, 0, state, **info)
        return {site: parcel.arrays for site, parcel in replies.parcels.items()}

    def test() -> dict[str, Any]:
        state = ServerState(kept.weights, analysis.calibration.familiar)
        found = strategy.examine(grid, state, temperatures=[1.0, analysis.calibration.temperature])
        analysis.of_targets({name: sums for name, (_, sums) in found.items()})
        return {name: scores for name, (scores, _) in found.items()}

    domains = {site: federation.sites[site].domain for site in federation.sources}
    is_pooled = settings.secure_aggregation
    analysis = Analysis(domains, None if settings.dp else ask, is_pooled, settings.threads)
    analysis.of_sources()

    def save() -> None:
        folder.retire_result()
        model = strategy.method, federation.plan, federation.classes, kept.weights
        save_model(folder.path / "model", *model, analysis.calibration, analysis.skipped)

    if (folder.path / "result.json").exists():  # the old model serves until the new is tested
        tests = test()
        save()
    else:  # a test that fails then still leaves a model
        save()
        tests = test()
    write_json(folder.path / "analysis.json", analysis.found)
    untested = [name for name in federation.targets if federation.is_deployed and name not in tests]
    return {
        "selected_round": kept.number,
        "selected_weights_sha256": sha256(kept.weights),
        "final_weights_sha256": sha256(strategy.history.state.weights),
        "validation": kept.validation,
        "tests": tests,
        "absent_targets": untested,
        "choices": strategy.method.choices(strategy.history.state),
        "calibrated": analysis.found["temperature"] is not None,
        "skipped": analysis.skipped,
        "warnings": [
            *notices.warnings_of_model(settings, federation, analysis.found),
            *warnings_of_faults(strategy.history.records),
            *analysis.skipped,
            *analysis.warnings,
            *(f"Target {name!r} was absent. `fedcausal resume` tests it." for name in untested),
        ],
        "seconds": round(time.monotonic() - started, 1),
    }


def _train(
    strategy: SiteStrategy,
    resumed: History | None,
    grid: Grid,
    folder: RunFolder,
    report: EventSink,
) -> KeptRound:
    settings, reported = strategy.settings, time.monotonic()

    def after_round(history: History) -> None:
        nonlocal reported
        folder.log_rounds(history.records)
        run_id = strategy.federation.plan.run_id
        checkpoint.save_checkpoint(folder.path / "checkpoint", run_id, history)
        report(_round_event(history, settings.rounds, settings.select_by))
        if scalars:
            scalars.log(history.records)
        if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            write_report(settings)
            reported = time.monotonic()

    strategy.after_round = after_round
    with (
        closing(tensorboard.TensorBoardLog(folder.path / "tensorboard"))
        if settings.tensorboard
        else nullcontext() as scalars
    ):
        if resumed:
            strategy.history = resumed
            strategy.run_rounds(grid)
        else:
            strategy.start(grid, ArrayRecord())
    assert strategy.history.kept is not None  # at least one round has been scored
    return strategy.history.kept


def _zero_shot(trained: SiteStrategy, grid: Grid) -> dict[str, Any]:
    """What the backbone scores on the same images with no training: the figure to beat."""
    settings = trained.settings
    if settings.algorithm == "zero-shot" or settings.alone:
        return {}
    if not (settings.pretrained and trained.method.has_text):
        return {}
    if settings.is_private:  # it would be a second run, of which the sites' terms know nothing
        tell("note", "In a privacy mode, zero-shot is not scored beside the run.")
        return {}
    plain = {"frozen": True, "augment": "none", "predict_views": 0, "adapt": False, "options": {}}
    plain |= {"server_rule": "auto"}
    plain |= {"base_method" if settings.method == "pooled" else "method": "zero-shot"}
    strategy = SiteStrategy(settings.model_copy(update=plain))
    origin = trained.federation.origin  # so that the sites must still have the same images
    strategy.start(grid, strategy.connect(grid, Origin(origin.run_id, origin.sites)))
    history = strategy.history
    tests = strategy.test(grid, history.state.weights)
    return {"zero_shot": {"validation": history.records[0]["validation"], "tests": tests}}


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
    if settings.dp:
        update["options"] |= {f"dp.{k}": v for k, v in settings.dp.model_dump(mode="json").items()}
    if federation.is_deployed:  # its sites choose for themselves
        return settings.model_copy(update=update | {"clients": settings.clients})
    for key in ("device", "precision", "threads"):
        if len(choices := {getattr(site, key) for site in sources}) == 1:
            update[key] = choices.pop()
    return settings.model_copy(update=update)


def _round_event(history: History, rounds: int, select_by: str) -> dict[str, Any]:
    recent = [*history.records[-9:], *([history.unscored] if history.unscored else [])]
    scored = next((r["validation"] for r in reversed(history.records) if r["validation"]), None)
    return {
        "event": "round",
        "round": history.rounds_done,
        "rounds": rounds,
        "score": scored and selection_score(scored, select_by),
        "score_name": SCORE_NAMES[select_by],
        "seconds_left": median(r["seconds"] for r in recent) * (rounds - history.rounds_done),
    }
