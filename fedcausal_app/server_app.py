"""The Flower ServerApp: one run, which the run config describes."""

import os
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedcausal_app import client_app
from fedcausal_app._flower.grids import InProcessGrid, is_remote, retry_parts_sooner
from fedcausal_app.clients.encoding_time import announce_encoding
from fedcausal_app.common.events import EventSink, listening
from fedcausal_app.errors import InputError
from fedcausal_app.experiment.census import take_census
from fedcausal_app.experiment.lifecycle import announce_plan, run_experiment
from fedcausal_app.experiment.orders import (
    CountOrder,
    EvaluateOrder,
    Order,
    ResumeOrder,
    TrainOrder,
    UpdateOrder,
    read_order,
)
from fedcausal_app.experiment.progress import server_reporting
from fedcausal_app.experiment.resume import check_not_revoked, stored_settings
from fedcausal_app.experiment.site_scores import score_at_sites
from fedcausal_app.experiment.update import updated_settings
from fedcausal_app.planning.defaults import with_defaults
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.settings import Settings
from fedcausal_app.settings.layers import gather

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Do what one of our commands has ordered, or else the run that `flwr run` was given."""
    retry_parts_sooner()
    config = dict(context.run_config)
    order = config.pop("order", "")
    with server_reporting(to_log=bool(order)) as sink, listening(sink):
        if order:
            _carry_out(read_order(str(order)), grid, sink)
            return
        if folder := config.pop("resume", ""):
            settings = stored_settings(Path(str(folder)).absolute(), gather(config))
        else:
            settings = resolve(config, is_deployed=is_remote(grid))
        _check_place(settings)
        if not is_remote(grid):
            announce_encoding([settings])
        if settings.engine == "inline":
            grid = InProcessGrid(1, client_app.app)
        run_experiment(settings, grid, sink, resume=bool(folder))


def _carry_out(order: Order, grid: Grid, sink: EventSink) -> None:
    match order:
        case CountOrder():
            found = take_census(Settings.from_flat(order.settings), grid)
            sink({"event": "counted", "found": found})
        case EvaluateOrder():
            found = score_at_sites(Path(order.model), Settings.from_flat(order.settings), grid)
            sink({"event": "counted", "found": found})
        case TrainOrder(is_dry=True):
            announce_plan(with_defaults(order.settings), grid, sink)
        case TrainOrder():
            settings = with_defaults(order.settings)
            _check_place(settings)
            if order.resume and order.registered is not None:
                check_not_revoked(settings, order.registered)
            run_experiment(settings, grid, sink, order.resume, order.given)
        case ResumeOrder():
            settings = stored_settings(Path(order.run), order.changes, order.trust_code)
            _check_place(settings)
            check_not_revoked(settings, order.registered)
            run_experiment(settings, grid, sink, resume=True)
        case UpdateOrder():
            settings = updated_settings(order)
            _check_place(settings)
            run_experiment(settings, grid, sink)


def _check_place(settings: Settings) -> None:
    """A confined server can write few folders, and what it writes in its own /tmp is lost."""
    runs, out = os.environ.get("FEDCAUSAL_RUNS"), Path(settings.out)
    if runs and not out.resolve().is_relative_to(Path(runs).resolve()):
        raise InputError(f"This server keeps its runs in {runs}. Give --out {Path(runs, out.name)}")
