"""The model that sites share: a backbone and a linear head."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedcausal_app.arrays import Arrays
from fedcausal_app.models.backbones import Backbone


class Classifier(nn.Module):
    """`forward` is the prediction: a method that predicts in another way overrides it."""

    def __init__(self, backbone: Backbone, classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = nn.Linear(backbone.width, classes)
        # A random head would send noise into a pretrained backbone in the first steps.
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.backbone(images))
        return logits

    def get_weights(self) -> Arrays:
        """What travels and is saved. A part that must stay at its site lives in the method."""
        return to_arrays(self.state_dict())

    def set_weights(self, weights: Arrays) -> None:
        self.load_state_dict(to_tensors(weights))

    @torch.no_grad()
    def log_probabilities(self, batches: Iterable[NDArray[np.uint8]]) -> NDArray[np.float32]:
        """Predict in float32, so that a run's test and a later `predict` agree."""
        self.eval()
        device = self.head.weight.device
        outputs = [self(to_images(pixels, device)).log_softmax(dim=1) for pixels in batches]
        return torch.cat(outputs).cpu().numpy()


def to_images(pixels: NDArray[np.uint8], device: torch.device) -> Tensor:
    return torch.from_numpy(pixels).to(device).contiguous() / 255


def to_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    """A copy, since a state dict's tensors go on changing. NumPy has no bfloat16."""
    wide = {name: t.float() if t.dtype == torch.bfloat16 else t for name, t in tensors.items()}
    return {name: tensor.detach().to("cpu", copy=True).numpy() for name, tensor in wide.items()}


def to_tensors(arrays: Arrays) -> dict[str, Tensor]:
    return {name: torch.from_numpy(np.require(a, requirements="W")) for name, a in arrays.items()}


def inference_batch(size: int) -> int:
    """How many images of `size` px to predict at once, for about the same memory at any size."""
    return min(max(2**20 // size**2, 1), 1024)
