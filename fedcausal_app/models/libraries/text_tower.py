"""The text half of a vision-language model, in the same form for every library."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class TextTower:
    """A text encoder with its tokenizer.

    The model's own logit for an image and a text is `scale` times their cosine, plus `bias`.
    """

    network: nn.Module  # holds the weights that `encode` uses
    tokenize: Callable[[list[str]], Tensor]  # texts to token ids, as (text, position)
    encode: Callable[[Tensor], Tensor]  # token ids to one feature vector a text
    embedding: nn.Embedding  # of the tokens: learnt context replaces some of its outputs
    scale: float
    bias: float
