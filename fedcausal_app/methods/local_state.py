"""Keep a module and its optimiser in a site's private state from round to round."""

from collections import defaultdict

from torch import Tensor, nn
from torch.optim import Optimizer


def stash(
    private: dict[str, Tensor], name: str, module: nn.Module, optimizer: Optimizer | None = None
) -> None:
    """Save a module's weights, and its optimiser's state, in `local.private` under `name`."""
    private |= module.state_dict(prefix=f"{name}/weights/")
    if optimizer:
        for index, slots in optimizer.state_dict()["state"].items():
            private |= {f"{name}/optimizer/{index}/{slot}": slots[slot] for slot in slots}


def restore(
    private: dict[str, Tensor], name: str, module: nn.Module, optimizer: Optimizer | None = None
) -> None:
    """Load what `stash` saved, if anything. The optimiser keeps this round's learning rate."""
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
