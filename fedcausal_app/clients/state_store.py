"""A site's private state, on its own disk."""

from pathlib import Path

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.common.names import folder_name
from fedcausal_app.stored.arrays import read_arrays, write_arrays


class StateStore:
    """One file for each round, so that a round can be repeated from the state before it."""

    def __init__(self, root: Path, run_id: str, site: str) -> None:
        self.folder = root / folder_name(run_id) / folder_name(site)

    def has(self, number: int) -> bool:
        """Whether the state after round `number` is stored."""
        return number in self._files()

    def load(self, before: int) -> Arrays:
        """The newest state from a round earlier than `before`; empty on a first visit."""
        files = self._files()
        earlier = [number for number in files if number < before]
        return read_arrays(files[max(earlier)]) if earlier else {}

    def save(self, number: int, state: Arrays, before: int | None = None) -> bool:
        """Store round `number`, and say whether there was anything to store.

        What `load(before)` gave stays, as the server may yet lose or reject this round.
        """
        files = self._files()
        if not state and not files:
            return False
        write_arrays(self.folder / f"round-{number:06}.safetensors", state, checked=True)
        previous = max((other for other in files if other < (before or number)), default=None)
        for other, path in files.items():
            if other not in (previous, number):
                path.unlink()
        return True

    def _files(self) -> dict[int, Path]:
        paths = self.folder.glob("round-*.safetensors")
        return {int(path.stem.removeprefix("round-")): path for path in paths}
