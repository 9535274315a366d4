"""Where a run executes: in this process (`inline`), or in Flower's simulation (`ray`)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fedcausal_app.errors import InputError, RunError, as_run_error

if TYPE_CHECKING:
    from fedcausal_app.events import Report
    from fedcausal_app.settings import Settings


def launch(settings: Settings, report: Report) -> None:
    """Check the input, cheapest check first, and then run to the end."""
    from fedcausal_app.datasets import open_data
    from fedcausal_app.events import listening
    from fedcausal_app.experiment.folder import RunFolder

    RunFolder(settings).check_free()
    with listening(report):  # a card may download
        sources = len(open_data(settings).sources)
    try:
        if settings.engine == "inline":
            from fedcausal_app.engines.inline import run_inline

            run_inline(settings, report)
        else:
            from fedcausal_app.engines.simulation import run_simulation

            run_simulation(settings, sources, report)
    except (InputError, RunError):
        raise
    except Exception as error:
        raise as_run_error(error) from error
