"""The analyses of single images: counterfactuals, Grad-CAM and t-SNE.

They are made on the machine that holds the images, and are never sent.
"""

from typing import Any, NamedTuple

import matplotlib
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from fedcausal_app.datasets.types import Indices, Pixels, Split
from fedcausal_app.diagnostics.examination import Examination, counterfactuals, subsample
from fedcausal_app.evaluation.runs import Curve
from fedcausal_app.models.classifier import Classifier, to_inputs
from fedcausal_app.models.views import Views

MOST_EXAMINED = 200  # images
MOST_MAPPED = 12  # classes
_SHOWN = 6  # images
_LARGEST_SIDE = 128  # pixels


class Pictures(NamedTuple):
    """A few images with their counterfactuals and Grad-CAM overlays, and t-SNE maps of many."""

    labels: Indices
    originals: Pixels
    counterfactuals: Pixels
    grad_cam: Pixels | None
    maps: dict[str, dict[int, Curve]]  # for each part of the features, each label's points
    class_count: int  # in the examined images, of which `MOST_MAPPED` are on a map


def make_pictures(model: Classifier, views: Views, split: Split) -> Pictures:
    """Analyse up to `MOST_EXAMINED` evenly spaced images of `split`."""
    split = subsample(split, MOST_EXAMINED)
    examined = Examination(model, views, split)
    parts = ["kept", "inactive"] if "kept" in examined.parts else ["features"]
    sample = subsample(split, _SHOWN)
    pixels = sample.inputs(slice(None))
    device = model.backbone.mean.device
    heat = grad_cam(model, to_inputs(pixels, device))
    return Pictures(
        sample.labels,
        _shrink(pixels),
        _shrink(counterfactuals(pixels, device)),
        None if heat is None else _shrink(_overlay(heat, pixels)),
        {part: _tsne(examined.parts[part].numpy(), examined.labels) for part in parts},
        len(set(examined.labels)),
    )


def grad_cam(model: Classifier, images: Tensor) -> Tensor | None:
    """Heat maps from 0 to 1, at the last feature map. `None` if the model is not convolutional."""
    layers = list(model.backbone.modules())
    if sum(isinstance(layer, nn.Conv2d) for layer in layers) < 2:
        return None
    maps: list[Tensor] = []

    def keep_last_map(layer: nn.Module, inputs: Any, out: Any) -> None:
        if isinstance(out, Tensor) and out.ndim == 4 and out.shape[2] == out.shape[3] > 1:
            maps[:] = [out]

    hooks = [layer.register_forward_hook(keep_last_map) for layer in layers]
    try:
        logits = model(images.requires_grad_())
    finally:
        for hook in hooks:
            hook.remove()
    if not maps:
        return None
    lead = logits.amax(dim=1) - logits.mean(dim=1)
    (gradient,) = torch.autograd.grad(lead.sum(), maps, materialize_grads=True)
    heat = (gradient.mean(dim=(2, 3), keepdim=True) * maps[0]).sum(dim=1, keepdim=True).relu()
    heat = interpolate(heat.detach(), images.shape[2:], mode="bilinear")[:, 0].cpu()
    return heat / heat.amax(dim=(1, 2), keepdim=True).clamp(min=1e-30)


def _overlay(heat: Tensor, pixels: Pixels) -> Pixels:
    colours = 255 * matplotlib.colormaps["inferno"](heat.numpy())[..., :3].transpose(0, 3, 1, 2)
    return np.asarray(0.6 * colours + 0.4 * pixels.mean(axis=1, keepdims=True), np.uint8)


def _shrink(pixels: Pixels) -> Pixels:
    if pixels.shape[-1] <= _LARGEST_SIDE:
        return pixels
    return interpolate(torch.from_numpy(pixels).float(), _LARGEST_SIDE, mode="area").byte().numpy()


def _tsne(values: Any, labels: Indices) -> dict[int, Curve]:
    """Each label's points. Empty if there are too few distinct images to map."""
    from sklearn.manifold import TSNE

    shown = np.unique(labels)[:MOST_MAPPED]
    values, labels = values[np.isin(labels, shown)], labels[np.isin(labels, shown)]
    if len(np.unique(values, axis=0)) < 10 or values.shape[1] < 2:
        return {}
    mapper = TSNE(perplexity=min(20, len(values) / 4), max_iter=400, random_state=0, method="exact")
    points = mapper.fit_transform(values).astype(np.float64).round(3)
    return {label: tuple(points[labels == label].T.tolist()) for label in shown}
