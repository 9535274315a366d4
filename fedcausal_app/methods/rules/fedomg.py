"""FedOMG (Nguyen et al., ICLR 2025): the server bends the mean update toward the site that it
serves worst."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.common.arrays import Arrays, is_statistic, weighted_mean
from fedcausal_app.methods.options import MatchingOptions
from fedcausal_app.methods.rules import Mean


class Matching(Mean):
    """The server rule: steps along the mix of the updates that `matching_mixture` finds."""

    name = "fedomg"
    options: MatchingOptions

    def combine(
        self, before: Arrays, trained: Sequence[Arrays], weights: Sequence[float]
    ) -> Arrays:
        def changes(name: str) -> NDArray[np.float64]:
            after = np.stack([site[name].ravel() for site in trained], dtype=np.float64)
            return after - before[name].ravel()

        # Running statistics are averaged: a step beyond the sites could make a variance negative.
        combined = weighted_mean(trained, weights)
        learnt = [name for name, array in before.items() if not is_statistic(name, array)]
        scales = len(weights) * np.asarray(weights) / np.sum(weights)
        gram = np.zeros((len(scales), len(scales)))
        for block in map(changes, learnt):
            gram += block @ block.T
        mixture = scales * matching_mixture(gram * np.outer(scales, scales), self.options.kappa)
        for name in learnt:
            step = self.options.lr * (mixture @ changes(name)).reshape(before[name].shape)
            combined[name] = np.asarray(before[name] + step, before[name].dtype)
        return combined


def matching_mixture(gram: NDArray[np.float64], kappa: float) -> NDArray[np.float64]:
    """The step g₀ + κ‖g₀‖·g_λ/‖g_λ‖, as a weight for each update.

    `gram` holds the updates' inner products, and g₀ is their mean.
    """
    from scipy.optimize import minimize

    even = np.full(len(gram), 1 / len(gram))
    if not (kappa and even @ gram @ even > 0):
        return even
    gram = gram / (even @ gram @ even)  # g₀ now has length 1

    def objective(mix: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        length = np.sqrt(max(mix @ gram @ mix, 1e-18))
        return mix @ gram @ even + kappa * length, gram @ (even + kappa * mix / length)

    simplex = {"type": "eq", "fun": lambda mix: mix.sum() - 1, "jac": np.ones_like}
    bounds = [(0, 1)] * len(gram)
    options = {"ftol": 1e-12, "maxiter": 200}
    mix = minimize(objective, even, jac=True, bounds=bounds, constraints=simplex, options=options).x
    length = np.sqrt(max(mix @ gram @ mix, 0))
    # Updates that cancel out give no direction to bend toward.
    return even + kappa * mix / length if length > 1e-4 else even
