"""Heads that turn a feature vector into a score for each class."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize


def zero_linear(inputs: int, outputs: int) -> nn.Linear:
    """A linear layer whose weights and bias start at zero."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class CosineHead(nn.Module):
    """Logits as `scale` times the cosine to each class's anchor vector, as in CLIP.

    A method's `start` sets the anchors and the scale. The anchors train only if `learnt`.
    """

    anchors: Tensor
    scale: Tensor

    def __init__(self, width: int, classes: int, learnt: bool = False) -> None:
        super().__init__()
        anchors = torch.zeros(classes, width)
        if learnt:
            self.anchors = nn.Parameter(anchors)
        else:
            self.register_buffer("anchors", anchors)
        self.register_buffer("scale", torch.tensor(1.0))

    def forward(self, features: Tensor, anchors: Tensor | None = None) -> Tensor:
        """Logits as (image, class). `anchors`, if given, replace the head's own."""
        anchors = self.anchors if anchors is None else anchors
        # At a scale of 100, half precision would blur the gaps between classes.
        with torch.autocast(features.device.type, enabled=False):
            return self.scale * normalize(features.float()) @ normalize(anchors).T
