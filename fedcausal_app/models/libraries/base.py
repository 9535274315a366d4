"""What every library provides: a network's files, and the network."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from fedcausal_app.common.field_encoders import FIELD_ENCODERS, FieldEncoder
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.errors import InputError, as_input_error
from fedcausal_app.models import names_of
from fedcausal_app.models.libraries.hub import offline
from fedcausal_app.stored.files import file_sha256_once, json_sha256, visible_files

_SMALL_FILES = (".json", ".txt", ".model")
_PLAIN = FieldEncoder("", "", "")  # whose files say all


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


class Network(ABC):
    """A published model, named `library:model`. Each library has a subclass."""

    offline_options: ClassVar[str]  # the advice for a machine without a network

    def __init__(self, name: str, image_tower_only: bool) -> None:
        self.name, self.image_tower_only = name, image_tower_only
        self.model = known.model if (known := FIELD_ENCODERS.get(name)) else name.partition(":")[2]
        self.recipe = FIELD_ENCODERS.get(names_of(name)[-1], _PLAIN)  # of a packed copy too
        self.repository = _after("hf-hub:", self.model)
        path = _after("local-dir:", self.model)
        self.folder = Path(path) if path else None

    @abstractmethod
    def published_files(self) -> list[Path]:
        """The weights and any configuration, downloaded if this machine lacks them."""

    @abstractmethod
    def build(self, size: int | None, pretrained: bool) -> nn.Module:
        """The network without its classifier, for images of `size` px or of its own size."""

    @abstractmethod
    def preprocessing(self, network: nn.Module) -> Preprocessing:
        """The preprocessing that the `network` from `build` was published with."""

    @property
    def has_text(self) -> bool:
        """Whether it has a text tower. Finding out may download its configuration."""
        return False

    def build_text(self, pretrained: bool) -> TextTower:
        """The text tower, if `has_text`."""
        raise InputError(f"{self.name} has no text tower. Name a CLIP or SigLIP backbone.")

    def files(self) -> list[Path]:
        """The paths of its weights and configuration, from its folder or else downloaded."""
        if self.folder is None:
            with self.downloading():
                return self.published_files()
        if not self.folder.is_dir():
            raise InputError(
                f"There is no folder {self.folder}. Give the encoder's place with --backbone."
            )
        if not (weights := visible_files(self.folder, "*.safetensors")):
            raise InputError(
                f"{self.folder} has no .safetensors file. Save the weights in that format: "
                "others are pickles, which can run code."
            )
        return [*weights, *visible_files(self.folder, "*config.json")]

    def pack(self, folder: Path) -> None:
        """Put into `folder` all that `library:local-dir:` needs to give this very network."""
        files = self.files()
        if not any(path.suffix == ".safetensors" for path in files):
            raise InputError(f"{self.name} has no .safetensors weights, so it cannot be packed.")
        beside = visible_files(files[0].parent, "*")  # a tokenizer's files, whatever their names
        for path in {*files, *(path for path in beside if path.suffix in _SMALL_FILES)}:
            shutil.copyfile(path, folder / path.name)

    def identify(self) -> tuple[str, str]:
        """A hash of the weights alone, and one that covers the architecture too."""
        hashes = {path: file_sha256_once(path) for path in self.files()}
        weights = [value for path, value in hashes.items() if path.suffix != ".json"]
        own_name = "" if self.recipe is _PLAIN else names_of(self.name)[-1]
        whole = [own_name if self.folder else self.name, *hashes.values()]
        return json_sha256(weights), json_sha256(whole)

    def downloading(self) -> AbstractContextManager[None]:
        """Turn a failed download into an `InputError` that says how to work without a network."""

        def message(reason: str) -> str:
            return (
                f"Cannot get the pretrained weights of {self.name} "
                f"({reason.removeprefix('OSError: ')}). Check the name and the network, "
                f"{self.offline_options}, or name another backbone."
            )

        return as_input_error(message)

    @contextmanager
    def building(self) -> Iterator[None]:
        """Turn what a library raises on files that were not made for it into an `InputError`.

        A model in a folder can download nothing within the block.
        """
        fix = "Check 'image-size', and that its files are whole and were saved by that library."
        with (
            as_input_error(lambda reason: f"Cannot build {self.name} ({reason[:200]}). {fix}"),
            offline() if self.folder else nullcontext(),
        ):
            yield


def with_patch_mean(tokens: Tensor, first_patch: int = 1) -> Tensor:
    """The class token beside the mean of the patches' tokens."""
    return torch.cat([tokens[:, 0], tokens[:, first_patch:].mean(dim=1)], dim=1)


def _after(prefix: str, text: str) -> str | None:
    return text.removeprefix(prefix) if text.startswith(prefix) else None
