"""The server's state after each round, and what the run began with."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, FiniteFloat, TypeAdapter

from fedcausal_app.common.arrays import Arrays, join, select
from fedcausal_app.errors import InputError
from fedcausal_app.methods.rounds import ServerState
from fedcausal_app.server.checks import fault_in_layout
from fedcausal_app.server.federation import Origin
from fedcausal_app.server.history import History, KeptRound
from fedcausal_app.stored import migrations
from fedcausal_app.stored.arrays import read_arrays, write_arrays
from fedcausal_app.stored.files import damaged, read_json, write_json
from fedcausal_app.stored.run_folder import read_rounds


class _Scores(BaseModel, strict=True):
    accuracy: FiniteFloat
    balanced_accuracy: FiniteFloat
    loss: FiniteFloat


class _SiteLog(BaseModel, strict=True):
    train: dict[str, FiniteFloat] | None = None
    validation: _Scores | None = None


class _Record(BaseModel, strict=True):
    """What a resumed run reads of a round."""

    round: int
    seconds: FiniteFloat
    sites: dict[str, _SiteLog]
    validation: _Scores | None = None
    absent: dict[str, str] = {}
    rejected: dict[str, str] = {}


_RECORDS, _SCORES, _ORIGIN = TypeAdapter(list[_Record]), TypeAdapter(_Scores), TypeAdapter(Origin)


def save_origin(folder: Path, origin: Origin) -> None:
    """Write `run.json`: what a resumed run must find unchanged."""
    content = _ORIGIN.dump_python(origin, exclude={"preprocessing", "caveat", "approved"})
    write_json(folder / "run.json", {"format": migrations.ORIGIN_FORMAT, **content})


def load_origin(folder: Path) -> Origin:
    """What `save_origin` wrote."""
    for path in (folder / "run.json", folder / "state.json"):
        if path.exists():
            try:
                content = read_json(path, migrations.ORIGIN_FORMAT)
                has_rounds = (folder / "state.json").exists()
                return _ORIGIN.validate_python(migrations.origin(content, has_rounds))
            except InputError:
                raise
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise damaged(path, ValueError("it is not a checkpoint's")) from error
    return Origin()


def _arrays_of(folder: Path, number: int) -> Path:
    return folder / f"round-{number:06}.safetensors"


def save_checkpoint(folder: Path, run_id: str, history: History) -> None:
    """Write the round's arrays, then the `state.json` that commits them, then tidy up.

    A stop at any moment leaves a `state.json` whose files are all there.
    """
    state, kept, latest = history.state, history.kept, history.rounds_done
    if history.unscored is not None:  # a pass that only scores leaves the arrays as they are
        groups = {"weights": state.weights, "broadcast": state.broadcast, "memory": state.memory}
        write_arrays(_arrays_of(folder, latest), join(groups), checked=True)
    write_json(
        folder / "state.json",
        {
            "run_id": run_id,
            "round": latest,
            "unscored": history.unscored,
            "kept": {"round": kept.number, "validation": kept.validation} if kept else None,
            "with_state": sorted(history.with_state),
        },
    )
    needed = {_arrays_of(folder, latest), _arrays_of(folder, kept.number if kept else latest)}
    for path in set(folder.glob("round-*.safetensors")) - needed:
        path.unlink()


def kept_state(folder: Path) -> ServerState:
    """The weights of the best round so far, and what went to the sites beside them.

    That is the latest round if no trained one has been scored yet.
    """
    state = read_json(folder / "state.json")
    records = read_rounds(folder.parent, state["round"] - (state["unscored"] is not None))
    is_scored = any(record["round"] and record["validation"] for record in records)
    arrays = read_arrays(_arrays_of(folder, (state["kept"] if is_scored else state)["round"]))
    return ServerState(select(arrays, "weights"), select(arrays, "broadcast"))


def load_checkpoint(folder: Path, initial: Arrays) -> History | None:
    """The history of the last committed round, if there is one. `initial` gives the model."""
    path = folder / "state.json"
    if not path.exists():
        return None

    def state_of(number: int) -> ServerState:
        arrays = read_arrays(_arrays_of(folder, number))
        weights = select(arrays, "weights")
        if fault_in_layout(weights, initial):
            raise InputError(
                f"The checkpoint in {folder} is of another model than the run's backbone and "
                "classes give now. Restore them, or start a new run."
            )
        ordered = {name: weights[name] for name in initial}  # sums follow this order
        return ServerState(ordered, select(arrays, "broadcast"), select(arrays, "memory"))

    stored: dict[str, Any] = read_json(path)
    try:
        latest, unscored, kept = int(stored["round"]), stored["unscored"], stored["kept"]
        records = read_rounds(folder.parent, latest - (unscored is not None))
        if kept:
            kept = KeptRound(kept["round"], kept["validation"], state_of(kept["round"]).weights)
        if unscored is not None and unscored["round"] != latest:
            raise ValueError("its rounds disagree")
        history = History(
            state_of(latest), records, unscored, kept, set(map(str, stored.get("with_state", ())))
        )
        _RECORDS.validate_python([*records, *([unscored] if unscored else [])])
        if kept and kept.validation is not None:
            _SCORES.validate_python(kept.validation)
            next(
                record
                for record in records
                if record["round"] == kept.number and record["validation"]
            )
    except InputError:
        raise
    except (AttributeError, KeyError, OverflowError, StopIteration, TypeError, ValueError) as error:
        raise damaged(path, error) from error
    return history
