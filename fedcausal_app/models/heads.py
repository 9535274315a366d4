"""The built-in methods' classifiers. A stored model names its own in `HEADS`.

Each takes a backbone, the number of classes, and the `arguments` that shape its weights.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus

from fedcausal_app.models.backbones import Backbone, standardise
from fedcausal_app.models.causal import CausalModule, Eraser, Gaussian
from fedcausal_app.models.classifier import Classifier, zero_linear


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


class BlendedHead(CosineHead):
    """Also holds the `zero_shot` anchors, whose logits have a `share` in a prediction."""

    zero_shot: Tensor
    share: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes)
        self.register_buffer("zero_shot", torch.zeros(classes, width))
        self.register_buffer("share", torch.tensor(0.0))

    def blend(self, logits: Tensor, features: Tensor) -> Tensor:
        """Trained `logits`, moved by the share toward zero-shot's for the encoder's `features`."""
        return logits + self.share * (self.forward(features, self.zero_shot) - logits)


class Compressor(nn.Sequential):
    """FedUni's soft mask: an MLP that gives each feature a weight between 0 and 1."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__(
            nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width), nn.Sigmoid()
        )

    def divide(self, features: Tensor) -> dict[str, Tensor]:
        """The `mask`, and the parts of the features that it keeps and leaves inactive."""
        mask = self(features)
        return {"mask": mask, "kept": mask * features, "inactive": (1 - mask) * features}


def linear_classifier(backbone: Backbone, classes: int) -> Classifier:
    """A linear head that starts at random."""
    return Classifier(backbone, nn.Linear(backbone.width, classes))


class CosineClassifier(Classifier):
    """Zero-shot CLIP's: picks the class whose anchor is nearest to the features."""

    kind = "cosine"

    def __init__(self, backbone: Backbone, classes: int) -> None:
        super().__init__(backbone, CosineHead(backbone.width, classes))


