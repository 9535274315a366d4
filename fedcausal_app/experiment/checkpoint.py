"""The server's state after each round."""

from pathlib import Path

from fedcausal_app.arrays import join, write_arrays
from fedcausal_app.storage import write_json
from fedcausal_app.strategies.history import History


def save_checkpoint(folder: Path, run_id: str, history: History) -> None:
    """Write the round's arrays, then the `state.json` that commits them, then tidy up.

    A stop at any moment leaves a `state.json` whose files are all there.
    """

    def arrays_of(number: int) -> Path:
        return folder / f"round-{number:06}.safetensors"

    state, kept, latest = history.state, history.kept, history.rounds_done
    if history.unscored is not None:  # a pass that only scores leaves the arrays as they are
        groups = {"weights": state.weights, "broadcast": state.broadcast, "memory": state.memory}
        write_arrays(arrays_of(latest), join(groups))
    write_json(
        folder / "state.json",
        {
            "run_id": run_id,
            "round": latest,
            "unscored": history.unscored,
            "kept": {"round": kept.number, "validation": kept.validation} if kept else None,
        },
    )
    needed = {arrays_of(latest), arrays_of(kept.number if kept else latest)}
    for path in set(folder.glob("round-*.safetensors")) - needed:
        path.unlink()
