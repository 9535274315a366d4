"""`open_clip:NAME/PRETRAINED`, `open_clip:hf-hub:ID` and `open_clip:local-dir:PATH`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import open_clip
from torch import Tensor, nn

from fedcausal_app.errors import InputError, unknown
from fedcausal_app.models.libraries.base import Network, from_hub
from fedcausal_app.preprocessing import Preprocessing

_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
# Stands in for the image tower while the text tower is built, and is then thrown away.
_TINY_VISION = {"image_size": 1, "patch_size": 1, "width": 8, "head_width": 8, "layers": 1}


class OpenClipNetwork(Network):
    offline_options = "give a folder as open_clip:local-dir:PATH"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.published: dict[str, Any] = {}
        if not (self.folder or self.repository):
            self.architecture, _, tag = self.model.partition("/")
            self.published = open_clip.get_pretrained_cfg(self.architecture, tag)
            if not self.published:
                names = ["/".join(pair) for pair in open_clip.list_pretrained()]
                hint = "Write NAME/PRETRAINED, from `open_clip.list_pretrained()`."
                openai = f"{self.model.replace('/', '-')}/openai"  # as in the papers' ViT-B/32
                close = [openai] if openai in names else names
                raise unknown("open_clip model", self.model, close, hint)

    def published_files(self) -> list[Path]:
        if self.repository:
            wanted = (_WEIGHTS, ["open_clip_config.json"])
            return [from_hub(self.repository, names) for names in wanted]
        if location := self.published.get("hf_hub"):
            repository, _, name = location.rpartition("/")
            return [from_hub(repository, [name] if name else _WEIGHTS)]
        return [Path(open_clip.download_pretrained(self.published))]

    def build(self, size: int | None, pretrained: bool) -> tuple[nn.Module, Preprocessing]:
        clip = self._create(force_image_size=size)
        if pretrained:
            open_clip.load_checkpoint(clip, str(self._weights()))
        config = clip.visual.preprocess_cfg | self.published
        side = config["size"] if isinstance(config["size"], int) else config["size"][0]
        mean, std, squeeze = config["mean"], config["std"], config["resize_mode"] == "squash"
        preprocessing = Preprocessing(side, 1, config["interpolation"], mean, std, squeeze)
        return _ImageTower(clip.visual), preprocessing

    def build_text(self, pretrained: bool) -> tuple[nn.Module, Any]:
        """The model without its image tower, and its tokenizer."""
        clip = self._create(vision_cfg=_TINY_VISION)
        clip.visual = nn.Identity()
        if pretrained:
            report = open_clip.load_checkpoint(clip, str(self._weights()), strict=False)
            if missing := getattr(report, "missing_keys", None):
                raise InputError(f"{self.name} has no weights for {missing[0]}. Restore its files.")
        return clip, open_clip.get_tokenizer(self.model if self.repository else self._config())

    def _weights(self) -> Path:
        files = self.files()
        return next((path for path in files if path.name == _WEIGHTS[0]), files[0])

    def _config(self) -> str:
        return self.architecture if self.published else f"local-dir:{self._weights().parent}"

    def _create(self, **changes: Any) -> Any:
        with _quiet():  # it warns of random weights, which we replace ourselves
            return open_clip.create_model(
                self._config(),
                load_weights=False,
                pretrained_text=False,
                force_custom_text=True,  # this form takes prompts of any length
                # OpenAI's weights were trained with QuickGELU, which their plain names leave out.
                force_quick_gelu=self.published.get("quick_gelu", False),
                **changes,
            )


class _ImageTower(nn.Module):
    def __init__(self, visual: nn.Module) -> None:
        super().__init__()
        self.visual = visual

    def forward(self, images: Tensor) -> Tensor:
        output = self.visual(images)
        pooled: Tensor = output[0] if isinstance(output, tuple) else output
        return pooled


@contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("open_clip")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
