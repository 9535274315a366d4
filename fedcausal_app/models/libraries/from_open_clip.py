"""`open_clip:NAME/PRETRAINED`, `open_clip:hf-hub:ID` and `open_clip:local-dir:PATH`."""

import json
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import open_clip
from torch import Tensor, nn

from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.models.libraries.base import Network, TextTower
from fedcausal_app.models.libraries.hub import from_hub

_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
_TEXT = "text"  # in a packed folder, for the configuration of a text tower from transformers
_PIXEL_KEYS = ("mean", "std", "interpolation", "resize_mode")
_NAMES_CODE = re.compile(
    r'"(auto_map|quantization_config|\w+_implementation\w*)": (?!null|"sdpa"|"eager")'
)
# Stands in for the image tower while the text tower is built, and is then thrown away.
_TINY_VISION = {"image_size": 1, "patch_size": 1, "width": 8, "head_width": 8, "layers": 1}


class OpenClipNetwork(Network):
    """A CLIP-style model from open_clip. It always has a text tower."""

    offline_options = "give a folder as open_clip:local-dir:PATH"

    def __init__(self, name: str, image_tower_only: bool) -> None:
        super().__init__(name, image_tower_only)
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
            self.published = self.published | self.recipe.arguments

    def published_files(self) -> list[Path]:
        if self.repository:
            try:
                config = from_hub(self.repository, ["open_clip_config.json"])
            except OSError:
                with suppress(OSError):
                    from_hub(self.repository, ["preprocessor_config.json"])
                    raise _made_for_transformers(self.repository) from None
                raise
            return [from_hub(self.repository, _WEIGHTS), config]
        if location := self.published.get("hf_hub"):
            repository, _, name = location.rpartition("/")
            return [from_hub(repository, [name] if name else _WEIGHTS)]
        return [Path(open_clip.download_pretrained(self.published))]

    def files(self) -> list[Path]:
        files = super().files()
        names = {path.name for path in files}
        if "preprocessor_config.json" in names and "open_clip_config.json" not in names:
            raise _made_for_transformers(self.model)
        return files

    @property
    def has_text(self) -> bool:
        return True

    def build(self, size: int | None, pretrained: bool) -> nn.Module:
        clip = self._create(force_image_size=size)
        if pretrained:
            open_clip.load_checkpoint(clip, str(self._weights()))
        return _ImageTower(clip.visual)

    def preprocessing(self, network: Any) -> Preprocessing:
        config = network.visual.preprocess_cfg | self.published
        side = config["size"] if isinstance(config["size"], int) else config["size"][0]
        mean, std = config["mean"], config["std"]
        squeeze = config["resize_mode"] == "squash"
        return Preprocessing(side, 1, config["interpolation"], mean, std, squeeze)

    def build_text(self, pretrained: bool) -> TextTower:
        clip = self._create(vision_cfg=_TINY_VISION)
        clip.visual = nn.Identity()
        if pretrained:
            report = open_clip.load_checkpoint(clip, str(self._weights()), strict=False)
            if missing := getattr(report, "missing_keys", None):
                raise InputError(f"{self.name} has no weights for {missing[0]}. Restore its files.")
        tokenizer = open_clip.get_tokenizer(self._tokenizer_name())

        def tokenize(texts: list[str]) -> Tensor:
            tokens: Tensor = tokenizer(texts)
            if _ignores_what_follows_the_end(clip):
                return tokens[:, : tokens.argmax(dim=1).max() + 1]
            return tokens

        embeddings = [layer for layer in clip.modules() if isinstance(layer, nn.Embedding)]
        return TextTower(
            clip,
            tokenize,
            clip.encode_text,
            max(embeddings, key=lambda layer: layer.num_embeddings),
            scale=clip.logit_scale.exp().item(),
            bias=0.0 if clip.logit_bias is None else clip.logit_bias.item(),
        )

    def pack(self, folder: Path) -> None:
        if text := self._text_configuration():
            (folder / _TEXT).mkdir()
            shutil.copyfile(text, folder / _TEXT / text.name)
            open_clip.get_tokenizer(self._tokenizer_name()).tokenizer.save_pretrained(folder)
        super().pack(folder)
        if self.published:  # open_clip itself holds the configuration
            model = open_clip.get_model_config(self.architecture)
            model["quick_gelu"] = model.get("quick_gelu") or self.published.get("quick_gelu", False)
            pixels = {key: self.published[key] for key in _PIXEL_KEYS}
            content = json.dumps({"model_cfg": model, "preprocess_cfg": pixels})
            (folder / "open_clip_config.json").write_text(content, encoding="utf-8")

    def _weights(self) -> Path:
        files = self.files()
        return next((path for path in files if path.name == _WEIGHTS[0]), files[0])

    def _config(self) -> str:
        return self.architecture if self.published else f"local-dir:{self._weights().parent}"

    def _tokenizer_name(self) -> str:
        return self.model if self.repository else self._config()

    def _text_options(self) -> dict[str, Any]:
        if self.published:
            return dict(open_clip.get_model_config(self.architecture).get("text_cfg", {}))
        config = json.loads((self._weights().parent / "open_clip_config.json").read_bytes())
        return dict(config["model_cfg"].get("text_cfg", {}))

    def _text_configuration(self) -> Path | None:
        """A text tower from transformers has a configuration of its own, which can name code."""
        if not (name := self._text_options().get("hf_model_name")):
            return None
        places = [*([self.folder / _TEXT] if self.folder else []), Path(name)]
        found = [place / "config.json" for place in places if place.is_dir()]
        path = found[0] if found else from_hub(name, ["config.json"])
        if key := _NAMES_CODE.search(json.dumps(json.loads(path.read_bytes()))):
            raise InputError(
                f"The text tower of {self.name} asks for code that is not installed, by "
                f"{key[1]!r}. Name another backbone."
            )
        return path

    def _create(self, **changes: Any) -> Any:
        if text := self._text_configuration():
            place = {"hf_model_name": str(text.parent), "hf_model_pretrained": False}
            changes["text_cfg"] = self._text_options() | place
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


def _made_for_transformers(model: str) -> InputError:
    return InputError(f"{model} is saved for transformers, not open_clip. Name it as hf:{model}")


def _ignores_what_follows_the_end(clip: Any) -> bool:
    """Under a causal mask, cutting off the padding is exact, and saves most of the work."""
    text: Any = getattr(clip, "text", None)
    is_causal = getattr(text, "attn_mask", None) is not None
    return is_causal and text.pool_type == "argmax" and text.cls_emb is None


@contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("open_clip")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
