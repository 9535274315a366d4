"""A run's rounds with their checkpoints, and then the kept model's calibration and test."""

import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp import Grid

from fedcausal_app.common.arrays import sha256
from fedcausal_app.common.events import EventSink, tell
from fedcausal_app.common.windows import distinct_scales
from fedcausal_app.datasets.checks.seen import SEEN, remember_seen
from fedcausal_app.datasets.images.reader import Reader
from fedcausal_app.datasets.images.stacks import common_case_depth
from fedcausal_app.diagnostics.analysis import Analysis
from fedcausal_app.evaluation.forecast import forecast_from
from fedcausal_app.evaluation.metrics import Metrics
from fedcausal_app.evaluation.multi_label import with_findings_named
from fedcausal_app.evaluation.selection import SCORE_NAMES, selection_score
from fedcausal_app.experiment import checkpoint, notices, tensorboard
from fedcausal_app.experiment.mlflow_log import update_mlflow
from fedcausal_app.inference.model_files import save_model
from fedcausal_app.inference.model_spec import ReaderSpec
from fedcausal_app.methods.rounds import ServerState
from fedcausal_app.protocol.replies import AnalysisSums
from fedcausal_app.server.delivery import deliver
from fedcausal_app.server.history import History, KeptRound
from fedcausal_app.server.scoring import analyse_at_sources, score_at_targets
from fedcausal_app.stored.files import write_json
from fedcausal_app.stored.run_folder import RunFolder, warnings_of_faults
from fedcausal_app.strategies import SiteStrategy

_SECONDS_BETWEEN_REPORTS = 600
_NO_GAIN = (
    "No round did better at the sources than the model that the run started from, so its weights "
    "are kept as they were. More rounds may help: fedcausal resume --rounds N."
)


def train_and_test(
    strategy: SiteStrategy,
    resumed: History | None,
    grid: Grid,
    folder: RunFolder,
    report: EventSink,
    write_report: Callable[[], None],
    trained_on: list[str],
) -> dict[str, Any]:
    """Train, save and test the model, and return that part of `result.json`."""
    settings, federation, started = strategy.settings, strategy.federation, time.monotonic()
    if resumed:
        tell("note", f"Going on after round {resumed.rounds_done}")
        started -= sum(r["seconds"] for r in (*resumed.records, resumed.unscored) if r)
    kept = _train(strategy, resumed, grid, folder, report, write_report)

    report({"event": "status", "text": f"Testing round {kept.number}"})

    ask = partial(analyse_at_sources, strategy.exchange, grid, kept.weights)
    policy, domains = federation.policy, {s: federation.sites[s].domain for s in federation.sources}
    is_pooled = not policy.reveals(AnalysisSums, "sums")
    may_ask, task = policy.allows(AnalysisSums), strategy.method.task
    analysis = Analysis(domains, ask if may_ask else None, is_pooled, settings.threads, task)
    analysis.of_sources()

    def test() -> dict[str, Metrics]:
        state = ServerState(kept.weights, analysis.calibration.familiar)
        temperatures = 1.0, analysis.calibration.temperature
        scores, sums = score_at_targets(strategy.exchange, grid, state, temperatures)
        analysis.of_targets(sums)
        return scores

    def save() -> None:
        folder.retire_result()
        scales = distinct_scales(federation.scales.values())
        reader = ReaderSpec.of(replace(Reader.of(settings), window=federation.window, known=scales))
        depth = common_case_depth(federation.sites[name].case_depth for name in federation.sources)
        save_model(
            folder.path / "model",
            strategy.method,
            federation.plan,
            classes=federation.classes,
            weights=kept.weights,
            calibration=analysis.calibration,
            skipped=analysis.skipped,
            reader=reader.model_copy(update={"case_depth": depth}),
            trained_on=trained_on,
            precision=federation.precision,
        )
        if not federation.is_deployed:
            remember_seen(folder.path / SEEN, sha256(kept.weights))

    if (folder.path / "result.json").exists():  # the old model serves until the new is tested
        tests = test()
        save()
    else:  # a test that fails then still leaves a model
        save()
        tests = test()
    write_json(folder.path / "analysis.json", analysis.found)
    undelivered = []
    if federation.is_deployed:
        report({"event": "status", "text": "Sending the model to the sites"})
        description = (folder.path / "model" / "model.json").read_text(encoding="utf-8")
        familiar = analysis.calibration.familiar
        undelivered = deliver(strategy.exchange, grid, description, kept.weights, familiar)
    validation = kept.validation
    if validation and task.is_multi_label:
        validation = with_findings_named(validation, federation.classes)
    mixed_up = strategy.exchange.mixed_up
    is_misled = any(mixed_up.get(name) for name in federation.sources)
    forecast = None if is_misled else strategy.method.forecast(strategy.history.state)
    is_start_kept = settings.start_from and settings.rounds and not (kept.number or settings.frozen)
    untested = [name for name in federation.targets if federation.is_deployed and name not in tests]
    return {
        "selected_round": kept.number,
        "selected_weights_sha256": sha256(kept.weights),
        "final_weights_sha256": sha256(strategy.history.state.weights),
        "validation": validation,
        "tests": tests,
        "absent_targets": untested,
        "undelivered": undelivered,
        "choices": strategy.method.choices(strategy.history.state),
        "forecast": None if forecast is None else forecast_from(forecast, kept.validation),
        "calibrated": analysis.found["temperature"] is not None,
        "skipped": analysis.skipped,
        "warnings": [
            *notices.warnings_of_labels(federation, mixed_up),
            *notices.warnings_of_adapting(tests),
            *notices.warnings_of_model(settings, federation, analysis.found),
            *([_NO_GAIN] if is_start_kept else []),
            *warnings_of_faults(strategy.history.records),
            *analysis.skipped,
            *analysis.warnings,
            *(f"Target {name!r} was absent. `fedcausal resume` tests it." for name in untested),
            *(
                f"Site {name!r} lacks the model. `fedcausal resume` sends it."
                for name in undelivered
            ),
        ],
        "seconds": round(time.monotonic() - started, 1),
    }


def _train(
    strategy: SiteStrategy,
    resumed: History | None,
    grid: Grid,
    folder: RunFolder,
    report: EventSink,
    write_report: Callable[[], None],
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
        if settings.mlflow:
            update_mlflow(folder.path, run_id)
        if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            write_report()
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


def _round_event(history: History, rounds: int, select_by: str) -> dict[str, Any]:
    recent = [*history.records[-9:], *([history.unscored] if history.unscored else [])]
    scored = next((r for r in reversed(history.records) if r["validation"]), None)
    return {
        "event": "round",
        "round": history.rounds_done,
        "rounds": rounds,
        "score": scored and selection_score(scored["validation"], select_by),
        "scored_round": scored and scored["round"],
        "score_name": SCORE_NAMES[select_by],
        "seconds_left": median(r["seconds"] for r in recent) * (rounds - history.rounds_done),
    }
