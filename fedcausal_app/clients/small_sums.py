"""Keep a deployed site from sending a sum over a few images, which could give those images away."""

from dataclasses import replace

import numpy as np

from fedcausal_app.datasets import SiteData
from fedcausal_app.errors import DeclinedError
from fedcausal_app.privacy.policy import LEAST_IMAGES
from fedcausal_app.settings import Settings


def without_small_classes(site: str, data: SiteData, settings: Settings) -> SiteData:
    """A source's images, less its classes that have too few training images.

    Raises `DeclinedError` if a split, or a round of training, would have too few in all.
    """
    if settings.local_steps and settings.local_steps * settings.batch_size < LEAST_IMAGES:
        raise DeclinedError(
            f"Site {site!r} sends no update from under {LEAST_IMAGES} images. Raise 'batch-size'."
        )
    counts = np.bincount(data.splits["train"].labels, minlength=len(data.classes))
    is_kept = counts >= LEAST_IMAGES
    splits = {
        name: one.take(np.flatnonzero(is_kept[one.labels])) for name, one in data.splits.items()
    }
    if min(map(len, splits.values())) < LEAST_IMAGES:
        raise DeclinedError(
            f"Site {site!r} has too few images to send its own sums: it needs {LEAST_IMAGES} of a "
            f"class to train and {LEAST_IMAGES} to validate. Use secure aggregation."
        )
    if is_kept.all():
        return data
    warning = (
        f"Without secure aggregation, classes with under {LEAST_IMAGES} training images take no "
        f"part: {', '.join(np.array(data.classes)[~is_kept])}."
    )
    return replace(data, splits=splits, warnings=[*data.warnings, warning])


def without_small_counts(counts: dict[str, dict[str, int]]) -> dict[str, dict[str, int]]:
    """Counts by split and class, with zero for each that is too small."""
    return {
        split: {name: count if count >= LEAST_IMAGES else 0 for name, count in own.items()}
        for split, own in counts.items()
    }
