"""FedUni (Zhang et al., "Causality Inspired Federated Learning for OOD Generalization", ICML 2025).

Sites share the extractor φ, the classifier ω and the compressor s. Each keeps its own generator ψ.
Equation numbers are the paper's; `docs/methods.md` says where and why we depart from it.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from fedcausal_app.methods.counterfactuals import SiteGenerator
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.rounds import LocalRound
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import Classifier
from fedcausal_app.models.compressor import CompressedClassifier
from fedcausal_app.models.generator import PerImageGenerator, PrintedGenerator
from fedcausal_app.models.heads import zero_linear
from fedcausal_app.settings import Options


class FedUniOptions(Options):
    generator: bool = Field(True, description="Train on counterfactuals (Eq. 14 and 15).")
    generator_form: Literal["per-image", "printed"] = Field(
        "per-image", description="`printed` is the paper's form, which degenerates."
    )
    train_generator: bool = Field(True, description="Update the generator (Eq. 7).")
    texture: float = Field(
        0.5, ge=0, le=1, description="Share of per-image kernels that alter edges, not only colour."
    )
    compressor: bool = Field(True, description="Mask inactive features (Eq. 13).")
    adversarial: bool = Field(True, description="Keep masked-out features informative (Eq. 16).")
    alpha: float = Field(0.1, ge=0, description="α: weight of the generator's norm penalty.")
    beta: float = Field(1.0, ge=0, description="β: weight of the contrastive loss.")
    lambda_: float = Field(0.01, ge=0, description="λ: weight of the compressor's second term.")
    temperature: float = Field(0.1, gt=0, description="τ of the contrastive loss.")


class FedUni(FedAvg):
    name = "feduni"
    options_type = FedUniOptions
    options: FedUniOptions
    weighting = "equal"

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        kind = CompressedClassifier if self.options.compressor else Classifier
        return kind(backbone, zero_linear(backbone.width, len(classes)))

    def start(self, local: LocalRound) -> None:
        model, options = local.model, self.options
        self.optimizer = local.optimizer([*model.backbone.parameters(), *model.head.parameters()])
        if isinstance(model, CompressedClassifier):
            parameters = [*model.compressor.parameters(), *model.head.parameters()]
            self.compressor_optimizer = local.optimizer(parameters)
        if options.generator:
            is_printed = options.generator_form == "printed"
            generator = PrintedGenerator() if is_printed else PerImageGenerator(options.texture)
            self.generator = SiteGenerator(local, generator, options.train_generator, options.alpha)

    def step(self, local: LocalRound, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Lines 7 to 11 of Algorithm 1."""
        model, options = local.model, self.options
        losses: dict[str, Tensor] = {}
        views = images
        if options.generator:
            counterfactuals, losses = self.generator.step(images)
            # One pass over both, so that batch norm cannot hide how the two differ.
            views = torch.cat([images, counterfactuals])

        with local.autocast():
            features = model.backbone(views).split(len(labels))
            losses["loss"] = self.extractor_loss(model, features, labels)
        local.descend(losses["loss"], self.optimizer)

        if isinstance(model, CompressedClassifier):
            with local.autocast():
                original = features[0].detach()
                losses["compressor"] = compressor_loss(model, original, labels, options.lambda_)
            local.descend(losses["compressor"], self.compressor_optimizer)
        return losses

    def extractor_loss(
        self, model: Classifier, features: tuple[Tensor, ...], labels: Tensor
    ) -> Tensor:
        """Eq. 17, from the features of the images and, if there are any, their counterfactuals."""
        options, original = self.options, features[0]
        terms = [cross_entropy(model.head(view), labels) for view in features]  # Eq. 15
        if isinstance(model, CompressedClassifier) and options.adversarial:
            with torch.no_grad():
                mask = model.compressor(original)
            terms.append(cross_entropy(model.head((1 - mask) * original), labels))  # Eq. 16
        if options.generator and options.beta:
            terms.append(
                options.beta * contrastive_loss(original, features[1], options.temperature)
            )
        return torch.stack(terms).sum()

    def finish(self, local: LocalRound) -> dict[str, Tensor]:
        if self.options.generator:
            self.generator.save()
        return {}


def contrastive_loss(original: Tensor, counterfactual: Tensor, temperature: float) -> Tensor:
    """Eq. 14, with the minus sign that the paper lacks: pick each image's own counterfactual."""
    similarity = normalize(original.float()) @ normalize(counterfactual.float()).T
    own = torch.arange(len(original), device=original.device)
    return cross_entropy(similarity / temperature, own)


def compressor_loss(
    model: CompressedClassifier, features: Tensor, labels: Tensor, lambda_: float
) -> Tensor:
    """Eq. 13: the kept features predict the label, and the rest do not."""
    mask = model.compressor(features)
    kept = cross_entropy(model.head(mask * features), labels)
    return kept - lambda_ * cross_entropy(model.head((1 - mask) * features), labels)
