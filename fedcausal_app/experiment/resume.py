"""The settings with which a stopped run goes on."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any

from fedcausal_app.common.names import folder_name
from fedcausal_app.errors import DamagedFileError, InputError
from fedcausal_app.experiment.checkpoint import load_origin
from fedcausal_app.inference.model_files import read_description
from fedcausal_app.planning.defaults import with_defaults
from fedcausal_app.privacy.budget import LEDGER, Budget
from fedcausal_app.server.federation import Origin
from fedcausal_app.settings import Settings
from fedcausal_app.settings.layers import with_absolute_paths
from fedcausal_app.settings.schema import AT_SITES, LOCAL_ENGINES
from fedcausal_app.settings.trust import check_code_of
from fedcausal_app.stored.files import damaged, read_json
from fedcausal_app.stored.result import RunResult, result_if_whole
from fedcausal_app.stored.run_folder import command_to_remove, read_config

# The content of `data` is checked, so it may move. The hardware can change the rounding.
CHANGEABLE = (
    "rounds",
    "engine",
    "cluster",
    "quorum",
    "round-timeout",
    "connect-timeout",
    "data",
    "images",
)
CHANGEABLE_OUTPUT = ("out", "report", "report-images", "tensorboard", "mlflow")
CHANGEABLE_HARDWARE = ("device", "threads", "micro-batch", "deterministic")


def stored_settings(folder: Path, changes: Mapping[str, Any], trust_code: bool = False) -> Settings:
    """The run's settings with `changes`. Any that would alter its course is refused by name."""
    if (stored := read_config(folder)) is None:
        raise InputError(f"There is no run in {folder}. Start one with `fedcausal run`.")
    settings = with_absolute_paths(
        Settings.from_flat(stored | dict(changes) | {"out": str(folder)})
    )
    check_code_of(settings, folder, trust_code)

    if not (folder / "config.yaml").exists():  # it was stopped before it had a plan
        return with_defaults(settings.given())
    state = folder / "checkpoint" / "state.json"
    began = load_origin(folder / "checkpoint").settings or stored
    try:
        states = [*folder.glob("checkpoint/state.json"), *folder.glob("alone/*/*/state.json")]
        done = max((int(read_json(path)["round"]) for path in states), default=0)
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(state.parent, error) from error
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


def as_planned(asked: Settings, origin: Origin) -> tuple[Settings, Origin]:
    """The stored plan's settings and origin, with what `asked` may change of them."""
    given, planned = asked.given(), origin.settings
    changes = {
        key: given[key]
        for key in (*CHANGEABLE, *CHANGEABLE_OUTPUT, *CHANGEABLE_HARDWARE)
        if key in given and _spelling(given[key]) != _spelling(planned.get(key))
    }
    settings = Settings.from_flat(planned | changes)
    with suppress(InputError):  # it has no model yet, or one that will be written again
        spec = read_description(Path(asked.out, "model", "model.json"))
        origin = replace(origin, preprocessing=spec.preprocessing)
    return settings, replace(origin, given=origin.given and origin.given | changes)


def finished_result(settings: Settings) -> RunResult | None:
    """The run's result, unless there is more to do."""
    result = result_if_whole(Path(settings.out))
    is_finished = result and result["rounds"] == settings.rounds
    owes_sites = result and (result.get("absent_targets") or result.get("undelivered"))
    return result if is_finished and not owes_sites else None


def check_resumable(settings: Settings) -> None:
    """Refuse a run that has lost what it needs to go on. It would start anew, over its own work."""
    folder = Path(settings.out)
    checkpoint, rounds = folder / "checkpoint", folder / "rounds.jsonl"
    needed = {}
    if settings.method == "local":
        result = result_if_whole(folder)
        for site in result.get("alone", ()) if result else ():
            needed[folder / "alone" / folder_name(site) / "config.yaml"] = f"the run of {site!r}"
    elif (rounds.exists() and rounds.stat().st_size) or any(
        (folder / name).exists() for name in ("result.json", "model")
    ):
        needed[checkpoint / "state.json"] = "its checkpoint"
    if settings.dp and (folder / "config.yaml").exists():
        needed = {checkpoint / LEDGER: "the record of the privacy budget that it spent"} | needed
        is_simulated = settings.data != AT_SITES and settings.engine in LOCAL_ENGINES
        if is_simulated and (checkpoint / "run.json").exists():
            needed[folder / "sites" / "secret"] = "its sites' private state"
    for path, what in needed.items():
        if not path.exists():
            raise DamagedFileError(
                f"The run cannot go on without {what}, {path}. Restore it, or start a new run in "
                "another folder.",
                path,
            )


def check_not_revoked(settings: Settings, registered: Collection[str]) -> None:
    """Refuse to go on from weights that hold the data of a source that has been revoked."""
    sites = load_origin(Path(settings.out, "checkpoint")).sites if all(registered) else None
    for name, site in (sites or {}).items():
        if site.role == "source" and name not in registered:
            raise InputError(
                f"Site {name!r} has been revoked, and the run's weights hold its data. For a model "
                f"without it: {command_to_remove(name, settings.out)}"
            )


def _spelling(value: object) -> object:
    """YAML gives a method's settings as text."""
    if isinstance(value, list | tuple):
        return [str(item) for item in value] or "none"
    with suppress(InvalidOperation):
        return Decimal(str(value))
    return str(value).lower()
