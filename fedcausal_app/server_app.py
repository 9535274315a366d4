"""The Flower ServerApp: one run, with its settings taken from the run config."""

import json
import os
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedcausal_app import client_app
from fedcausal_app._flower.grids import InProcessGrid, is_remote, retry_parts_sooner
from fedcausal_app.clients.encoding_time import announce_encoding
from fedcausal_app.common.events import listening
from fedcausal_app.errors import InputError
from fedcausal_app.experiment.census import take_census
from fedcausal_app.experiment.lifecycle import report_plan, run_experiment
from fedcausal_app.experiment.progress import server_reporting
from fedcausal_app.experiment.resume import check_not_revoked, stored_settings
from fedcausal_app.experiment.site_scores import score_at_sites
from fedcausal_app.experiment.update import updated_settings
from fedcausal_app.planning.defaults import with_defaults
from fedcausal_app.planning.flags import resolve
from fedcausal_app.settings import Settings
from fedcausal_app.settings.layers import gather

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Start or resume the run that the run config describes."""
    retry_parts_sooner()
    config = dict(context.run_config)
    # `fedcausal run` sends the settings as it has resolved them, and reads events from the log.
    order = json.loads(str(config.pop("order", "{}")))
    with server_reporting(to_log=bool(order)) as report:
        if order.get("census"):
            with listening(report):
                found = take_census(Settings.from_flat(order["settings"]), grid)
            return report({"event": "counted", "found": found})
        if model := order.get("evaluate"):
            with listening(report):
                found = score_at_sites(Path(model), Settings.from_flat(order["settings"]), grid)
            return report({"event": "counted", "found": found})
        if folder := config.pop("resume", ""):
            changes = order.get("changes") or gather(config)
            trusts = bool(order.get("trust-code"))
            settings = stored_settings(Path(str(folder)).absolute(), changes, trusts)
        elif update := order.get("update"):
            with listening(report):
                settings = updated_settings(Path(update.pop("run")), **update)
        elif order:
            settings = with_defaults(order["settings"])
        else:
            settings = resolve(config, is_deployed=is_remote(grid))
        if order.get("dry-run"):
            return report_plan(settings, grid, report)
        _check_place(Path(settings.out))
        if not order and not is_remote(grid):  # `flwr run`, simulating on this machine
            with listening(report):
                announce_encoding([settings])
        grid = InProcessGrid(1, client_app.app) if settings.engine == "inline" else grid
        resume = bool(folder or order.get("resume"))
        if resume and "registered" in order:
            check_not_revoked(settings, order["registered"])
        run_experiment(settings, grid, report, resume, order.get("given"))
    return None


def _check_place(out: Path) -> None:
    """A confined server can write few folders, and what it writes in its own /tmp is lost."""
    runs = os.environ.get("FEDCAUSAL_RUNS")
    if runs and not out.resolve().is_relative_to(Path(runs).resolve()):
        raise InputError(f"This server keeps its runs in {runs}. Give --out {Path(runs, out.name)}")
