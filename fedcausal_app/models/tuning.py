"""A pretrained encoder whose own weights stay frozen, under a few that train.

What trains is a change that starts at zero, and the layers' weights depend on it linearly. So the
mean of the sites' changes gives exactly the mean of their layers.
"""

from collections import defaultdict
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fedcausal_app.errors import InputError
from fedcausal_app.models.attention import quickest_attention
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.lora import add_lora, merge_lora
from fedcausal_app.settings.schema import ModelSettings


class TunedBackbone(Backbone):
    """`pretrained`, under `tune=lora` or `last-blocks`. Its `state_dict` has only what trains."""

    def __init__(self, pretrained: Backbone, settings: ModelSettings) -> None:
        super().__init__(pretrained.network, pretrained.width, pretrained.preprocessing)
        self.eval().requires_grad_(False)
        used = _layers_in_use(self)
        if settings.tune == "lora":
            add_lora(self.network, used, settings.lora_rank)
        else:
            for block in _blocks(self.network, used)[-settings.tuned_blocks :]:
                _add_changes(block)
        trained = {name for name, one in self.named_parameters() if one.requires_grad}
        if not trained:
            raise InputError(
                f"tune={settings.tune} finds no layer to train in {settings.backbone}. "
                "Set tune=head, or frozen=false to train all of it."
            )
        self._fixed = self.state_dict().keys() - trained
        nn.Module.register_state_dict_post_hook(self, _leave_out_fixed)
        nn.Module.register_load_state_dict_post_hook(self, _excuse_fixed)

    def train(self, mode: bool = True) -> Self:
        """The network keeps its batch-norm statistics, which belong to the pretrained weights."""
        self.training = mode
        self.network.eval()
        return self

    def forward(self, images: Tensor) -> Tensor:
        """Features as (image, width)."""
        with quickest_attention(images.device):
            return super().forward(images)

    def merge(self) -> None:
        """Add LoRA's product to the weights, for quicker prediction. It cannot train after this."""
        merge_lora(self.network)


def _leave_out_fixed(backbone: TunedBackbone, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name in backbone._fixed:
        del state[prefix + name]


def _excuse_fixed(backbone: TunedBackbone, report: Any) -> None:
    def is_fixed(key: str) -> bool:
        return key[key.find("network.") :] in backbone._fixed

    report.missing_keys[:] = [key for key in report.missing_keys if not is_fixed(key)]


@torch.no_grad()
def _layers_in_use(backbone: Backbone) -> list[nn.Module]:
    """The modules that a forward pass calls, in order. A wrapper on any other would be ignored."""
    used: dict[nn.Module, None] = {}
    hooks = [
        layer.register_forward_pre_hook(lambda layer, _: used.setdefault(layer))
        for layer in backbone.network.modules()
    ]
    size = backbone.preprocessing.size
    Backbone.forward(backbone, torch.zeros(1, 3, size, size))
    for hook in hooks:
        hook.remove()
    return list(used)


def _blocks(network: nn.Module, used: list[nn.Module]) -> list[nn.Module]:
    """The network's repeated unit: of the kinds that stand in lists, that with most parameters."""
    lists = [one for one in network.modules() if isinstance(one, nn.ModuleList | nn.Sequential)]
    listed = {child for one in lists for child in one}
    kinds: defaultdict[type, list[nn.Module]] = defaultdict(list)
    for layer in used:
        if layer in listed and any(layer.children()):
            kinds[type(layer)].append(layer)

    def size(blocks: list[nn.Module]) -> tuple[int, int]:
        return sum(one.numel() for one in nn.ModuleList(blocks).parameters()), len(blocks)

    return max(kinds.values(), key=size, default=[])


class _Change(nn.Module):
    def __init__(self, pretrained: Tensor) -> None:
        super().__init__()
        self.change = nn.Parameter(torch.zeros_like(pretrained))

    def forward(self, pretrained: Tensor) -> Tensor:
        return pretrained + self.change


def _add_changes(block: nn.Module) -> None:
    for layer in list(block.modules()):
        for name, parameter in list(layer.named_parameters(recurse=False)):
            parametrize.register_parametrization(layer, name, _Change(parameter))
