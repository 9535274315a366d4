"""CLIP's frozen text encoder, which turns prompts into one anchor for each class."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedcausal_app.errors import InputError
from fedcausal_app.models.libraries import find_network
from fedcausal_app.models.seeding import seeded

PHOTO = "a photo of a"


class Prompts:
    """The sentences "WORDS CLASS.", in which learnt context vectors can replace the words."""

    def __init__(self, clip: Any, tokenizer: Any, words: str, classes: Sequence[str]) -> None:
        self._clip = clip
        self.scale = float(clip.logit_scale.exp())
        embeddings = [layer for layer in clip.modules() if isinstance(layer, nn.Embedding)]
        self._embedding = max(embeddings, key=lambda layer: layer.num_embeddings)

        sentences = [f"{words} {name.replace('_', ' ')}." for name in classes]
        tokens = tokenizer(["", words, f"{words} .", *sentences])
        self._span = slice(_shared_start(tokens[0], tokens[1]), _shared_start(tokens[1], tokens[2]))
        tokens = tokens[3:].to(self._embedding.weight.device)
        first_with: dict[tuple[int, ...], str] = {}
        for name, row in zip(classes, tokens.tolist(), strict=True):
            if (other := first_with.setdefault(tuple(row), name)) != name:
                raise InputError(
                    f"The text encoder reads the prompts for {other!r} and {name!r} as the same. "
                    "Rename one class, or use a shorter prompt."
                )
        if _ignores_what_follows_the_end(clip):
            tokens = tokens[:, : tokens.argmax(dim=1).max() + 1]
        self._tokens = tokens

    def context(self) -> Tensor:
        """The words' own vectors."""
        vectors: Tensor = self._embedding(self._tokens[0, self._span])
        return vectors

    def anchors(self, context: Tensor | None = None) -> Tensor:
        """A unit vector for each class."""

        def substitute(layer: nn.Module, tokens: Any, vectors: Tensor) -> Tensor:
            if context is not None:
                vectors = vectors.clone()
                vectors[:, self._span] = context
            return vectors

        with self._embedding.register_forward_hook(substitute):
            return normalize(self._clip.encode_text(self._tokens).float())


def load_prompts(
    backbone: str, pretrained: bool, device: torch.device, words: str, classes: Sequence[str]
) -> Prompts:
    identity = find_network(backbone).identify()[1] if pretrained else ""
    return Prompts(*_text_encoder(backbone, identity, device), words, classes)


@lru_cache(maxsize=2)  # in one process, the server's and the sites'
def _text_encoder(backbone: str, identity: str, device: torch.device) -> tuple[nn.Module, Any]:
    from fedcausal_app.models.libraries.from_open_clip import OpenClipNetwork

    network = OpenClipNetwork(backbone)
    with network.building(), seeded(0):
        clip, tokenizer = network.build_text(pretrained=bool(identity))
    return clip.eval().requires_grad_(False).to(device), tokenizer


def _shared_start(first: Tensor, second: Tensor) -> int:
    return int((first == second).cumprod(dim=0).sum())


def _ignores_what_follows_the_end(clip: Any) -> bool:
    """Under a causal mask, cutting off the padding is exact, and saves most of the work."""
    text = getattr(clip, "text", None)
    is_causal = getattr(text, "attn_mask", None) is not None
    return is_causal and text.pool_type == "argmax" and text.cls_emb is None  # type: ignore[union-attr]
