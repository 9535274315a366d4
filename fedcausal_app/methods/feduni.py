"""FedUni (Zhang et al., "Causality Inspired Federated Learning for OOD Generalization", ICML 2025).

Sites share the extractor φ, the classifier ω and the compressor s. Each keeps its own generator ψ.
Equation numbers are the paper's; `docs/methods.md` says where and why we depart from it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from fedcausal_app.errors import InputError
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.local_state import restore, stash
from fedcausal_app.methods.options import FedUniOptions
from fedcausal_app.methods.rounds import LocalRound
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import Classifier
from fedcausal_app.models.generator import PerImageGenerator, PrintedGenerator
from fedcausal_app.models.heads import CompressedClassifier


class FedUni(FedAvg):
    """Each step trains the generator, then the extractor and classifier, then the compressor."""

    name = "feduni"
    options: FedUniOptions
    weighting = "equal"
    step_cost = 2.2

    def check_settings(self) -> None:
        if self.options.generator and not self.settings.may_recolour:
            raise InputError(
                "FedUni's generator changes what 'preserve' names. Set feduni.generator=false."
            )
        if self.options.generator and self.settings.frozen:
            raise InputError(
                "FedUni's generator needs images, and a frozen backbone keeps only features. "
                "Set tune=lora in place of 'frozen', or feduni.generator=false."
            )

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        if self.options.compressor:
            return CompressedClassifier(backbone, len(classes))
        return super().build_model(backbone, classes)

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
        terms = [model.task.loss(model.head(view), labels) for view in features]  # Eq. 15
        if isinstance(model, CompressedClassifier) and options.adversarial:
            with torch.no_grad():
                mask = model.compressor(original)
            terms.append(model.task.loss(model.head((1 - mask) * original), labels))  # Eq. 16
        if options.generator and options.beta:
            contrast = contrastive_loss(original, features[1], options.temperature)
            terms.append(options.beta * contrast)
        return torch.stack(terms).sum()

    def finish(self, local: LocalRound) -> dict[str, Tensor]:
        if self.options.generator:
            self.generator.save()
        return {}


def contrastive_loss(original: Tensor, counterfactual: Tensor, temperature: float) -> Tensor:
    """Eq. 14, with the minus sign that the paper lacks: pick each image's own counterfactual."""
    similarity = normalize(original.float()) @ normalize(counterfactual.float()).T
    diagonal = torch.arange(len(original), device=original.device)
    return cross_entropy(similarity / temperature, diagonal)


def compressor_loss(
    model: CompressedClassifier, features: Tensor, labels: Tensor, lambda_: float
) -> Tensor:
    """Eq. 13: the kept features predict the label, and the rest do not."""
    mask = model.compressor(features)
    kept = model.task.loss(model.head(mask * features), labels)
    return kept - lambda_ * model.task.loss(model.head((1 - mask) * features), labels)


class SiteGenerator:
    """A generator network with its optimiser, which learns at one site and never leaves it."""

    def __init__(self, local: LocalRound, network: nn.Module, learns: bool, alpha: float) -> None:
        self.network = network.to(local.device).requires_grad_(learns)
        self._local, self._learns, self._alpha = local, learns, alpha
        self._optimizer = local.optimizer(network.parameters())
        self._random = local.random("counterfactuals")
        restore(local.private, "generator", network, self._optimizer)

    def step(self, images: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Make a counterfactual of each image, and train on them. Also returns the loss to log."""
        counterfactuals = self.network(images, self._random)
        losses = {}
        if self._learns:
            losses["generator"] = generator_loss(images, counterfactuals, self._alpha)
            self._local.descend(losses["generator"], self._optimizer)
        return counterfactuals.detach(), losses

    def save(self) -> None:
        """Keep the network and its optimiser for the site's next round."""
        stash(self._local.private, "generator", self.network, self._optimizer)


def generator_loss(images: Tensor, counterfactuals: Tensor, alpha: float) -> Tensor:
    """FedUni's Eq. 5 to 7. Norms are means, so that α means the same at every image size."""

    def norm(values: Tensor) -> Tensor:
        return values.abs().mean(dim=(1, 2, 3))

    diversity = norm(counterfactuals - images) / norm(counterfactuals).clamp(min=1e-6)
    return (alpha * (norm(counterfactuals) - norm(images)).abs() - diversity).mean()
