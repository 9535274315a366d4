"""The directions in which the source domains differ within a class.

Once they are removed, all domains have the same mean, and no linear probe can tell them apart
(Belrose et al., 2023, "LEACE").
"""

from collections.abc import Mapping, Sequence

import numpy as np

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.methods.rounds import Update


def fit_eraser(updates: Sequence[Update], domains: Mapping[str, str], most: int) -> Arrays:
    """An `Eraser`'s weights, from each update's class `sums` and `counts`."""
    sums, counts = (np.stack([u.extras[key] for u in updates]) for key in ("sums", "counts"))
    class_means = sums.sum(axis=0) / counts.sum(axis=0).clip(min=1)[:, None]
    members = np.array([domains[update.site] for update in updates])
    members = np.unique(members)[:, None] == members
    offsets = members @ (sums.sum(axis=1) - counts @ class_means)
    offsets /= (members @ counts.sum(axis=1)).clip(min=1)[:, None]
    _, lengths, directions = np.linalg.svd(offsets, full_matrices=False)
    # Domains with no class in common have no offset, and their directions would be rounding errors.
    found = directions[lengths > 1e-3][: min(most, len(offsets) - 1)]
    axes = np.pad(found, [(0, most - len(found)), (0, 0)])
    centre = sums.sum(axis=(0, 1)) / max(counts.sum(), 1)
    return {"eraser.axes": axes.astype(np.float32), "eraser.centre": centre.astype(np.float32)}
