"""Torch's global random stream, borrowed and given back."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


def borrowed_stream(device: torch.device | None = None) -> AbstractContextManager[None]:
    """Put the global stream, which initialisers and dropout use, back as it was afterwards."""
    accelerators = [] if device is None or device.type == "cpu" else [device]
    kind = accelerators[0].type if accelerators else "cuda"
    return torch.random.fork_rng(accelerators, device_type=kind)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    is_cpu = device is None or device.type == "cpu"
    with borrowed_stream(device):
        (torch.default_generator.manual_seed if is_cpu else torch.manual_seed)(seed)
        yield
