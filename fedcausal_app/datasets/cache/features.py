"""Feature vectors on disk, found by the content of their image. All runs and processes share them.

A shard is written once and named by its hash, so a damaged one is noticed and made again.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import safetensors
from filelock import FileLock
from numpy.typing import NDArray

from fedcausal_app.common.arrays import Arrays, sha256
from fedcausal_app.errors import InputError
from fedcausal_app.stored.arrays import read_arrays, write_arrays
from fedcausal_app.stored.cache import mark_used, writing_cache
from fedcausal_app.stored.files import cache_folder, json_sha256

Features = NDArray[np.float32]


class FeatureCache:
    """A frozen encoder's features on disk, looked up by each image's digest.

    `recipe` is any JSON value that holds all that decides the features, other than the pixels.
    """

    def __init__(self, recipe: object) -> None:
        self._folder = cache_folder() / "features" / json_sha256(recipe)
        self._places: dict[bytes, tuple[Path, int]] = {}  # an image's shard and row
        self._indexed: set[Path] = set()

    @contextmanager
    def locked(self, digests: Sequence[bytes]) -> Iterator[None]:
        """Make other processes that want the same images wait, instead of encoding them too."""
        name = hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:2]
        with writing_cache(self._folder):
            held = FileLock(self._folder / f"{name}.lock").acquire()
        with held:
            yield

    def lacking(self, digests: Sequence[bytes]) -> list[bytes]:
        """The digests for which the cache has no features."""
        self._index_new_shards()
        return [digest for digest in digests if digest not in self._places]

    def read(self, digests: Sequence[bytes], out: Features) -> list[int]:
        """Fill `out` with what the cache has, and return the positions that it lacks."""
        self._index_new_shards()
        missing, wanted = [], defaultdict(list)
        for position, digest in enumerate(digests):
            if place := self._places.get(digest):
                wanted[place[0]].append((position, place[1]))
            else:
                missing.append(position)
        for path, pairs in wanted.items():
            positions, rows = np.array(pairs).T
            if (features := self._open(path)) is None:
                missing += positions.tolist()
            else:
                out[positions] = features[rows]
        return sorted(missing)

    def write(self, digests: Sequence[bytes], features: Features) -> None:
        """Store the features of these images as one new shard."""
        images = np.frombuffer(b"".join(digests), np.uint8).reshape(len(digests), -1)
        shard: Arrays = {"images": images, "features": features}
        with writing_cache(self._folder):
            write_arrays(self._folder / f"{sha256(shard)}.safetensors", shard, sole_writer=False)

    def _index_new_shards(self) -> None:
        for path in sorted(set(self._folder.glob("*.safetensors")) - self._indexed):
            self._indexed.add(path)
            try:
                with safetensors.safe_open(path, framework="numpy") as file:
                    images = file.get_tensor("images")
                self._places |= {image.tobytes(): (path, row) for row, image in enumerate(images)}
            except (OSError, TypeError, safetensors.SafetensorError):
                self._discard(path)

    def _open(self, path: Path) -> Features | None:
        with suppress(InputError):  # absent or damaged
            shard = read_arrays(path)
            if sha256(shard) == path.stem:
                mark_used(path)
                return shard["features"]
        self._discard(path)
        return None

    def _discard(self, path: Path) -> None:
        self._indexed.discard(path)
        self._places = {key: place for key, place in self._places.items() if place[0] != path}
        with suppress(OSError):  # in a read-only cache, another shard may hold these images
            path.unlink()
