"""One run of a comparison: resume it from its folder, and never delete what that holds."""

from contextlib import suppress
from pathlib import Path

from fedcausal_app.datasets.listing.snapshot import Snapshot, holding_to
from fedcausal_app.engines.inline import run_inline
from fedcausal_app.errors import DamagedFileError, InputError
from fedcausal_app.experiment.alone import model_folders
from fedcausal_app.experiment.answers import read_answers
from fedcausal_app.settings import Settings
from fedcausal_app.stored.files import set_aside
from fedcausal_app.stored.result import read_result, result_if_whole
from fedcausal_app.stored.run_folder import has_begun, record_failure


def attempt(run: Settings, threads: int, snapshot: Snapshot | None) -> None:
    """Do a run inline, and leave its result or its error in its folder.

    The run fails if its data differs from `snapshot`, which the comparison took at its start.
    """
    folder = Path(run.out)
    changes = {"engine": "inline", "threads": run.threads or threads, "report": False}
    with holding_to(snapshot):
        try:
            _finish(run.model_copy(update=changes), folder)
        except Exception as error:
            record_failure(folder, error)
            return
        with suppress(InputError, OSError):  # the comparison tries again, and says what is wrong
            for model_folder in model_folders(folder, read_result(folder)):
                read_answers(model_folder)


def _finish(run: Settings, folder: Path) -> None:
    result_if_whole(folder)  # sets a damaged result aside, to be remade from the checkpoint
    (folder / "error.txt").unlink(missing_ok=True)  # of an earlier attempt
    try:
        run_inline(run, lambda event: None, resume=has_begun(folder))
    except DamagedFileError as error:
        if not (error.path and error.path.is_relative_to(folder)):
            raise
        if run.dp:  # a fresh start would spend the budget a second time
            raise InputError(f"{error} A private run is not done again by itself.") from error
        record_failure(folder, error)
        set_aside(folder)
        run_inline(run, lambda event: None)
