"""The model of `fedcausal`: FedUni's compressor before CauFed-CLIP's causal module."""

from torch import Tensor, nn

from fedcausal_app.methods.options import FedCausalOptions
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.causal import CausalModule, standardise
from fedcausal_app.models.classifier import Classifier
from fedcausal_app.models.compressor import Compressor
from fedcausal_app.models.heads import zero_linear


class CausalClassifier(Classifier):
    """Compressor, causal module and a linear head. The first two start as the identity."""

    def __init__(self, backbone: Backbone, classes: int, options: FedCausalOptions) -> None:
        width = backbone.width
        super().__init__(backbone, zero_linear(width, classes))
        self.compressor = Compressor(width, options.hidden) if options.compressor else None
        self.causal = CausalModule(width, options.hidden) if options.causal else None
        if self.compressor:
            for parameter in self.compressor[-2].parameters():
                nn.init.zeros_(parameter)

    def compress(self, features: Tensor) -> Tensor:
        """The standardised features, masked by the compressor if there is one."""
        x = standardise(features)
        return standardise(self.compressor(x) * x) if self.compressor else x

    def classify(self, features: Tensor) -> Tensor:
        x = self.compress(features)
        return super().classify(self.causal(x) if self.causal else x)

    def parts(self, features: Tensor) -> dict[str, Tensor]:
        parts = self.compressor.divide(standardise(features)) if self.compressor else {}
        return parts | (self.causal.means(self.compress(features)) if self.causal else {})
