"""What a site keeps between a run's requests, and how it notices that its images have changed."""

import hmac
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from fedcausal_app.common.arrays import Arrays, sha256
from fedcausal_app.common.names import folder_name
from fedcausal_app.datasets import SiteData
from fedcausal_app.errors import InputError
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


def fingerprint(data: SiteData, key: bytes) -> str:
    """A keyed hash of the images and labels. With a secret `key`, it shows only a change."""
    digest = hmac.new(key, json.dumps(data.classes).encode(), "sha256")
    for split in data.splits.values():
        digest.update(split.labels.tobytes())
        for case in () if split.cases is None else split.cases:
            digest.update(case.content.encode())
        for chunk in split.chunks(256):
            digest.update(chunk.data)
    return digest.hexdigest()
