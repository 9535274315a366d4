"""Keep a round's replies on disk once they are many, so that more sites take no more memory."""

import math
import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.common.arrays import Arrays, select
from fedcausal_app.stored.files import cache_folder, make_private_folder

MOST_IN_MEMORY = 2**28  # bytes
Place = tuple[int, np.dtype[Any], tuple[int, ...]]


class ReplyStore:
    """Holds arrays in memory up to a limit, and the rest in a temporary file."""

    def __init__(self) -> None:
        self._held, self._file = 0, cast(Any, None)

    def keep(self, arrays: Arrays) -> Arrays:
        """The arrays themselves, or a mapping that reads each one when it is asked for."""
        self._held += sum(array.nbytes for array in arrays.values())
        if self._held <= MOST_IN_MEMORY:
            return arrays
        if self._file is None:  # /tmp is often memory, so it is the second choice
            with suppress(OSError):
                make_private_folder(cache_folder())
            folder = cache_folder() if os.access(cache_folder(), os.W_OK) else None
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        places = {}
        for name, array in arrays.items():
            places[name] = self._file.seek(0, 2), array.dtype, array.shape
            self._file.write(np.ascontiguousarray(array).data)
        return cast(Arrays, OnDisk(self, places))

    def read(self, place: Place) -> NDArray[Any]:
        """The array at this place in the file."""
        offset, dtype, shape = place
        array = np.empty(math.prod(shape), dtype)
        self._file.seek(offset)
        self._file.readinto(array.view(np.uint8))
        return array.reshape(shape)


class OnDisk(Mapping[str, NDArray[Any]]):
    """Named arrays in a `ReplyStore`'s file."""

    def __init__(self, store: ReplyStore, places: dict[str, Place]) -> None:
        self._store, self._places = store, places

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._store.read(self._places[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __or__(self, other: Arrays) -> Arrays:
        return {**self, **other}

    def __ror__(self, other: Arrays) -> Arrays:
        return {**other, **self}

    def select(self, group: str) -> "OnDisk":
        """What `arrays.select` gives, without reading any."""
        return OnDisk(self._store, select(self._places, group))
