"""The Flower ServerApp: one run, with its settings taken from the run config."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedcausal_app.engines.inline import InlineGrid
from fedcausal_app.experiment.conduct import conduct
from fedcausal_app.experiment.progress import server_reporting
from fedcausal_app.settings import resolve

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    with server_reporting() as report:
        settings = resolve(context.run_config)
        conduct(settings, InlineGrid() if settings.engine == "inline" else grid, report)
