"""The shortcut score: the share of predictions that change when only colour and texture do."""

import math

import numpy as np
import torch

from fedcausal_app.datasets.types import Pixels, Split
from fedcausal_app.diagnostics.sums import Floats
from fedcausal_app.models.classifier import Classifier, to_inputs
from fedcausal_app.models.views import Views, counterfactual_view

_MOST_IMAGES = 128
_TEXTURE = 0.5


def counterfactuals(pixels: Pixels, device: torch.device) -> Pixels:
    """The same images in other colours and textures. The change is the same at every site."""
    images = to_inputs(pixels[:, 0] if pixels.ndim == 5 else pixels, device)
    altered = counterfactual_view(images, 1, _TEXTURE).clamp(0, 1)
    return (255 * altered).round().to(torch.uint8).cpu().numpy()


def count_changes(
    model: Classifier, views: Views, split: Split, logs: Floats | None, least: int, batch: int
) -> Floats:
    """How many of a site's predictions a counterfactual changes, and of how many.

    `logs` are the unadapted log-probabilities of all of `split`, if they are known already.
    """
    rows = np.arange(0, len(split), math.ceil(len(split) / _MOST_IMAGES))
    if len(rows) < least:
        return np.zeros(2, np.int64)
    sample = split.take(rows)
    altered = (counterfactuals(one, model.backbone.mean.device) for one in sample.chunks(batch))
    after = model.log_probabilities(altered, views)
    before = model.log_probabilities(sample.chunks(batch), views) if logs is None else logs[rows]
    return np.array([(before.argmax(axis=1) != after.argmax(axis=1)).sum(), len(rows)])
