"""Fed3R (Fanì et al., ICML 2024): the ridge regression on all sites' features, in one exchange."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedcausal_app.common.arrays import total
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.options import Fed3ROptions
from fedcausal_app.methods.rounds import LocalRound, ServerRound, ServerState
from fedcausal_app.methods.symmetric import fold, unfold
from fedcausal_app.models.classifier import to_arrays


class Fed3R(FedAvg):
    """Solves for the linear head from the sites' sums, and takes no rounds."""

    name = "fed3r"
    options: Fed3ROptions
    trains = False
    backbone_family = "frozen"
    sums_suffice = True
    has_per_image_form = True

    def answer(self, local: LocalRound, question: str) -> dict[str, Tensor]:
        features, labels = local.features("train")
        z = pad(features.cpu().double(), (0, 1), value=1)  # the last column gives the bias
        y = local.model.task.targets(labels.cpu(), len(local.classes)).double()
        return {"zz": fold(z.T @ z), "zy": z.T @ y}

    def begin(self, state: ServerState, server: ServerRound) -> ServerState:
        sums = total(server.ask(server.examples, "moments", state).values())
        zz, zy = unfold(sums["zz"]), torch.from_numpy(sums["zy"])
        solution = torch.linalg.solve(zz + self.options.lambda_ * torch.eye(len(zz)), zy)
        lengths = solution[:-1].norm(dim=0)
        solution = (solution / lengths.where(lengths > 0, 1)).float()
        head = to_arrays({"head.weight": solution[:-1].T, "head.bias": solution[-1]})
        return replace(state, weights=state.weights | head)
