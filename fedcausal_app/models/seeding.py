"""Torch's global random stream, borrowed and given back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global stream, which initialisers and dropout use, and restore it afterwards."""
    accelerators = [] if device is None or device.type == "cpu" else [device]
    kind = accelerators[0].type if accelerators else "cuda"
    with torch.random.fork_rng(accelerators, device_type=kind):
        (torch.manual_seed if accelerators else torch.default_generator.manual_seed)(seed)
        yield
