"""The model that sites share: a backbone and a head."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.common.hardware import autocast
from fedcausal_app.models.adaptation import adapt_predictions
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.refit import Refit
from fedcausal_app.models.views import Views
from fedcausal_app.tasks import SingleLabel, Task


class Inference(NamedTuple):
    """What `Classifier.infer` returns: a row for each image, and features of a sample."""

    log_probabilities: NDArray[np.float32]
    outlier_scores: NDArray[np.float32] | None
    features: Tensor | None = None
    adaptation: float = 0.0  # how far adapting went, from 0 to 1


class Classifier(nn.Module):
    """A backbone and a head. A method that predicts in another way overrides `classify`."""

    kind: ClassVar[str] = "linear"  # its name in `model.json`, if it is one of `heads.HEADS`
    task: Task = SingleLabel()
    precision = "fp32"  # of the backbone, in a prediction
    refit: Refit | None = None  # of a model that is calibrated to a site

    def __init__(self, backbone: Backbone, head: nn.Module, **arguments: int | None) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.arguments = arguments  # of a built-in subclass, with which loading builds it again

    def classify(self, features: Tensor) -> Tensor:
        """Logits from the backbone's features."""
        logits: Tensor = self.head(features)
        return logits

    def outlier_scores(self, features: Tensor) -> Tensor | None:
        """A score that is larger for images less like the sources', or `None` if it has none."""
        return None

    def parts(self, features: Tensor) -> dict[str, Tensor]:
        """Intermediate representations of the features by name, for the report to analyse."""
        return {}

    def predict(self, images: Tensor, views: Views) -> tuple[Tensor, Tensor]:
        """Logits and features, as means over the views that a prediction uses."""
        # An `autocast` that is off would switch off the caller's too.
        is_half = self.precision != "fp32"
        with autocast(images.device, self.precision) if is_half else nullcontext():
            features = [
                self.backbone.view(images, n, views.texture, views.mix) for n in views.predicted
            ]
        if is_half:
            features = [view.float() for view in features]
        logits = torch.stack([self.classify(view) for view in features]).mean(dim=0)
        mean = torch.stack(features).mean(dim=0)
        return self.refit(logits, mean) if self.refit else logits, mean

    def forward(self, images: Tensor) -> Tensor:
        """Logits as (image, class), from images in [0, 1]."""
        return self.classify(self.backbone(images))

    def get_weights(self) -> Arrays:
        """A NumPy copy of the state dict. What must stay at a site belongs in the method."""
        return to_arrays(self.state_dict())

    def set_weights(self, weights: Arrays) -> None:
        """Load weights in the form that `get_weights` returns."""
        self.load_state_dict(to_tensors(weights))

    def log_probabilities(
        self, batches: Iterable[NDArray[Any]], views: Views, adapt: bool = False
    ) -> NDArray[np.float32]:
        """The log-probabilities from `infer`, as (image, class)."""
        return self.infer(batches, views, adapt).log_probabilities

    @torch.no_grad()
    def infer(
        self, batches: Iterable[NDArray[Any]], views: Views, adapt: bool = False, stride: int = 0
    ) -> Inference:
        """Predict all batches, as both a run's test and a later `predict` do.

        `adapt` applies `adapt_predictions`. With a `stride` of n, the features of every nth image
        are kept.
        """
        self.eval()
        outputs, embeddings, outliers, kept = [], [], [], []
        seen = 0
        for batch in batches:
            logits, features = self.predict(to_inputs(batch, self.backbone.mean.device), views)
            outputs.append(self.task.log_probabilities(logits.float()))
            if (scores := self.outlier_scores(features)) is not None:
                outliers.append(scores.float().cpu().numpy())
            if adapt:
                embeddings.append(features)
            if stride:
                kept.append(features[-seen % stride :: stride].clone())
            seen += len(batch)
        if not outputs:
            return Inference(np.empty((0, 0), np.float32), None)
        predictions, extent = torch.cat(outputs), 0.0
        if adapt:
            predictions, extent = adapt_predictions(torch.cat(embeddings), predictions)
        return Inference(
            predictions.cpu().numpy(),
            np.concatenate(outliers) if outliers else None,
            torch.cat(kept) if kept else None,
            extent,
        )


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """An array as a tensor on `device`. On CUDA, pinned memory makes the copy asynchronous."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_inputs(batch: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """A batch as a model's input: pixels scaled to [0, 1], or cached features unchanged."""
    inputs = (batch if isinstance(batch, Tensor) else to_device(batch, device)).contiguous()
    return inputs / 255 if inputs.dtype == torch.uint8 else inputs


def to_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    """Copy tensors to NumPy arrays. bfloat16, which NumPy lacks, becomes float32."""
    arrays = {}
    for name, value in tensors.items():
        tensor = torch.as_tensor(value)  # a user's method may give a number
        wide = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
        copy = wide.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        arrays[name] = copy.numpy()
    return arrays


def to_tensors(arrays: Arrays) -> dict[str, Tensor]:
    """Arrays as CPU tensors, which share memory with those that are writable."""
    return {name: torch.from_numpy(np.require(a, requirements="W")) for name, a in arrays.items()}


def inference_batch(size: int) -> int:
    """How many images of `size` px to predict at once, for about the same memory at any size."""
    return min(max(2**20 // size**2, 1), 1024)


def frozen_names(model: nn.Module) -> list[str]:
    """The model's weights that take no gradient. They stay in it, but need not travel."""
    parameters, weights = model.named_parameters(remove_duplicate=False), model.state_dict()
    return [name for name, value in parameters if not value.requires_grad and name in weights]


def zero_linear(inputs: int, outputs: int) -> nn.Linear:
    """A linear layer whose weights and bias start at zero."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
