"""FedSDR with FedAvg: sites find shortcut features together, and keep the predictor clear of them.

**A reconstruction** of Tang et al. (ICLR 2024), whose code is not public. The formulas follow our
recollection of the paper, and the numbers are ours.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, one_hot, pad

from fedcausal_app.common.arrays import join, select
from fedcausal_app.errors import InputError
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.options import FedSDROptions
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState, Update
from fedcausal_app.models.classifier import frozen_names
from fedcausal_app.models.seeding import borrowed_stream


class FedSDR(FedAvg):
    """Trains a second model to find shortcuts, and keeps the features uncorrelated with them.

    That model starts as a copy of the shared one. The broadcast holds its weights, except the
    frozen ones, and a head on its features for each domain.
    """

    name = "fedsdr"
    options: FedSDROptions
    caveat = "fedsdr is a reconstruction: its authors' code is not public."
    step_cost = 2
    sums_suffice = False  # it keeps a head for each domain

    def check_settings(self) -> None:
        if self.settings.frozen:
            raise InputError("fedsdr learns two encoders, so it cannot be frozen. Unset 'frozen'.")

    def begin(self, state: ServerState, server: ServerRound) -> ServerState:
        head = np.pad(np.zeros_like(state.weights["head.weight"]), [(0, 0), (0, 1)])  # with a bias
        heads = dict.fromkeys(sorted(set(server.domains.values())), head)
        return replace(state, broadcast=join({"heads": heads}))

    def start(self, local: LocalRound) -> None:
        super().start(local)
        self.shortcut = deepcopy(local.model)
        self.shortcut.load_state_dict(select(local.broadcast, "shortcut"), strict=False)
        heads = select(local.broadcast, "heads")
        self.heads = torch.stack([heads[domain] for domain in sorted(heads)])
        self.domain_head = heads[local.domain].clone().requires_grad_()
        self.discoverer = local.optimizer([*self.shortcut.parameters(), self.domain_head])

    def step(self, local: LocalRound, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        options, model = self.options, local.model
        for copy, layer in zip(self.shortcut.modules(), model.modules(), strict=True):
            copy.training = layer.training
        with local.autocast(), borrowed_stream(local.device):
            shortcuts = self.shortcut.backbone(images)
            inputs = pad(shortcuts, (0, 1), value=1)
            reward = options.lambda_ * environments_disagreement(inputs @ self.heads.mT)
            discovery = model.task.loss(self.shortcut.head(shortcuts), labels)
            discovery = discovery - reward.clamp(max=options.alpha)
            fit = model.task.loss(linear(inputs.detach(), self.domain_head), labels)
        local.descend(discovery + fit, self.discoverer)

        with local.autocast():
            features = model.backbone(images)
            loss = model.task.loss(model.head(features), labels)
        if options.gamma:
            penalty = dependence(features, shortcuts.detach(), labels, len(local.classes))
            loss = loss + options.gamma * penalty
        local.descend(loss, self.optimizer)
        return {"loss": loss, "discovery": discovery}

    def finish(self, local: LocalRound) -> dict[str, Tensor]:
        frozen = frozen_names(self.shortcut)
        changed = {n: value for n, value in self.shortcut.state_dict().items() if n not in frozen}
        return join({"shortcut": changed}) | {"head": self.domain_head}

    def aggregate(
        self, state: ServerState, updates: Sequence[Update], server: ServerRound
    ) -> ServerState:
        heads = {}
        for domain in {server.domains[update.site] for update in updates}:
            members = [update for update in updates if server.domains[update.site] == domain]
            members = [
                replace(update, extras={"head": update.extras["head"]}) for update in members
            ]
            heads[domain] = self.average(members, "extras")["head"]
        shortcut = select(self.average(updates, "extras"), "shortcut")
        broadcast = state.broadcast | join({"shortcut": shortcut, "heads": heads})
        return replace(super().aggregate(state, updates, server), broadcast=broadcast)


def environments_disagreement(logits: Tensor) -> Tensor:
    """The mean KL divergence over images and pairs of environments, in time linear in them."""
    count = len(logits)
    log_p = logits.float().log_softmax(dim=2)
    summed = (log_p.exp() * (count * log_p - log_p.sum(dim=0))).sum(dim=(0, 2))
    return summed.mean() / max(count * (count - 1), 1)


def dependence(features: Tensor, shortcuts: Tensor, labels: Tensor, classes: int) -> Tensor:
    """The mean absolute covariance of `features` and `shortcuts`, given the label."""
    members = one_hot(labels, classes).float()
    shortcuts = shortcuts.float()
    means = members.T @ shortcuts / members.sum(dim=0).clamp(min=1)[:, None]
    return (features.float().T @ (shortcuts - means[labels]) / len(labels)).abs().mean()
