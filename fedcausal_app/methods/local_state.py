"""Keep a module and its optimiser in a site's private state from round to round."""

from collections import defaultdict

from torch import Tensor, nn
from torch.optim import Optimizer


def stash(
    private: dict[str, Tensor], name: str, module: nn.Module, optimizer: Optimizer | None = None
) -> None:
    for key, tensor in module.state_dict().items():
        private[f"{name}/weights/{key}"] = tensor
    for index, slots in optimizer.state_dict()["state"].items() if optimizer else ():
        for slot, tensor in slots.items():
            private[f"{name}/optimizer/{index}/{slot}"] = tensor


def restore(
    private: dict[str, Tensor], name: str, module: nn.Module, optimizer: Optimizer | None = None
) -> None:
    """Undo `stash`; on a first visit, do nothing. The optimiser keeps this round's rate."""
    weights: dict[str, Tensor] = {}
    moments: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in private.items():
        match key.split("/"):
            case [owner, "weights", parameter] if owner == name:
                weights[parameter] = tensor
            case [owner, "optimizer", index, slot] if owner == name:
                moments[int(index)][slot] = tensor
    if weights:
        module.load_state_dict(weights)
    if weights and optimizer:
        optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
