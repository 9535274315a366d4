"""Use PyTorch's global random state without changing it for the code around."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


def borrowed_stream(device: torch.device | None = None) -> AbstractContextManager[None]:
    """Restore the global random state, which initialisers and dropout use, after the block."""
    if device is None or device.type == "cpu":
        return torch.random.fork_rng([], device_type="cuda")
    return torch.random.fork_rng([device], device_type=device.type)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global random state within the block, and restore it afterwards."""
    is_cpu = device is None or device.type == "cpu"
    set_seed = torch.default_generator.manual_seed if is_cpu else torch.manual_seed
    with borrowed_stream(device):
        set_seed(seed)
        yield
