"""Adapt predictions to a new site, from its own unlabelled images and nothing else.

A site shifts all of its images' features, and so their scores. Centring removes that shift, but at
a site that lacks some classes it would remove the answer. So it needs signs that all are there.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

_NEIGHBOURS = 10
_SELF_WEIGHT = 0.25  # an image's own scores count as this share of a full set of neighbours
_STEPS = 10
_ROWS = 1024  # of the similarity matrix, at a time
_LEAST_IMAGES = 5  # for each class. Fewer cannot tell a shift from chance
# Each sign counts for nothing up to its first value, and in full from its second.
_RAREST_CLASS = (0.2, 0.35)  # its share of the predictions, where an even share is 1
_VARYING = (0.6, 0.8)  # the share of the scores' square that is not their mean
_SHARED = (0.55, 0.65)  # the share of their variance that similar images have in common


def adapt_predictions(features: Tensor, log_probabilities: Tensor) -> tuple[Tensor, float]:
    """Centre the log-probabilities, and smooth them over similar images, as far as that is safe.

    It also returns how far that was, from 0 to 1.
    """
    count, classes = log_probabilities.shape
    if count < _LEAST_IMAGES * classes:
        return log_probabilities, 0.0
    scores = log_probabilities - log_probabilities.mean(dim=1, keepdim=True)
    mean = scores.mean(dim=0)
    centred = scores - mean
    # With few images of a class, the nearest ones would belong to other classes.
    smoothed = _smooth(features, centred, min(_NEIGHBOURS, count // (3 * classes)))

    variance = centred.var(dim=0).sum().clamp(min=1e-12)
    shared = smoothed.var(dim=0).sum() / variance
    rarest = one_hot(scores.argmax(dim=1), classes).float().mean(dim=0).min() * classes
    varying = variance / (variance + mean.square().sum())
    trust = _ramp(rarest, _RAREST_CLASS) * _ramp(varying, _VARYING) * _ramp(shared, _SHARED)
    return scores.lerp(smoothed, trust).log_softmax(dim=1), float(trust)


def describe_adaptation(extent: float) -> str:
    """What adapting did to some images, in a sentence."""
    if not extent:
        return (
            f"Adapting changed nothing. It needs {_LEAST_IMAGES} images for each class, and signs "
            "that every class is among them."
        )
    how = "in full" if extent > 0.995 else f"at {max(extent, 0.01):.0%} of its strength"
    return f"The model adapted to these images, {how}, so each label depends on the others."


def _ramp(value: Tensor, limits: tuple[float, float]) -> Tensor:
    low, high = limits
    return ((value - low) / (high - low)).clamp(0, 1)


def _smooth(features: Tensor, scores: Tensor, neighbours: int) -> Tensor:
    """Label propagation on the graph of mutual nearest neighbours."""
    points = normalize(features - features.mean(dim=0))
    images = torch.arange(len(points), device=points.device)
    nearest = torch.cat(
        [
            (points[rows] @ points.T).scatter(1, rows[:, None], -2).topk(neighbours).indices
            for rows in images.split(_ROWS)
        ]
    )
    is_mutual = (nearest[nearest] == images[:, None, None]).any(dim=2, keepdim=True)
    self_weight = _SELF_WEIGHT * neighbours
    smoothed = scores
    for _ in range(_STEPS):
        around = (smoothed[nearest] * is_mutual).sum(dim=1)
        smoothed = (self_weight * scores + around) / (self_weight + is_mutual.sum(dim=1))
    return smoothed
