"""`hf:ID` and `hf:local-dir:PATH`: a model in the format of Hugging Face transformers."""

import inspect
import json
import string
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.errors import InputError
from fedcausal_app.models.libraries import image_processors
from fedcausal_app.models.libraries.base import Network, TextTower, with_patch_mean
from fedcausal_app.models.libraries.hub import from_hub, offline

_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "model.safetensors.index.json")
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")  # the last since transformers 5
_TEXT_FAMILIES = ("clip", "siglip")  # by `model_type`; SigLIP 2 at a fixed size is a siglip
_VOCABULARIES = ("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.json")
_NO_REMOTE_CODE: dict[str, Any] = {"trust_remote_code": False}


class TransformersNetwork(Network):
    """A vision model from transformers. CLIP and SigLIP also have a text tower."""

    offline_options = "give a folder as hf:local-dir:PATH"

    def published_files(self) -> list[Path]:
        weights = [from_hub(self.model, _WEIGHTS)]
        if (index := weights[0]).suffix == ".json":
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            weights = [from_hub(self.model, [shard]) for shard in shards]
        return [*weights, *self._published_configuration()]

    def _published_configuration(self) -> list[Path]:
        wanted = [["config.json"], *([] if self.recipe.preprocessing else [_PROCESSORS])]
        return [from_hub(self.model, names) for names in wanted]

    @property
    def has_text(self) -> bool:
        if self.image_tower_only or self._family() not in _TEXT_FAMILIES:
            return False
        return not self.folder or any((self.folder / name).exists() for name in _VOCABULARIES)

    def build(self, size: int | None, pretrained: bool) -> nn.Module:
        model = self._load(pretrained)
        # CLIP's image features meet its text features only after this layer.
        is_projected = not self.image_tower_only and self._family() == "clip"
        projection = model.visual_projection if is_projected else nn.Identity()
        return _Pooled(
            getattr(model, "vision_model", model), projection, self.recipe.adds_patch_mean
        )

    def build_text(self, pretrained: bool) -> TextTower:
        model, tokenizer = self._load(pretrained), self._tokenizer()
        text = model.text_model
        is_clip = self._family() == "clip"
        projection = model.text_projection if is_clip else nn.Identity()

        def tokenize(texts: list[str]) -> Tensor:
            tokens: Tensor = tokenizer(
                texts if is_clip else list(map(_as_siglip_reads, texts)),
                # CLIP ignores what follows a text's end. SigLIP reads its last position.
                padding="longest" if is_clip else "max_length",
                padding_side="right",
                truncation=True,
                max_length=text.config.max_position_embeddings,
                return_tensors="pt",
            )["input_ids"]
            return tokens

        return TextTower(
            nn.ModuleList([text, projection]),
            tokenize,
            lambda tokens: projection(text(input_ids=tokens).pooler_output),
            text.embeddings.token_embedding,
            scale=model.logit_scale.exp().item(),
            bias=0.0 if is_clip else model.logit_bias.item(),
        )

    def pack(self, folder: Path) -> None:
        if self.has_text:
            self._tokenizer()  # downloads its files
        super().pack(folder)

    def _configuration(self) -> Path:
        """The folder with the model's configuration. Its weights are not downloaded for this."""
        if self.folder:
            return self.files()[0].parent
        with self.downloading():
            return self._published_configuration()[0].parent

    def _family(self) -> str:
        with self.building():
            config = json.loads((self._configuration() / "config.json").read_bytes())
            return str(config.get("model_type"))

    def _load(self, pretrained: bool) -> Any:
        import transformers

        transformers.logging.set_verbosity_error()  # it reports the classifier that we leave out
        transformers.logging.disable_progress_bar()
        folder = self.files()[0].parent if pretrained else self._configuration()
        if (folder / "adapter_config.json").exists():  # it names a base model to download
            raise InputError(f"{self.name} is a PEFT adapter. Merge it into its model, and save.")
        with offline():
            config = transformers.AutoConfig.from_pretrained(folder, **_NO_REMOTE_CODE)
            self._keep_to_installed_code(config)
            options = {"dtype": "float32", **_NO_REMOTE_CODE}
            if not pretrained:
                return transformers.AutoModel.from_config(config, **options)
            model, report = transformers.AutoModel.from_pretrained(
                folder, config=config, use_kernels=False, output_loading_info=True, **options
            )
        missing = [key for key in report["missing_keys"] if not key.startswith("pooler.dense")]
        if missing:
            raise InputError(f"{self.name} has no weights for {missing[0]}. Restore its files.")
        return model

    def _keep_to_installed_code(self, config: Any) -> None:
        """Unset what would load kernels from the hub, or weights from a file that has no hash."""
        if getattr(config, "quantization_config", None):
            raise InputError(
                f"{self.name} is quantised, which needs other code. Name its original."
            )
        config._attn_implementation_internal = config._experts_implementation_internal = None
        vars(config).pop("transformers_weights", None)
        for part in vars(config).values():
            if hasattr(part, "sub_configs"):
                self._keep_to_installed_code(part)

    def preprocessing(self, network: nn.Module) -> Preprocessing:
        import transformers

        folder = self._configuration()
        processor = transformers.AutoImageProcessor.from_pretrained(folder, **_NO_REMOTE_CODE)
        try:
            return image_processors.measured_preprocessing(processor)
        except image_processors.UnmatchedProcessorError as error:
            raise InputError(
                f"{self.name} is not supported: its {type(processor).__name__} {error}. "
                "Name a model that takes images of one fixed size."
            ) from None

    def _tokenizer(self) -> Any:
        import transformers

        transformers.logging.set_verbosity_error()
        folder = self._configuration()
        if not self.folder:
            with self.downloading():
                config = json.loads(from_hub(self.model, ["tokenizer_config.json"]).read_bytes())
                kind = getattr(transformers, config["tokenizer_class"])
                _fetch_vocabulary(self.model, list(kind.vocab_files_names.values()))
        return transformers.AutoTokenizer.from_pretrained(folder, **_NO_REMOTE_CODE)


