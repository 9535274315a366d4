"""Each round's scalars, for TensorBoard."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from fedcausal_app.errors import InputError
from fedcausal_app.evaluation.selection import mean_over_sites
from fedcausal_app.server.history import RoundRecord
from fedcausal_app.stored.files import make_private_folder


def check_installed() -> None:
    """Raise `InputError` if TensorBoard is not installed."""
    if not find_spec("tensorboard"):
        raise InputError("'tensorboard' needs its package. Run: pip install tensorboard")


def scalars_of(record: RoundRecord) -> dict[str, float]:
    """A round's numbers, by names such as `validation/accuracy`."""
    losses = mean_over_sites(log.get("train", {}) for log in record["sites"].values())
    groups = {"validation": record["validation"] or {}, "train": losses}
    groups |= {"bytes": record["bytes"], "time": {"seconds": record["seconds"]}}
    return {f"{group}/{k}": v for group, values in groups.items() for k, v in values.items()}


class TensorBoardLog:
    """Writes a run's rounds as TensorBoard events in `folder`."""

    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        make_private_folder(folder)
        for path in folder.glob("events.out.tfevents.*"):  # a resumed run logs its rounds again
            path.unlink()
        self._writer, self._logged = SummaryWriter(str(folder)), 0

    def log(self, records: Sequence[RoundRecord]) -> None:
        """Write the records that are new since the last call."""
        for record in records[self._logged :]:
            for name, value in scalars_of(record).items():
                self._writer.add_scalar(name, value, record["round"])
        self._logged = len(records)
        self._writer.flush()

    def close(self) -> None:
        """Close the events file."""
        self._writer.close()
