"""CauFed-CLIP's causal module: a concept c causes content s and style z, which cause features x."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from fedcausal_app.models.classifier import zero_linear

# Small beside the features' own variance of 1, so that the first samples are still the image's.
_FIRST_LOG_VARIANCE = -4.0


class Gaussian(NamedTuple):
    """A normal distribution with a diagonal covariance."""

    mean: Tensor
    log_variance: Tensor

    def sample(self, random: torch.Generator) -> Tensor:
        """Draw by the reparameterisation trick, so that gradients reach mean and variance."""
        noise = torch.randn(self.mean.shape, generator=random, device=self.mean.device)
        return self.mean + (self.log_variance / 2).exp() * noise

    def divergence(self, other: "Gaussian") -> Tensor:
        """KL(self ‖ other), as a mean over images and dimensions."""
        ratio = self.log_variance - other.log_variance
        distance = (self.mean - other.mean).square() * (-other.log_variance).exp()
        return (ratio.exp() - ratio - 1 + distance).mean() / 2


class Latents(NamedTuple):
    """Samples of content `s`, style `z` and concept `c`, and their loss."""

    s: Tensor
    z: Tensor
    c: Tensor
    negative_elbo: Tensor


def _correction(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), zero_linear(hidden, outputs))


class _Posterior(nn.Module):
    """A Gaussian around its first input, which a network that starts at zero corrects."""

    def __init__(self, inputs: int, width: int, hidden: int) -> None:
        super().__init__()
        self.network = _correction(inputs * width, hidden, 2 * width)

    def forward(self, *inputs: Tensor) -> Gaussian:
        shift, spread = self.network(torch.cat(inputs, dim=1)).float().chunk(2, dim=1)
        return Gaussian(inputs[0] + shift, (_FIRST_LOG_VARIANCE + spread).clamp(-12, 4))


class _Prior(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.network = _correction(width, hidden, width)
        self.log_variance = nn.Parameter(torch.zeros(width))

    def forward(self, concept: Tensor) -> Gaussian:
        return Gaussian(concept + self.network(concept), self.log_variance)


class Eraser(nn.Module):
    """Removes a few orthonormal `axes`, of which unused ones are zero, around a `centre`."""

    axes: Tensor
    centre: Tensor

    def __init__(self, width: int, axes: int) -> None:
        super().__init__()
        self.register_buffer("axes", torch.zeros(axes, width))
        self.register_buffer("centre", torch.zeros(width))

    def forward(self, values: Tensor) -> Tensor:
        """The values, with the centre's own place on each axis."""
        return values - (values - self.centre) @ self.axes.T @ self.axes


class CausalModule(nn.Module):
    """A variational model that infers a concept from standardised features.

    Before any training, the concept equals the input.
    """

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.q_s, self.q_z = _Posterior(1, width, hidden), _Posterior(1, width, hidden)
        self.q_c = _Posterior(2, width, hidden)
        self.p_s, self.p_z = _Prior(width, hidden), _Prior(width, hidden)
        self.p_x = _correction(2 * width, hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        """The concept's mean."""
        return self.means(x)["c"]

    def means(self, x: Tensor) -> dict[str, Tensor]:
        """The posterior means of `s`, `z` and `c`, by name."""
        s, z = self.q_s(x).mean, self.q_z(x).mean
        return {"s": s, "z": z, "c": self.q_c(s, z).mean}

    def sample(self, x: Tensor, random: torch.Generator) -> Latents:
        """One draw of each latent variable, and its estimate of Eq. 7."""
        q_s, q_z = self.q_s(x), self.q_z(x)
        s, z = q_s.sample(random), q_z.sample(random)
        q_c = self.q_c(s, z)
        c = q_c.sample(random)
        rebuilt = (s + z) / 2 + self.p_x(torch.cat([s, z], dim=1))
        zero = x.new_zeros(())
        terms = [
            mse_loss(rebuilt, x.detach()) / 2,
            q_c.divergence(Gaussian(zero, zero)),
            q_s.divergence(self.p_s(c)),
            q_z.divergence(self.p_z(c)),
        ]
        return Latents(s, z, c, torch.stack(terms).sum())
