"""The figures that show single images. They are made where the images lie, and never sent."""

from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from fedcausal_app.datasets import Split
from fedcausal_app.diagnostics.examination import Examination, counterfactuals, spaced
from fedcausal_app.inference.model import Model
from fedcausal_app.models.classifier import to_inputs
from fedcausal_app.report import charts

MOST_EXAMINED = 200
_SHOWN, _LARGEST_SIDE, _MOST_CLASSES = 6, 128, 12


def image_charts(
    model: Model, split: Split, name: str, examined: Examination
) -> Iterator[charts.Chart]:
    sample, device = spaced(split, _SHOWN), model.network.backbone.mean.device
    pixels = sample.inputs(slice(None))
    captions = [model.classes[label] for label in sample.labels]
    how = "Below each image is a counterfactual: its shapes in other colours and textures."
    rows = [_small(pixels), _small(counterfactuals(pixels, device))]
    yield charts.pictures(f"Counterfactuals, {name}", how, rows, captions)

    if (heat := grad_cam(model, to_inputs(pixels, device))) is not None:
        colours = 255 * matplotlib.colormaps["inferno"](heat.numpy())[..., :3].transpose(0, 3, 1, 2)
        overlay = (0.6 * colours + 0.4 * pixels.mean(axis=1, keepdims=True)).astype(np.uint8)
        how = "Bright regions drove the prediction. They should lie on the object."
        yield charts.pictures(f"Grad-CAM, {name}", how, [rows[0], _small(overlay)], captions)

    parts = {"kept": "kept features", "inactive": "inactive features"}
    for part, text in (parts if "kept" in examined.parts else {"features": "features"}).items():
        if series := _map(examined.parts[part].numpy(), examined.labels, model.classes):
            how = "Each point is an image, near those with like features. Classes should gather."
            how += " Here they should mix, if the mask is right." * (part == "inactive")
            how += charts.cut_note(_MOST_CLASSES, len(set(examined.labels)), "classes")
            yield charts.scatter(f"t-SNE of {text}, {name}", how, series)


def grad_cam(model: Model, images: Tensor) -> Tensor | None:
    """From 0 to 1, at the last feature map. `None` for a network that is not convolutional."""
    backbone, maps = model.network.backbone, list[Tensor]()
    if sum(isinstance(layer, nn.Conv2d) for layer in backbone.modules()) < 2:
        return None

    def keep(layer: nn.Module, inputs: Any, output: Any) -> None:
        if (
            isinstance(output, Tensor)
            and output.ndim == 4
            and output.shape[2] == output.shape[3] > 1
        ):
            maps[:] = [output]

    hooks = [layer.register_forward_hook(keep) for layer in backbone.modules()]
    try:
        logits = model.network(images.requires_grad_())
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


def _small(pixels: Any) -> Any:
    if pixels.shape[-1] <= _LARGEST_SIDE:
        return pixels
    images = torch.from_numpy(pixels).float()
    return interpolate(images, (_LARGEST_SIDE,) * 2, mode="area").byte().numpy()


def _map(values: Any, labels: Any, classes: list[str]) -> charts.Series:
    from sklearn.manifold import TSNE

    shown = np.unique(labels)[:_MOST_CLASSES]
    values, labels = values[np.isin(labels, shown)], labels[np.isin(labels, shown)]
    if len(np.unique(values, axis=0)) < 10 or values.shape[1] < 2:
        return {}
    mapper = TSNE(perplexity=min(20, len(values) / 4), max_iter=400, random_state=0, method="exact")
    points = mapper.fit_transform(values).astype(np.float64).round(3)
    return {classes[label]: tuple(points[labels == label].T.tolist()) for label in shown}
