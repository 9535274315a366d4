"""The settings with which a stopped run goes on."""

from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any

from fedcausal_app.errors import InputError
from fedcausal_app.experiment.folder import as_stored, read_config
from fedcausal_app.privacy.budget import LEDGER, Budget
from fedcausal_app.settings import Settings
from fedcausal_app.settings.resolve import with_absolute_paths
from fedcausal_app.storage import damaged, read_json

# The content of `data` is checked, so it may move. The hardware can change the rounding.
CHANGEABLE = ("rounds", "engine", "cluster", "quorum", "round-timeout", "connect-timeout", "data")
CHANGEABLE_OUTPUT = ("out", "report", "report-images", "tensorboard")
CHANGEABLE_HARDWARE = ("device", "threads", "micro-batch")


def stored_settings(folder: Path, changes: Mapping[str, Any]) -> Settings:
    """The run's settings with `changes`. Any that would alter its course is refused by name."""
    if (stored := read_config(folder)) is None:
        raise InputError(f"There is no run in {folder}. Start one with `fedcausal run`.")
    settings = with_absolute_paths(
        Settings.from_flat(stored | dict(changes) | {"out": str(folder)})
    )

    origin, state = folder / "checkpoint" / "run.json", folder / "checkpoint" / "state.json"
    try:
        began = as_stored(read_json(origin)["settings"]) if origin.exists() else stored
        done = int(read_json(state)["round"]) if state.exists() else 0
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(origin.parent, error) from error
    old, new = Settings.from_flat(began).to_flat(), settings.to_flat()
    for key in sorted(
        (old.keys() | new.keys()) - {*CHANGEABLE, *CHANGEABLE_OUTPUT, *CHANGEABLE_HARDWARE}
    ):
        if _spelling(old.get(key)) != _spelling(new.get(key)):
            raise InputError(
                f"{key!r} was {old.get(key)} when the run began, and is now {new.get(key)}. "
                "Restore it, or start a new run."
            )
    if settings.rounds < done:
        raise InputError(f"The run has done {done} rounds already. Ask for {done} or more.")
    if settings.dp and state.exists() and settings.rounds > max(done, int(old["rounds"])):
        budget = Budget(settings.dp)
        budget.keep_in(state.with_name(LEDGER), must_exist=True)
        if not budget.left:
            raise InputError("The run has spent its privacy budget, so it cannot be extended.")
    return settings


def finished_result(settings: Settings) -> dict[str, Any] | None:
    """The run's result, unless there is more to do."""
    path = Path(settings.out) / "result.json"
    if not path.exists() or (result := read_json(path)).get("absent_targets"):
        return None
    return result if result.get("rounds") == settings.rounds else None


def _spelling(value: object) -> object:
    """YAML gives a method's settings as text."""
    if isinstance(value, list | tuple):
        return [str(item) for item in value] or "none"
    with suppress(InvalidOperation):
        return Decimal(str(value))
    return str(value).lower()
