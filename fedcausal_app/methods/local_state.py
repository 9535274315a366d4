"""Keep a module and its optimiser in a site's private state from round to round."""

from torch import Tensor, nn
from torch.optim import Optimizer

from fedcausal_app.common.arrays import join, select


def stash(
    private: dict[str, Tensor], name: str, module: nn.Module, optimizer: Optimizer | None = None
) -> None:
    """Save a module's weights, and its optimiser's state, in `local.private` under `name`."""
    private |= module.state_dict(prefix=f"{name}/weights/")
    if optimizer:
        for index, slots in optimizer.state_dict()["state"].items():
            private |= join({f"{name}/optimizer/{index}": slots})


def restore(
    private: dict[str, Tensor], name: str, module: nn.Module, optimizer: Optimizer | None = None
) -> None:
    """Load what `stash` saved, if anything. The optimiser keeps this round's learning rate."""
    if weights := select(private, f"{name}/weights"):
        module.load_state_dict(weights)
    if weights and optimizer:
        fresh, saved = optimizer.state_dict(), select(private, f"{name}/optimizer")
        indices = {key.partition("/")[0] for key in saved}
        optimizer.load_state_dict(fresh | {"state": {int(i): select(saved, i) for i in indices}})