def _fetch_vocabulary(repository: str, names: list[str]) -> None:
    """A tokenizer needs either its one `tokenizer.json`, or all of its other files."""
    if "tokenizer.json" in names:
        with suppress(OSError):
            from_hub(repository, ["tokenizer.json"])
            return
    for name in names:
        if name != "tokenizer.json" or len(names) == 1:
            from_hub(repository, [name])


def _as_siglip_reads(text: str) -> str:
    """SigLIP was trained on lower case without punctuation. SigLIP 2's tokenizer leaves both."""
    return text.translate(str.maketrans("", "", string.punctuation)).lower()


class _Pooled(nn.Module):
    """The model's pooled output, or else its class token."""

    def __init__(self, model: Any, projection: nn.Module, adds_patch_mean: bool) -> None:
        super().__init__()
        self._adds_patch_mean = adds_patch_mean
        # ViT's dense pooler is absent from most checkpoints, and would be left random.
        if hasattr(getattr(model, "pooler", None), "dense"):
            model.pooler = None
        self.model, self.projection = model, projection
        self._parameter_names = set(inspect.signature(model.forward).parameters)
        if hasattr(model.config, "mask_ratio"):  # a masked autoencoder must see every patch
            model.config.mask_ratio = 0.0

    def forward(self, images: Tensor) -> Tensor:
        arguments: dict[str, Any] = {"pixel_values": images}
        if "interpolate_pos_encoding" in self._parameter_names:
            arguments["interpolate_pos_encoding"] = True
        if "noise" in self._parameter_names:  # the autoencoder sorts its patches by this
            patches = (images.shape[-1] // self.model.config.patch_size) ** 2
            order = torch.arange(patches, device=images.device)
            arguments["noise"] = order.expand(images.shape[0], -1)
        output = self.model(**arguments)
        if self._adds_patch_mean:
            return with_patch_mean(output.last_hidden_state)
        pooled = getattr(output, "pooler_output", None)
        if pooled is None:
            states = output.last_hidden_state
            pooled = states[:, 0] if states.ndim == 3 else states.mean(dim=(2, 3))
        features: Tensor = self.projection(pooled)
        return features
