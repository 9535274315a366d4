"""Prompts: a sentence for each class, which a frozen text tower turns into that class's anchor."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedcausal_app.errors import InputError
from fedcausal_app.models.libraries import find_network
from fedcausal_app.models.libraries.base import TextTower
from fedcausal_app.models.quick import avoid_weight_copies
from fedcausal_app.models.seeding import seeded

_LEAST_DISTANCE = 1e-4  # between unit vectors; rounding alone gives about 1e-6


class PromptError(InputError):
    """The prompts cannot tell the classes apart."""


class Prompts:
    """One sentence for each class: the `template` with the class's name in place of its {}.

    The words before the {} are the context, which learnt vectors can replace.
    """

    def __init__(self, tower: TextTower, template: str, names: Sequence[str]) -> None:
        self._tower, self.scale, self.bias = tower, tower.scale, tower.bias
        self.sentences = [template.replace("{}", name.replace("_", " ")) for name in names]
        tokens = tower.tokenize(self.sentences)
        self._check_tokens(names, tokens.tolist())
        self._tokens = tokens.to(tower.embedding.weight.device)

        # Tokenizers add, drop and merge in their own ways. In all of them, the context begins
        # where its words part from an empty text, and ends where they part from a sentence.
        empty, words = tower.tokenize(["", template.partition("{}")[0].rstrip()])
        end = min(_shared_start(words, sentence) for sentence in tokens)
        self._span = slice(min(_shared_start(empty, words), end), end)

    def context(self) -> Tensor:
        """The vectors of the context's own words, as (token, feature)."""
        if self._span.start == self._span.stop:
            raise PromptError(
                "The prompt has no words to learn. Give 'prompt' some before its {}, as in "
                "'a photo of a {}.'"
            )
        vectors: Tensor = self._tower.embedding(self._tokens[0, self._span])
        return vectors

    def anchors(self, context: Tensor | None = None) -> Tensor:
        """A unit vector for each class, with `context` in place of the context's words."""
        if context is not None and len(context) != self._span.stop - self._span.start:
            raise PromptError(
                "The run's learnt prompt covers its class names, so its classes cannot be told "
                "apart. Start a new run."
            )

        def substitute(layer: nn.Module, tokens: Any, vectors: Tensor) -> Tensor:
            if context is not None:
                vectors = vectors.clone()
                vectors[:, self._span] = context
            return vectors

        with self._tower.embedding.register_forward_hook(substitute):
            return normalize(self._tower.encode(self._tokens).float())

    def distinct_anchors(self, context: Tensor | None = None) -> Tensor:
        """`anchors`, or a `PromptError` if they are all alike. On a GPU this waits for them."""
        anchors = self.anchors(context)
        if (anchors - anchors[0]).norm(dim=1).max() < _LEAST_DISTANCE:
            raise PromptError(
                "The text tower gives every class the same anchor. Check the backbone's files, "
                "give the classes 'descriptions', or lower the prompt's learning rate."
            )
        return anchors

    def _check_tokens(self, names: Sequence[str], rows: list[list[int]]) -> None:
        first_with: dict[tuple[int, ...], int] = {}
        for index, row in enumerate(rows):
            if (other := first_with.setdefault(tuple(row), index)) != index:
                raise PromptError(
                    f"The text tower reads the prompts for {names[other]!r} and {names[index]!r} "
                    "as the same. Give them 'descriptions' in English, or use a shorter prompt."
                )
        # A sentence that one more word does not change has been cut off.
        extended = self._tower.tokenize([f"{sentence} x" for sentence in self.sentences]).tolist()
        for name, row, longer in zip(names, rows, extended, strict=True):
            if row == longer:
                raise PromptError(
                    f"The prompt for {name[:60]!r} does not fit the text tower's {len(row)} "
                    "tokens. Shorten it."
                )


def _shared_start(first: Tensor, second: Tensor) -> int:
    """The number of tokens with which both begin."""
    length = min(len(first), len(second))
    return int((first[:length] == second[:length]).cumprod(dim=0).sum())


def load_prompts(
    backbone: str, pretrained: bool, device: torch.device, template: str, names: Sequence[str]
) -> Prompts:
    """The `Prompts` for these classes, on the backbone's text tower, which is loaded once."""
    identity = find_network(backbone).identify()[1] if pretrained else ""
    return Prompts(_text_tower(backbone, identity, device), template, names)


@lru_cache(maxsize=2)  # in one process, the server's and the sites'
def _text_tower(backbone: str, identity: str, device: torch.device) -> TextTower:
    network = find_network(backbone)
    with network.building(), seeded(0):
        tower = network.build_text(pretrained=bool(identity))
    tower.network.eval().requires_grad_(False).to(device)
    if device.type == "cpu":
        avoid_weight_copies(tower.network)
    return tower
