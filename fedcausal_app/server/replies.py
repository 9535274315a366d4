"""What came back from the sites that were asked, and where a round's many replies are kept."""

import math
import os
import tempfile
import weakref
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.common.arrays import Arrays, select
from fedcausal_app.errors import RunError
from fedcausal_app.protocol.replies import Reply
from fedcausal_app.server import checks
from fedcausal_app.stored.files import cache_folder, make_private_folder

R = TypeVar("R", bound=Reply, covariant=True)
_MOST_NAMED = 4
UNLIKE_OTHERS = "its arrays are unlike the others'"
TOO_FEW = "too few were left for a secure sum"
MOST_IN_MEMORY = 2**28  # bytes
_Place = tuple[int, np.dtype[Any], tuple[int, ...]]


@dataclass
class Replies(Generic[R]):
    """Each site that was asked is in one of `good`, `absent` and `rejected`."""

    good: dict[str, R] = field(default_factory=dict)  # in order of site
    absent: dict[str, str] = field(default_factory=dict)  # site: why
    rejected: dict[str, str] = field(default_factory=dict)
    details: dict[str, str] = field(default_factory=dict)  # a simulated site's traceback

    def reject_odd(self, layouts: Mapping[str, Hashable], usual: Hashable) -> None:
        """Reject the replies whose arrays are not shaped as the majority's are."""
        for site in checks.odd_ones_out({s: layouts[s] for s in self.good if s in layouts}, usual):
            self.rejected[site] = UNLIKE_OTHERS
            del self.good[site]

    def require(self, needed: int, sites: list[str], what: str) -> None:
        """Stop the run unless `needed` of these sites gave a good reply."""
        lost = [site for site in sites if site not in self.good]
        if len(sites) - len(lost) >= needed:
            return
        why = self.absent | self.rejected
        lost.sort(key=lambda site: TOO_FEW in why[site])  # the causes before their effects
        named = " ".join(f"Site {site!r}: {why[site].rstrip('.')}." for site in lost[:_MOST_NAMED])
        if any(checks.NOT_FINITE in why[site] for site in lost):
            named += " Training diverged. Lower 'lr', or set precision=fp32."
        raise RunError(
            f"{what} needs {needed} of {len(sites)} sites, and has {len(sites) - len(lost)}. "
            + named,
            next((self.details[site] for site in lost if site in self.details), ""),
        )


class ReplyStore:
    """Holds arrays in memory up to a limit, and the rest in a file, so that memory is bounded."""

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
        return cast(Arrays, _OnDisk(self, places))

    def read(self, place: _Place) -> NDArray[Any]:
        """The array at this place in the file."""
        offset, dtype, shape = place
        array = np.empty(math.prod(shape), dtype)
        self._file.seek(offset)
        self._file.readinto(array.view(np.uint8))
        return array.reshape(shape)


class _OnDisk(Mapping[str, NDArray[Any]]):
    """Named arrays in a `ReplyStore`'s file."""

    def __init__(self, store: ReplyStore, places: dict[str, _Place]) -> None:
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

    def select(self, group: str) -> "_OnDisk":
        """What `arrays.select` gives, without reading any."""
        return _OnDisk(self._store, select(self._places, group))
