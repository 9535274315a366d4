"""Which images a run has used, so that `evaluate` and `calibrate` can tell them from new ones.

The list holds hashes of pixels. It lies beside the model and not in it, since it would show whoever
has an image that the image took part.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.common.arrays import join, select
from fedcausal_app.common.names import folder_name
from fedcausal_app.datasets.cache.images import path_of_entry
from fedcausal_app.datasets.images.near_duplicates import Thumbnails, number_near_copies
from fedcausal_app.datasets.images.reader import content_hash
from fedcausal_app.datasets.records import Case
from fedcausal_app.datasets.types import Indices, Seen
from fedcausal_app.errors import InputError
from fedcausal_app.stored.arrays import read_arrays, write_arrays
from fedcausal_app.stored.files import atomic, cache_folder, read_json, write_json

SEEN = "seen"  # the list's folder
NEW, VALIDATED, TRAINED = range(3)


def write_seen(folder: Path, site: str, parts: Sequence[Seen]) -> None:
    """Note one site's images, unless they are noted already."""
    path = folder / f"{folder_name(site)}.safetensors"
    if parts and not path.exists():
        groups = {
            str(number): {
                "pictures": part.pictures.astype("S32").view(np.uint8),
                "is_trained": np.array(part.is_trained),
                "entry": np.frombuffer(part.entry.encode(), np.uint8),
                "rows": part.rows,
            }
            for number, part in enumerate(parts)
        }
        write_arrays(path, join(groups), sole_writer=False)


def read_seen(folder: Path) -> Iterator[Seen]:
    """All that `write_seen` has noted in the folder."""
    for path in sorted(folder.glob("*.safetensors")):
        arrays = read_arrays(path)
        for number in sorted({name.partition("/")[0] for name in arrays}):
            part = select(arrays, number)
            entry = part["entry"].tobytes().decode()
            yield Seen(part["pictures"].view("S32"), bool(part["is_trained"]), entry, part["rows"])


def find_seen(model: Path, weights_sha256: str) -> Path | None:
    """The list for the model in this folder, or for the model that it is a copy of."""
    if model.name == "model" and (model.parent / SEEN).is_dir():
        return model.parent / SEEN
    with suppress(InputError, KeyError):
        return Path(read_json(_pointer(weights_sha256))["folder"])
    return None


def remember_seen(folder: Path, weights_sha256: str) -> None:
    """Note where these weights' list is, so that this user's copies of the model find it."""
    with suppress(OSError):  # the cache may be read-only
        write_json(_pointer(weights_sha256), {"folder": str(folder.absolute())})


def inherit_seen(earlier: Path, folder: Path, weights_sha256: str) -> None:
    """Add the list of the model that a run starts from."""
    for path in earlier.glob("*.safetensors"):
        with atomic(folder / f"{weights_sha256[:8]}.{path.name[-100:]}") as scratch:
            shutil.copyfile(path, scratch)


def _pointer(weights_sha256: str) -> Path:
    return cache_folder() / SEEN / f"{folder_name(weights_sha256)}.json"


def how_seen(
    parts: Sequence[Seen], pictures: NDArray[np.bytes_], thumbnails: Thumbnails, units: Indices
) -> Indices:
    """For each image, `NEW`, `VALIDATED` or `TRAINED`: the most of its copies and its patient."""
    how = np.full(len(pictures), NEW)
    stores, rows, uses = [thumbnails], [np.arange(len(pictures))], [how]
    for part in parts:
        use = TRAINED if part.is_trained else VALIDATED
        how = np.maximum(how, np.where(np.isin(pictures, part.pictures), use, NEW))
        # Thumbnails are kept only in the cache, so once that is trimmed, only exact copies show.
        with suppress(OSError, ValueError):
            stores.append(np.load(path_of_entry(folder_name(part.entry)), mmap_mode="r")["look"])
            rows.append(part.rows)
            uses.append(np.full(len(part.rows), use))
    if len(stores) > 1:
        owners = np.repeat(range(len(stores)), list(map(len, rows)))
        copies = number_near_copies(stores, owners, np.concatenate(rows))
        how = np.maximum(how, _group_maximum(np.concatenate(uses), copies)[: len(how)])
    return _group_maximum(how, np.unique(units, return_inverse=True)[1])


def how_cases_seen(parts: Sequence[Seen], cases: Sequence[Case], units: Indices) -> Indices:
    """`how_seen` for cases. One counts as used if over half of its files were."""
    trained = {digest for part in parts if part.is_trained for digest in part.pictures.tolist()}
    used = {digest for part in parts for digest in part.pictures.tolist()}
    how = []
    for case in cases:
        files = set(np.array(content_hash(case).split(), "S32").tolist())
        is_trained, is_used = (2 * len(files & known) > len(files) for known in (trained, used))
        how.append(TRAINED if is_trained else VALIDATED if is_used else NEW)
    return _group_maximum(np.array(how), np.unique(units, return_inverse=True)[1])


def _group_maximum(uses: Indices, groups: Indices) -> Indices:
    most = np.full(len(groups), NEW)
    np.maximum.at(most, groups, uses)
    return most[groups]
