"""Prompts that are learnt through a frozen text tower.

A model holds only the anchors that a prompt gives, so that predicting needs no text encoder. A
shared prompt travels beside the weights, as `context`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.common.names import name_key
from fedcausal_app.errors import unknown
from fedcausal_app.methods.rounds import LocalRound, ServerState
from fedcausal_app.models.classifier import to_arrays
from fedcausal_app.models.text import Prompts, load_prompts
from fedcausal_app.settings.schema import ModelSettings

_CPU = torch.device("cpu")


def prompts_for(
    settings: ModelSettings, classes: Sequence[str], device: torch.device = _CPU, words: str = ""
) -> Prompts:
    """The run's prompts. `words` replace those that its template has before the class."""
    template = f"{words} {{}}{settings.prompt.partition('{}')[2]}" if words else settings.prompt
    names = described(settings, classes)
    return load_prompts(settings.backbone, settings.pretrained, device, template, names)


def described(settings: ModelSettings, classes: Sequence[str]) -> list[str]:
    """Each class's description, or else its name. A description of no class is an error."""

    def key(name: str) -> str:
        return name_key(name.replace("_", "-"))  # as a setting's key is spelt

    known = set(map(key, classes))
    texts = {}
    for name, text in settings.descriptions.items():
        if key(name) not in known:
            raise unknown("class in 'descriptions':", name, classes)
        texts[key(name)] = text
    return [texts.get(key(name), name) for name in classes]


@torch.no_grad()
def anchor_weights(prompts: Prompts, context: Tensor | None = None) -> Arrays:
    """The weights of a `CosineHead` for these prompts."""
    # SigLIP's bias is the same for every class, so no softmax over the classes depends on it.
    anchors = prompts.distinct_anchors(context)
    return to_arrays({"head.anchors": anchors, "head.scale": torch.tensor(prompts.scale)})


def with_context(state: ServerState, prompts: Prompts, context: Tensor) -> ServerState:
    """The state with `context` as its broadcast, and that context's anchors in its head."""
    weights = state.weights | anchor_weights(prompts, context)
    return replace(state, weights=weights, broadcast=to_arrays({"context": context}))


class SlowPrompt:
    """A prompt that takes one step for each pass over a site's images, or `once` in a round.

    A pass through the text encoder costs more than many steps of a head. So the head trains
    against fixed `anchors`, and the gradients that gather there go back through it together.
    """

    def __init__(
        self, local: LocalRound, prompts: Prompts, context: Tensor, lr: float, once: bool = False
    ) -> None:
        self.context = nn.Parameter(context.clone())
        self._local, self._prompts, self._once = local, prompts, once
        self._optimizer = local.optimizer([self.context], lr)
        self._encode()

    def _encode(self) -> None:
        with self._local.text_autocast():
            self._encoded = self._prompts.anchors(self.context)
        self.anchors = self._encoded.detach().requires_grad_()
        self._seen = self._steps = 0

    def before_step(self, images: int) -> None:
        """Count a batch of this many images. After a whole pass, step the prompt first."""
        if self._seen >= self._local.examples and not self._once:
            self.descend()
            self._encode()
        self._seen += images
        self._steps += 1

    def descend(self) -> None:
        """Step the context on the mean of the gradients gathered at the anchors."""
        if self.anchors.grad is not None:
            # Not finite after an overflow in half precision, which the head's optimiser skips.
            gradient = self.anchors.grad.nan_to_num(0, 0, 0) / self._steps
            if self._once:  # as far as a step for each pass would go
                passes = math.ceil(self._seen / self._local.examples)
                self._optimizer.param_groups[0]["lr"] *= passes
            self._optimizer.zero_grad()
            self._encoded.backward(gradient)
            self._optimizer.step()
