"""Baselines for detecting images that are out of distribution."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedcausal_app.errors import InputError
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.options import FedLNOptions, FOOGDOptions
from fedcausal_app.methods.rounds import LocalRound
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import Classifier
from fedcausal_app.models.heads import ScoredClassifier, linear_classifier


class FedLN(FedAvg):
    """FedAvg on LogitNorm's loss (Wei et al., ICML 2022), which ignores the logits' length."""

    name = "fedln"
    options: FedLNOptions

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        # Logits that start at zero would have no direction, and an enormous gradient.
        return linear_classifier(backbone, len(classes))

    def loss(self, local: LocalRound, images: Tensor, labels: Tensor) -> Tensor:
        return logit_norm_loss(local.model(images).float(), labels, self.options.temperature)


def logit_norm_loss(logits: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """The cross-entropy of logits that are scaled to the length 1 / `temperature`."""
    return cross_entropy(logits / (temperature * (logits.norm(dim=1, keepdim=True) + 1e-7)), labels)


ScoreFunction = Callable[[Tensor], Tensor]
_NOISE_LEVELS = 100  # evenly spaced in logarithm, from 0.01 to 1
_LANGEVIN_STEPS = 10


class FOOGD(FedAvg):
    """FOOGD (Liao et al., NeurIPS 2024): a shared score network models the features' density.

    It aligns an image with a restyled view of it, and its length marks outliers. Each step trains
    the classifier on both, then the score network.
    """

    name = "foogd"
    options: FOOGDOptions
    step_cost = 2.3

    def check_settings(self) -> None:
        if self.settings.frozen:
            raise InputError("foogd restyles images as it trains. Unset 'frozen'.")

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        return ScoredClassifier(backbone, len(classes), self.options.hidden)

    def start(self, local: LocalRound) -> None:
        model = local.model
        self.score = model.get_submodule("score")
        self.optimizer = local.optimizer([*model.backbone.parameters(), *model.head.parameters()])
        self.score_optimizer = local.optimizer(self.score.parameters())
        self.styles, self.noise = local.random("styles"), local.random("score")

    def step(self, local: LocalRound, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        options = self.options
        both = torch.cat([images, mix_amplitudes(images, self.styles)])
        with local.autocast():
            features = local.model.backbone(both)
            loss = local.model.task.loss(local.model.head(features), labels.repeat(2))
        z, restyled = features.float().chunk(2)
        if options.stein:
            loss = loss + options.stein * stein_kernel(z, restyled, self.score).mean()
        local.descend(loss, self.optimizer)

        z = z.detach()
        fit = denoising_loss(z, self.score, self.noise)
        if options.mmd:
            fit = fit + options.mmd * squared_mmd(z, langevin(z, self.score, self.noise))
        local.descend(fit, self.score_optimizer)
        return {"loss": loss, "score": fit}


def mix_amplitudes(images: Tensor, random: torch.Generator) -> Tensor:
    """Keep each image's Fourier phase, and mix its amplitude with its neighbour's in the batch."""
    spectra = torch.fft.rfft2(images)
    share = torch.rand(len(images), 1, 1, 1, generator=random, device=images.device)
    amplitudes = spectra.abs().lerp(spectra.abs().roll(1, dims=0), share)
    mixed: Tensor = torch.fft.irfft2(torch.polar(amplitudes, spectra.angle()), images.shape[2:])
    return mixed.clamp(0, 1)


def stein_kernel(first: Tensor, second: Tensor, score: ScoreFunction) -> Tensor:
    """The Stein kernel of every pair, from a Gaussian kernel with the median bandwidth."""
    distances = _squared_distances(first, second)
    s1, s2 = score(first), score(second)
    bandwidth = (distances.detach().median() / math.log(len(first) + 1)).clamp(min=1e-6)
    inner = (s1 * first).sum(dim=1)[:, None] + (s2 * second).sum(dim=1)
    along = inner - s1 @ second.T - first @ s2.T  # (s1 - s2)·(first - second)
    trace = 2 * first.shape[1] - 4 * distances / bandwidth
    return (-distances / bandwidth).exp() * (s1 @ s2.T + (2 * along + trace) / bandwidth)


def denoising_loss(z: Tensor, score: ScoreFunction, random: torch.Generator) -> Tensor:
    """The denoising score matching loss, at a random noise level for each row of `z`."""
    levels = torch.randint(_NOISE_LEVELS, (len(z), 1), generator=random, device=z.device)
    sigma = 0.01 ** (levels / (_NOISE_LEVELS - 1))
    noise = _normal(z, random)
    error: Tensor = sigma * (score(z + sigma * noise) + noise)
    return error.square().sum(dim=1).mean() / 2


def langevin(like: Tensor, score: ScoreFunction, random: torch.Generator) -> Tensor:
    """Samples of the score's density, in the shape of `like`, by Langevin dynamics."""
    samples = _normal(like, random)
    for _ in range(_LANGEVIN_STEPS):
        samples = samples + 0.005 * score(samples) + 0.1 * _normal(like, random)
    return samples


def squared_mmd(first: Tensor, second: Tensor) -> Tensor:
    """The biased estimate of the squared maximum mean discrepancy of two equal batches."""
    pooled = torch.cat([first, second])
    distances = _squared_distances(pooled, pooled)
    count = len(pooled)
    scaled = distances / (distances.detach().sum() / (count * (count - 1))).clamp(min=1e-6)
    signs = torch.cat([first.new_ones(len(first)), -second.new_ones(len(second))]) / len(first)
    return signs @ ((-scaled).exp() + (-2 * scaled).exp()) @ signs


def _squared_distances(first: Tensor, second: Tensor) -> Tensor:
    lengths = first.square().sum(dim=1)[:, None] + second.square().sum(dim=1)
    return (lengths - 2 * first @ second.T).clamp(min=0)


def _normal(like: Tensor, random: torch.Generator) -> Tensor:
    return torch.randn(like.shape, generator=random, device=like.device)
