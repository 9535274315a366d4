"""Find pictures that were saved again, resized, mirrored or turned, in near-linear time.

A perceptual hash proposes pairs. It also matches different pictures that look alike, such as two
cells of one kind, so each pair must then agree in its colour, its shading and its fine detail.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedcausal_app.datasets.groups import components
from fedcausal_app.datasets.types import Indices, JoinedStore

_SIDE = 32
_SMALLEST_SIDE = 32  # of a picture. Smaller ones have too little detail to tell apart
# `hashes` are of the eight ways to turn and mirror `grey`, and zero for those that are not tried.
THUMBNAIL = np.dtype([("hashes", "<u8", 8), ("colour", "<f4", 3), ("grey", "u1", (_SIDE, _SIDE))])
Thumbnails = NDArray[np.void]

_TABLES, _KEY_BITS, _NEIGHBOURS = 24, 16, 2  # of the index
_MOST_BITS_APART, _MOST_CANDIDATES = 12, 8  # for each picture
_MOST_COLOUR_SHIFT, _LEAST_TILT = 3.0, 0.15  # in levels of 255
# The most error and the least agreement of detail: JPEG spoils the finest, and resizing the edges.
_RESAVED, _RESIZED = (2.5, 0.88), (5.0, 0.93)
_EVEN = np.full(_SIDE**2, 1 / _SIDE**2, np.float32)
_RAMPS = (
    np.reshape(np.meshgrid(*[np.linspace(-1, 1, _SIDE, dtype=np.float32)] * 2), (2, -1)) * _EVEN
)
_BATCH = 2048  # pairs


def thumbnail_of(picture: Image.Image) -> Thumbnails:
    """An RGB picture's perceptual hashes, mean colour and grey thumbnail, as one `THUMBNAIL`."""
    thumbnail = np.zeros((), THUMBNAIL)
    if min(picture.size) < _SMALLEST_SIDE:
        return thumbnail
    from imagehash import phash

    small = picture.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, reducing_gap=3)
    grey = np.asarray(small.convert("L"))
    thumbnail["colour"] = _EVEN @ np.asarray(small).reshape(-1, 3)
    # Mirrored so that it is brighter to the right and below, a picture equals its mirrored copies.
    across, down = _RAMPS @ grey.ravel()
    thumbnail["grey"] = grey = _turned(grey, int(across < 0) + 2 * int(down < 0))
    in_doubt = int(abs(across) < _LEAST_TILT) + 2 * int(abs(down) < _LEAST_TILT)
    for turn in range(4):
        if turn & in_doubt == turn:
            bits = phash(Image.fromarray(_turned(grey, turn))).hash
            # Transposing a picture transposes its hash.
            thumbnail["hashes"][[turn, turn + 4]] = np.packbits([bits, bits.T]).view("<u8")
    return thumbnail


