"""What every library provides: a network's files, and the network."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import ClassVar

from torch import nn

from fedcausal_app.errors import InputError, one_line
from fedcausal_app.preprocessing import Preprocessing
from fedcausal_app.storage import file_sha256


class Network(ABC):
    package: ClassVar[str]  # its version can change what the network computes
    offline_options: ClassVar[str]

    def __init__(self, name: str) -> None:
        self.name = name
        self.model = name.partition(":")[2]
        self.repository = after("hf-hub:", self.model)
        path = after("local-dir:", self.model)
        self.folder = Path(path) if path else None

    @abstractmethod
    def published_files(self) -> list[Path]:
        """The weights and any configuration, downloaded if this machine lacks them."""

    @abstractmethod
    def build(self, size: int | None, pretrained: bool) -> tuple[nn.Module, Preprocessing]:
        """The network without its classifier, for images of `size` px or of its own size."""

    def files(self) -> list[Path]:
        if self.folder is None:
            return self.published_files()
        if not self.folder.is_dir():
            raise InputError(f"There is no folder {self.folder} for the backbone. Check the path.")
        if not (weights := _visible(self.folder, "*.safetensors")):
            raise InputError(
                f"{self.folder} has no .safetensors file. Save the weights in that format: "
                "others are pickles, which can run code."
            )
        return [*weights, *_visible(self.folder, "*.json")]

    def sha256(self) -> str:
        """Identifies the network by its files, wherever they lie."""
        with self.fetching():
            hashes = [_hash_once(path, _stamp(path)) for path in self.files()]
        label = "" if self.folder else self.name
        return hashlib.sha256(json.dumps([label, hashes]).encode()).hexdigest()

    @contextmanager
    def fetching(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # hubs, proxies and damaged files raise unrelated types
            fix = (
                "Restore the folder from a good copy."
                if self.folder
                else f"Connect to the network, {self.offline_options}, or name another backbone."
            )
            raise InputError(
                f"Cannot get the pretrained weights of {self.name} ({one_line(error)[:200]}). {fix}"
            ) from error


def after(prefix: str, text: str) -> str | None:
    return text.removeprefix(prefix) if text.startswith(prefix) else None


def from_hub(repository: str, alternatives: Sequence[str]) -> Path:
    """The first of these files that a repository has. A copy on this machine needs no network."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository, _, pinned = repository.partition("@")
    revision = pinned or None
    for name in alternatives:
        if isinstance(path := try_to_load_from_cache(repository, name, revision=revision), str):
            return Path(path)
    for name in alternatives[:-1]:
        with suppress(Exception):  # the last one's error is the one to report
            return Path(hf_hub_download(repository, name, revision=revision))
    return Path(hf_hub_download(repository, alternatives[-1], revision=revision))


def _visible(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache
def _hash_once(path: Path, stamp: tuple[int, ...]) -> str:
    return file_sha256(path)