class CompressedClassifier(Classifier):
    """FedUni's: a linear head on masked features, ω(s(z) ⊙ z) in the paper's symbols."""

    kind = "compressed"

    def __init__(self, backbone: Backbone, classes: int) -> None:
        super().__init__(backbone, zero_linear(backbone.width, classes))
        self.compressor = Compressor(backbone.width, max(backbone.width // 2, 1))

    def classify(self, features: Tensor) -> Tensor:
        return super().classify(self.compressor(features) * features)

    def parts(self, features: Tensor) -> dict[str, Tensor]:
        return self.compressor.divide(features)


class ConceptClassifier(Classifier):
    """CauFed-CLIP's: infers the concept, and scores it against each class's anchor."""

    kind = "concept"

    def __init__(
        self,
        backbone: Backbone,
        classes: int,
        hidden: int,
        causal: bool,
        learnt: bool = False,
        site_axes: int = 0,
        blends: bool = False,
    ) -> None:
        width = backbone.width
        head = BlendedHead(width, classes) if blends else CosineHead(width, classes, learnt)
        super().__init__(
            backbone, head, hidden=hidden, causal=causal, site_axes=site_axes, blends=blends
        )
        self.causal = CausalModule(width, hidden) if causal else None
        self.eraser = Eraser(width, site_axes) if site_axes else nn.Identity()

    def classify(self, features: Tensor) -> Tensor:
        x = standardise(features)
        logits = super().classify(self.eraser(self.causal(x)) if self.causal else x)
        return self.head.blend(logits, x) if isinstance(self.head, BlendedHead) else logits

    def parts(self, features: Tensor) -> dict[str, Tensor]:
        if not self.causal:
            return {}
        means = self.causal.means(standardise(features))
        return means | {"c": self.eraser(means["c"])}


class CausalClassifier(Classifier):
    """fedcausal's: compressor, causal module and linear head. The first two start as identities."""

    kind = "causal"

    def __init__(
        self, backbone: Backbone, classes: int, hidden: int, compressor: bool, causal: bool
    ) -> None:
        head = zero_linear(backbone.width, classes)
        super().__init__(backbone, head, hidden=hidden, compressor=compressor, causal=causal)
        self.compressor = Compressor(backbone.width, hidden) if compressor else None
        self.causal = CausalModule(backbone.width, hidden) if causal else None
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


class AdaptedClassifier(Classifier):
    """FedCLIP's, or with `batch_norm` FAA-CLIP's: scores A(x) ⊙ x. It starts as zero-shot CLIP."""

    kind = "adapted"

    def __init__(self, backbone: Backbone, classes: int, batch_norm: bool) -> None:
        width = backbone.width
        super().__init__(backbone, CosineHead(width, classes), batch_norm=batch_norm)
        hidden = [nn.BatchNorm1d(width), nn.LeakyReLU()] if batch_norm else [nn.Tanh()]
        self.adapter = nn.Sequential(
            nn.Linear(width, width), *hidden, zero_linear(width, width), nn.Softmax(dim=1)
        )

    def adapt(self, features: Tensor) -> Tensor:
        """The features, times the adapter's mask."""
        mask: Tensor = self.adapter(features)
        return mask * features

    def classify(self, features: Tensor) -> Tensor:
        return super().classify(self.adapt(features))


class ProjectedClassifier(Classifier):
    """MOON's: a linear head after a two-layer projection, or after none if `outputs` is 0."""

    kind = "projected"

    def __init__(self, backbone: Backbone, classes: int, outputs: int) -> None:
        width = backbone.width
        super().__init__(backbone, zero_linear(outputs or width, classes), outputs=outputs)
        self.projection = nn.Sequential()
        if outputs:
            self.projection.extend([nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs)])

    def classify(self, features: Tensor) -> Tensor:
        return super().classify(self.projection(features))


class GaussianClassifier(Classifier):
    """FedSR's: encodes the features as a Gaussian, and averages predictions over fixed draws."""

    kind = "gaussian"
    noise: Tensor

    def __init__(self, backbone: Backbone, classes: int, width: int | None, draws: int) -> None:
        latents = width or backbone.width
        super().__init__(backbone, zero_linear(latents, classes), width=width, draws=draws)
        self.encode = nn.Linear(backbone.width, 2 * latents)
        # A Gaussian for each class. They are averaged, so that all sites align to the same ones.
        reference = torch.tensor([0.0, 1.0]).repeat_interleave(latents)
        self.references = nn.Parameter(reference.repeat(classes, 1))
        # The same draws for every image, so that a prediction does not depend on its batch.
        self.register_buffer("noise", torch.randn(draws, 1, latents))

    def classify(self, features: Tensor) -> Tensor:
        mean, log_variance = as_gaussian(self.encode(features))
        logits = super().classify(mean + (log_variance / 2).exp() * self.noise)
        return logits.log_softmax(dim=2).logsumexp(dim=0) - math.log(len(logits))


def as_gaussian(values: Tensor) -> Gaussian:
    """Read the first half of each row as means, and the softplus of the rest as deviations."""
    mean, raw = values.float().chunk(2, dim=1)
    return Gaussian(mean, 2 * softplus(raw).clamp(min=1e-8).log())


class ScoredClassifier(Classifier):
    """FOOGD's: a linear head, and a score network on the same features."""

    kind = "scored"

    def __init__(self, backbone: Backbone, classes: int, hidden: int) -> None:
        width = backbone.width
        super().__init__(backbone, zero_linear(width, classes), hidden=hidden)
        self.score = nn.Sequential(
            nn.Linear(width, hidden), nn.LayerNorm(hidden), nn.ELU(), nn.Linear(hidden, width)
        )

    def outlier_scores(self, features: Tensor) -> Tensor:
        lengths: Tensor = self.score(features).norm(dim=1)
        return lengths


HEADS: dict[str, Callable[..., Classifier]] = {
    Classifier.kind: linear_classifier,
    **{head.kind: head for head in Classifier.__subclasses__() if head.__module__ == __name__},
}
