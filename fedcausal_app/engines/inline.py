"""The `inline` engine: the server calls the ClientApp directly, in this process."""

from flwr.clientapp import ClientApp

from fedcausal_app import client_app
from fedcausal_app._flower.grids import InProcessGrid
from fedcausal_app.clients.simulated import runtime_for
from fedcausal_app.common.events import EventSink
from fedcausal_app.experiment.lifecycle import announce_plan, run_experiment
from fedcausal_app.settings import Settings


class InlineGrid(InProcessGrid):
    """A Flower `Grid` of `nodes` nodes that run `app` in this process, one after another."""

    def __init__(self, nodes: int = 1, app: ClientApp = client_app.app) -> None:
        super().__init__(nodes, app)


def run_inline(settings: Settings, sink: EventSink, resume: bool = False) -> None:
    """Do a whole run in this process, one site after another."""
    try:
        run_experiment(settings, InlineGrid(), sink, resume)
    finally:
        runtime_for.cache_clear()  # frees the images and the GPU memory


def plan_inline(settings: Settings, sink: EventSink) -> None:
    """Make and report a run's plan in this process."""
    try:
        announce_plan(settings, InlineGrid(), sink)
    finally:
        runtime_for.cache_clear()
