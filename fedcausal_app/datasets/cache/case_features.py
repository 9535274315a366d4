"""Cases' features on disk: a file for each case, to which its images' rows are appended."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from filelock import FileLock

from fedcausal_app.datasets.cache.features import Features
from fedcausal_app.datasets.types import Indices
from fedcausal_app.errors import InputError
from fedcausal_app.stored import files
from fedcausal_app.stored.cache import mark_used, writing_cache

_IMAGES_AT_ONCE = 4096


def cached_case(
    recipe: object, width: int, batch: int, encode_from: Callable[[int], Iterable[Features]]
) -> Path:
    """The file of a case's features. What it lacks is computed, so a killed run loses little.

    Args:
        recipe: Any JSON value that holds all that decides the features.
        batch: The images that are encoded together.
        encode_from: Gives the features in batches, from that number of an image on.
    """
    path = files.cache_folder() / "cases" / f"{files.json_sha256(recipe)}.f32"
    receipt = path.with_suffix(".json")

    def is_whole() -> bool:
        with suppress(InputError, KeyError, OSError):  # absent or damaged
            return bool(files.read_json(receipt)["sha256"] == files.file_sha256(path))
        return False

    if not is_whole():  # without a lock first, so the cache may be read-only
        with writing_cache(path.parent), FileLock(path.parent / f"{path.stem[:2]}.lock"):
            if not is_whole():
                with path.open("ab") as file:
                    batches = 0 if receipt.exists() else file.tell() // (4 * width * batch)
                    receipt.unlink(missing_ok=True)
                    start = batch * max(batches - 1, 0)  # a crash may have spoilt the last
                    file.truncate(4 * width * start)
                    for features in encode_from(start):
                        file.write(features.astype("<f4").tobytes())
                        file.flush()
                files.write_json(receipt, {"sha256": files.file_sha256(path)})
    mark_used(path)
    return path


@dataclass(frozen=True)
class CaseFeatures:
    """A `Store` of cases as (case, image, feature). The smaller ones end in rows of zeros."""

    paths: Sequence[Path]
    width: int

    @cached_property
    def most_at_once(self) -> int:
        """How many whole cases fit in a batch."""
        largest = max((path.stat().st_size // (4 * self.width) for path in self.paths), default=1)
        return max(_IMAGES_AT_ONCE // largest, 1)

    def __getitem__(self, rows: Indices) -> Features:
        return self._padded([self._mapped(row) for row in rows])

    def sample(self, rows: Indices, most: int, rng: np.random.Generator) -> Features:
        """The same cases, of which a large one has only `most` of its images, at random."""
        return self._padded(
            [
                case if len(case) <= most else case[np.sort(rng.choice(len(case), most, False))]
                for case in map(self._mapped, rows)
            ]
        )

    def _mapped(self, row: int) -> Features:
        return np.memmap(self.paths[row], "<f4", "c").reshape(-1, self.width)

    def _padded(self, cases: Sequence[Features]) -> Features:
        if len(cases) == 1:  # a slide's stay on disk
            return cases[0][None]
        batch = np.zeros((len(cases), max(map(len, cases), default=0), self.width), np.float32)
        for padded, case in zip(batch, cases, strict=True):
            padded[: len(case)] = case
        return batch
