"""A site's own counterfactual generator, which learns there and never leaves."""

from torch import Tensor, nn

from fedcausal_app.methods.local_state import restore, stash
from fedcausal_app.methods.rounds import LocalRound


class SiteGenerator:
    """A generator network with its optimiser, restored from the site's private state."""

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