def number_near_copies(stores: Sequence[Thumbnails], owners: Indices, rows: Indices) -> Indices:
    """A number for each picture, which near copies share. The arguments are `JoinedStore`'s."""
    if not len(rows):
        return rows
    hashes, colours, greys = (
        JoinedStore([store[name] for store in stores], owners, rows)
        for name in ("hashes", "colour", "grey")
    )
    searched = np.flatnonzero(hashes[:][:, 0])
    first, second, turns = _candidates(hashes[searched], colours[searched])
    pairs = np.stack([searched[first], searched[second]], axis=1)
    copies = []
    for turn in range(8):
        turned = pairs[turns == turn]
        for batch in np.array_split(turned, len(turned) // _BATCH + 1):
            copies.append(batch[_is_same(_turned(greys[batch[:, 0]], turn), greys[batch[:, 1]])])
    return components(len(rows), *np.concatenate(copies).T)


def _turned(grey: NDArray[np.uint8], turn: int) -> NDArray[np.uint8]:
    """The last two axes in one of their eight orientations."""
    grey = grey[..., :: -1 if turn & 2 else 1, :: -1 if turn & 1 else 1]
    return grey.swapaxes(-1, -2) if turn & 4 else grey


def _candidates(hashes: NDArray[np.uint64], colours: NDArray[np.float32]) -> tuple[Indices, ...]:
    """Each picture's likeliest copies: its position, theirs, and how it must be turned."""
    count = len(hashes)
    best = np.empty(0, np.int64)  # each a picture, a distance, a turn and another picture
    for queries, others in _neighbours(hashes, colours.mean(axis=1)):
        apart = np.bitwise_count(hashes.ravel()[queries] ^ hashes[others, 0])
        is_near = (apart <= _MOST_BITS_APART) & (queries // 8 != others)
        (pictures, turn), others = np.divmod(queries[is_near], 8), others[is_near]
        codes = ((pictures * 64 + apart[is_near]) * 8 + turn) * count + others
        shift = np.abs(colours[pictures] - colours[others]).max(axis=1, initial=0)
        if len(codes := codes[shift <= _MOST_COLOUR_SHIFT]):
            best = np.union1d(best, codes)
            owners = best // (512 * count)
            best = best[np.arange(len(best)) - np.searchsorted(owners, owners) < _MOST_CANDIDATES]
    rest, others = np.divmod(best, max(count, 1))
    return rest // 512, others, rest % 8


def _neighbours(
    hashes: NDArray[np.uint64], brightness: NDArray[np.float32]
) -> Iterator[tuple[Indices, Indices]]:
    """Locality-sensitive hashing: pairs of a turned picture and one that shares some of its bits.

    Each table sorts the pictures by a few of their bits, and then by brightness. A query sees only
    its neighbours there, so thousands of pictures with one hash cost no more than any others.
    """
    rng = np.random.default_rng(0)
    levels = (brightness * 256).astype(np.int64)
    queries = np.flatnonzero(hashes)
    for _ in range(_TABLES if len(hashes) else 0):
        mask = np.uint64(sum(1 << int(bit) for bit in rng.choice(64, _KEY_BITS, replace=False)))
        buckets = np.searchsorted(np.unique(hashes[:, 0] & mask), hashes.ravel()[queries] & mask)
        keys = buckets << 16 | levels[queries // 8]
        unturned = keys[queries % 8 == 0]
        order = np.argsort(unturned, kind="stable")
        places = np.searchsorted(unturned[order], keys)
        for step in range(-_NEIGHBOURS, _NEIGHBOURS + 1):
            yield queries, order[(places + step).clip(0, len(order) - 1)]


def _is_same(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """For thumbnails as (pair, row, column): whether they differ only as compression makes them."""
    a, b = first.astype(np.float32), second.astype(np.float32)
    error = np.sqrt(np.square(a - b).mean(axis=(1, 2)))
    coarse = (x.reshape(-1, _SIDE // 2, 2, _SIDE // 2, 2).mean(axis=(2, 4)) for x in (a, b))
    is_resaved = (error <= _RESAVED[0]) & (_agreement(*coarse) >= _RESAVED[1])
    return np.asarray(is_resaved | (error <= _RESIZED[0]) & (_agreement(a, b) >= _RESIZED[1]))


def _agreement(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.float32]:
    """1 for equal detail, 0 for unrelated or none. An edge counts no more than faint grain."""
    a, b = _detail(first).clip(-2, 2), _detail(second).clip(-2, 2)
    energy = (a * a + b * b).sum(axis=(1, 2)) / 2
    return np.asarray((a * b).sum(axis=(1, 2)) / np.maximum(energy, _SIDE))


def _detail(grey: NDArray[np.float32]) -> NDArray[np.float32]:
    """How much each pixel stands out from its four neighbours."""
    around = grey[:, :-2, 1:-1] + grey[:, 2:, 1:-1] + grey[:, 1:-1, :-2] + grey[:, 1:-1, 2:]
    return np.asarray(grey[:, 1:-1, 1:-1] - around / 4, np.float32)
