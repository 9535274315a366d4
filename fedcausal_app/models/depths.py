"""Features from several depths of a network, for transformers and convolutional networks alike.

The last layer describes a picture as the pretraining task needed it. Earlier blocks still hold its
fine structure. They are pooled by the standard deviation over positions, which ignores whatever a
site's stain or scanner adds to all positions alike.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

_DEPTHS = (1 / 2, 2 / 3)  # as shares of the blocks. Stored models rely on them


def find_taps(network: nn.Module, image: Tensor) -> dict[str, int]:
    """The width of each block to read, by name, given a batch of one image. There may be none."""
    blocks = repeated_blocks(network, layers_in_use(network, image))
    names = {layer: name for name, layer in network.named_modules()}
    places = sorted({round(share * len(blocks)) for share in _DEPTHS} - {0})
    taps = [names[blocks[place - 1]] for place in places]
    _, *deviations = read_taps(network, taps, image.repeat(2, 1, 1, 1))
    # Some blocks work on windows or patches, and have no row for each image.
    return {
        tap: rows.shape[1] for tap, rows in zip(taps, deviations, strict=True) if len(rows) == 2
    }


def read_taps(network: nn.Module, taps: Sequence[str], images: Tensor) -> list[Tensor]:
    """The network's own output, and then each tapped block's deviation, as (image, feature)."""
    deviations: dict[str, Tensor] = {}

    def keep(name: str, block: nn.Module, inputs: Any, output: Any) -> None:
        deviations[name] = _deviation(output if isinstance(output, Tensor) else output[0])

    hooks = [network.get_submodule(tap).register_forward_hook(partial(keep, tap)) for tap in taps]
    try:
        return [network(images).flatten(1), *(deviations[tap] for tap in taps)]
    finally:
        for hook in hooks:
            hook.remove()


def _deviation(output: Tensor) -> Tensor:
    """Each channel's standard deviation over the layer-normed tokens, or a map's positions."""
    if output.ndim == 4 and output.shape[2] == output.shape[3]:  # or else channels are last
        output = output.movedim(1, 3)
    positions = layer_norm(output.flatten(1, -2).float(), output.shape[-1:])
    return (positions.var(dim=1, correction=0) + 1e-6).sqrt()  # its gradient is infinite at zero


@torch.no_grad()
def layers_in_use(network: nn.Module, images: Tensor) -> list[nn.Module]:
    """The modules that a forward pass calls, in order."""
    used: dict[nn.Module, None] = {}
    hooks = [
        layer.register_forward_pre_hook(lambda layer, _: used.setdefault(layer))
        for layer in network.modules()
    ]
    network(images)
    for hook in hooks:
        hook.remove()
    return list(used)


def repeated_blocks(network: nn.Module, used: list[nn.Module]) -> list[nn.Module]:
    """The network's repeated unit: of the kinds that stand in lists, that with most parameters."""
    lists = [part for part in network.modules() if isinstance(part, nn.ModuleList | nn.Sequential)]
    listed = {child for part in lists for child in part}
    kinds: defaultdict[type, list[nn.Module]] = defaultdict(list)
    for layer in used:
        if layer in listed and any(layer.children()):
            kinds[type(layer)].append(layer)

    def size(blocks: list[nn.Module]) -> tuple[int, int]:
        return sum(value.numel() for value in nn.ModuleList(blocks).parameters()), len(blocks)

    return max(kinds.values(), key=size, default=[])
