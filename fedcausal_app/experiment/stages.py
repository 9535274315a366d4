"""A run's rounds with their checkpoints, and then the kept model's calibration and test."""

import time
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp import Grid

from fedcausal_app.common.arrays import sha256
from fedcausal_app.common.events import emit, tell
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
from fedcausal_app.methods.configurable import call_hook
from fedcausal_app.methods.rounds import ServerState
from fedcausal_app.protocol.replies import AnalysisSums
from fedcausal_app.server.delivery import deliver
from fedcausal_app.server.federation import Origin
from fedcausal_app.server.history import History, KeptRound
from fedcausal_app.server.scoring import analyse_at_sources, score_at_targets
from fedcausal_app.server.warm_start import WarmStart
from fedcausal_app.settings import Settings
from fedcausal_app.stored.files import write_json
from fedcausal_app.stored.result import Outcome
from fedcausal_app.stored.run_folder import RunFolder, warnings_of_faults
from fedcausal_app.strategies import SiteStrategy

_SECONDS_BETWEEN_REPORTS = 600
_NO_GAIN = (
    "No round did better at the sources than the model that the run started from, so its weights "
    "are kept as they were. More rounds may help: fedcausal resume --rounds N."
)


@dataclass(frozen=True)
class Experiment:
    """A run whose sites have answered, and whose plan is final."""

    strategy: SiteStrategy
    grid: Grid
    folder: RunFolder
    origin: Origin
    start: WarmStart | None  # the whole model that it takes its first weights from

    @property
    def trained_on(self) -> list[str]:
        """Whose data its model holds, also through `start-from`."""
        return sorted({*self.origin.inherited, *self.strategy.federation.contributors})


def train_and_test(run: Experiment, resumed: History | None) -> Outcome:
    """Train, and then calibrate, save, test and deliver the kept model."""
    strategy, federation, started = run.strategy, run.strategy.federation, time.monotonic()
    if resumed:
        tell("note", f"Going on after round {resumed.rounds_done}")
        started -= sum(r["seconds"] for r in (*resumed.records, resumed.unscored) if r)
    kept = _train(run, resumed)
    emit({"event": "status", "text": f"Testing round {kept.number}"})
    analysis = _calibrate(run, kept)
    if (run.folder.path / "result.json").exists():  # the old model serves until the new is tested
        tests = _test(run, kept, analysis)
        _save(run, kept, analysis)
    else:  # a test that fails then still leaves a model
        _save(run, kept, analysis)
        tests = _test(run, kept, analysis)
    write_json(run.folder.path / "analysis.json", analysis.found)
    undelivered = _deliver(run, kept, analysis) if federation.is_deployed else []

    settings, task = strategy.settings, strategy.method.task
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
        "choices": call_hook(strategy.method.choices, strategy.history.state),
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


def write_run_report(settings: Settings) -> None:
    """Write the run's report.html, if it wants one. A failure is only a warning."""
    if settings.report:
        from fedcausal_app.experiment.reports import report_during_run, report_quietly

        report_quietly(report_during_run, Path(settings.out))


def _train(run: Experiment, resumed: History | None) -> KeptRound:
    strategy, folder, reported = run.strategy, run.folder, time.monotonic()
    settings = strategy.settings

    def after_round(history: History) -> None:
        nonlocal reported
        folder.log_rounds(history.records)
        run_id = strategy.federation.plan.run_id
        checkpoint.save_checkpoint(folder.checkpoint, run_id, history)
        emit(_round_event(history, settings.rounds, settings.select_by))
        if scalars:
            scalars.log(history.records)
        if settings.mlflow:
            update_mlflow(folder.path, run_id)
        if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            write_run_report(settings)
            reported = time.monotonic()

    strategy.after_round = after_round
    with (
        closing(tensorboard.TensorBoardLog(folder.path / "tensorboard"))
        if settings.tensorboard
        else nullcontext() as scalars
    ):
        if resumed:
            strategy.history = resumed
            strategy.run_rounds(run.grid)
        else:
            strategy.start(run.grid, ArrayRecord())
    assert strategy.history.kept is not None  # at least one round has been scored
    return strategy.history.kept


def _calibrate(run: Experiment, kept: KeptRound) -> Analysis:
    strategy, federation = run.strategy, run.strategy.federation
    ask = partial(analyse_at_sources, strategy.exchange, run.grid, kept.weights)
    analysis = Analysis(
        {name: federation.sites[name].domain for name in federation.sources},
        ask if federation.policy.allows(AnalysisSums) else None,
        not federation.policy.reveals(AnalysisSums, "sums"),
        strategy.settings.threads,
        strategy.method.task,
    )
    analysis.of_sources()
    return analysis


def _test(run: Experiment, kept: KeptRound, analysis: Analysis) -> dict[str, Metrics]:
    state = ServerState(kept.weights, analysis.calibration.familiar)
    temperatures = 1.0, analysis.calibration.temperature
    scores, sums = score_at_targets(run.strategy.exchange, run.grid, state, temperatures)
    analysis.of_targets(sums)
    return scores


def _save(run: Experiment, kept: KeptRound, analysis: Analysis) -> None:
    settings, federation = run.strategy.settings, run.strategy.federation
    run.folder.retire_result()
    scales = distinct_scales(federation.scales.values())
    reader = ReaderSpec.of(replace(Reader.of(settings), window=federation.window, known=scales))
    depth = common_case_depth(federation.sites[name].case_depth for name in federation.sources)
    save_model(
        run.folder.path / "model",
        run.strategy.method,
        federation.plan,
        classes=federation.classes,
        weights=kept.weights,
        calibration=analysis.calibration,
        skipped=analysis.skipped,
        reader=reader.model_copy(update={"case_depth": depth}),
        trained_on=run.trained_on,
        precision=federation.precision,
    )
    if not federation.is_deployed:
        remember_seen(run.folder.path / SEEN, sha256(kept.weights))


def _deliver(run: Experiment, kept: KeptRound, analysis: Analysis) -> list[str]:
    emit({"event": "status", "text": "Sending the model to the sites"})
    description = (run.folder.path / "model" / "model.json").read_text(encoding="utf-8")
    familiar = analysis.calibration.familiar
    return deliver(run.strategy.exchange, run.grid, description, kept.weights, familiar)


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
