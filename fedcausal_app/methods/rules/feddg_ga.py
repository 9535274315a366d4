"""Generalization adjustment (Zhang et al., CVPR 2023): a site that the shared model serves worse
than its own did gets more weight."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcausal_app.errors import InputError
from fedcausal_app.methods.options import AdjustmentOptions
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState, Update
from fedcausal_app.methods.rules import Mean
from fedcausal_app.settings import Settings


class Adjustment(Mean):
    """The server rule: a mean whose weights follow each site's generalisation gap.

    The gap is the shared model's validation loss at the site, less that of its own last model.
    """

    name = "feddg-ga"
    options: AdjustmentOptions

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if settings.fraction_train < 1:
            raise InputError("feddg-ga weighs all sites in every round. Unset 'fraction-train'.")

    def before_training(self, local: LocalRound) -> None:
        last = local.private.get("feddg-ga/loss")
        self.is_known = last is not None
        self.gap = torch.zeros(()) if last is None else _validation_loss(local) - last

    def after_training(self, local: LocalRound) -> dict[str, Tensor]:
        local.private["feddg-ga/loss"] = _validation_loss(local)
        return {"feddg-ga/gap": self.gap, "feddg-ga/known": torch.tensor(float(self.is_known))}

    def aggregate(
        self,
        state: ServerState,
        updates: Sequence[Update],
        weights: Sequence[float],
        server: ServerRound,
    ) -> ServerState:
        sites = list(server.examples)
        shares = state.memory.get("feddg-ga/shares", np.full(len(sites), 1 / len(sites)))
        if len(updates) == len(sites) and all(
            update.extras["feddg-ga/known"] for update in updates
        ):
            gaps = np.array([update.extras["feddg-ga/gap"] for update in updates], np.float64)
            left = 1 - (server.number - 1) / self.settings.rounds
            shares = adjust(shares, gaps, self.options.step * left)
        present = [shares[sites.index(update.site)] for update in updates]
        state = super().aggregate(state, updates, present if any(present) else weights, server)
        return replace(state, memory=state.memory | {"feddg-ga/shares": shares})


def adjust(
    shares: NDArray[np.float64], gaps: NDArray[np.float64], step: float
) -> NDArray[np.float64]:
    """The sites' next weights: moved by at most `step` toward large gaps, and summing to 1."""
    centred = gaps - gaps.mean()
    if not step or gaps.min() == gaps.max():
        return shares
    shares = np.maximum(shares + step * centred / centred.max(), 0)
    return np.asarray(shares / shares.sum())


@torch.no_grad()
def _validation_loss(local: LocalRound) -> Tensor:
    features, labels = local.features("validation")
    return local.model.task.loss(local.model.eval().classify(features), labels)
