"""FedUni's compressor: a soft mask over the features that matter for the image at hand."""

from torch import Tensor, nn

from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import Classifier


class Compressor(nn.Sequential):
    """An MLP that gives each feature a weight between 0 and 1."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__(
            nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width), nn.Sigmoid()
        )

    def divide(self, features: Tensor) -> dict[str, Tensor]:
        """The `mask`, and the parts of the features that it keeps and leaves inactive."""
        mask = self(features)
        return {"mask": mask, "kept": mask * features, "inactive": (1 - mask) * features}


class CompressedClassifier(Classifier):
    """A classifier whose head sees masked features: ω(s(z) ⊙ z) in the paper's symbols."""

    def __init__(self, backbone: Backbone, head: nn.Module) -> None:
        super().__init__(backbone, head)
        self.compressor = Compressor(backbone.width, max(backbone.width // 2, 1))

    def classify(self, features: Tensor) -> Tensor:
        """Logits from the masked features."""
        return super().classify(self.compressor(features) * features)

    def parts(self, features: Tensor) -> dict[str, Tensor]:
        return self.compressor.divide(features)
