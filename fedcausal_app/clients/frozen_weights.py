"""A site's copy of the parameters that do not train, and that requests therefore leave out."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from fedcausal_app.common.arrays import Arrays, sha256
from fedcausal_app.errors import InputError
from fedcausal_app.stored.arrays import read_arrays, write_arrays


class FrozenWeights:
    """Finds them by hash: on disk if the server once sent them, or else by `build(classes)`."""

    def __init__(self, folder: Path, build: Callable[[list[str]], Arrays]) -> None:
        self._path, self._build = folder / "frozen.safetensors", build
        self._held: dict[str, Arrays] = {}

    def keep(self, weights: Arrays) -> None:
        """Store what the server sent. The next request may reach another process."""
        write_arrays(self._path, weights, sole_writer=False)

    def find(self, digest: str, classes: list[str]) -> Arrays | None:
        """The weights with this hash, or `None` if the site does not have them."""
        for source in (partial(read_arrays, self._path), partial(self._build, classes)):
            if digest not in self._held:
                with suppress(InputError):  # absent, damaged, or not to be downloaded
                    weights = source()
                    self._held = {sha256(weights): weights}
        return self._held.get(digest)
