"""Real vision-language models, small enough to train on the bundled digits in seconds."""

import json
import re

import open_clip
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy, interpolate

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
CONFIG = {
    "model_cfg": {
        "embed_dim": 32,
        "quick_gelu": True,
        "vision_cfg": {
            "image_size": 16,
            "patch_size": 8,
            "width": 32,
            "head_width": 16,
            "layers": 1,
        },
        "text_cfg": {"context_length": 32, "width": 16, "heads": 2, "layers": 1},
    },
    "preprocess_cfg": {
        "mean": [0.3, 0.3, 0.3],
        "std": [0.4, 0.4, 0.4],
        "interpolation": "bilinear",
    },
}


def write_tiny_clip(folder, steps=120):
    """It sees white digits only, and none of those in `support.write_domains`."""
    folder.mkdir(parents=True)
    (folder / "open_clip_config.json").write_text(json.dumps(CONFIG))
    digits = load_digits()
    images = torch.from_numpy(digits.images[700:, None] / 16).float()
    images = (interpolate(images, 16, mode="bilinear").expand(-1, 3, -1, -1) - 0.3) / 0.4
    labels = torch.from_numpy(digits.target[700:])
    texts = open_clip.get_tokenizer(f"local-dir:{folder}")([f"a photo of a {n}." for n in NAMES])
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = open_clip.create_model(f"local-dir:{folder}")
        optimizer = torch.optim.Adam(model.parameters(), 5e-3, fused=True)
        for _ in range(steps):
            batch = torch.randint(len(labels), (64,))
            optimizer.zero_grad()
            cross_entropy(model.get_logits(images[batch], texts)[0], labels[batch]).backward()
            optimizer.step()
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    return folder


_TRANSFORMERS_NAMES = {
    r"^visual\.conv1": "vision_model.embeddings.patch_embedding",
    r"^visual\.class_embedding": "vision_model.embeddings.class_embedding",
    r"^visual\.positional_embedding": "vision_model.embeddings.position_embedding.weight",
    r"^visual\.ln_pre": "vision_model.pre_layrnorm",
    r"^visual\.ln_post": "vision_model.post_layernorm",
    r"^visual\.transformer\.resblocks": "vision_model.encoder.layers",
    r"^visual\.proj": "visual_projection.weight",
    r"^token_embedding": "text_model.embeddings.token_embedding",
    r"^positional_embedding": "text_model.embeddings.position_embedding.weight",
    r"^transformer\.resblocks": "text_model.encoder.layers",
    r"^ln_final": "text_model.final_layer_norm",
    r"^text_projection": "text_projection.weight",
    r"\.ln_(\d)": r".layer_norm\1",
    r"\.attn\.": ".self_attn.",
    r"\.c_fc": ".fc1",
    r"\.c_proj": ".fc2",
}


def write_for_transformers(clip, folder):
    """The tiny CLIP's very weights, tokenizer and preprocessing, as transformers saves them."""
    weights = {}
    for name, value in load_file(clip / "open_clip_model.safetensors").items():
        for pattern, replacement in _TRANSFORMERS_NAMES.items():
            name = re.sub(pattern, replacement, name)
        if "in_proj_" in name:
            for part, third in zip("qkv", value.chunk(3), strict=True):
                weights[name.replace("in_proj_", f"{part}_proj.")] = third
        else:
            weights[name] = value.T if name.endswith("_projection.weight") else value

    def tower(width):
        sizes = {"hidden_size": width, "intermediate_size": 4 * width}
        return sizes | {"num_hidden_layers": 1, "num_attention_heads": 2}

    config = transformers.CLIPConfig(
        text_config=tower(16) | {"max_position_embeddings": 32},
        vision_config=tower(32) | {"image_size": 16, "patch_size": 8},
        projection_dim=32,
    )
    model = transformers.CLIPModel(config)
    model.load_state_dict(weights)
    model.save_pretrained(folder)
    bpe = open_clip.SimpleTokenizer()
    ends = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
    vocabulary = {ends.get(token, token): number for token, number in bpe.encoder.items()}
    transformers.CLIPTokenizer(vocabulary, list(bpe.bpe_ranks)).save_pretrained(folder)
    transformers.CLIPImageProcessor(
        size={"shortest_edge": 16},
        crop_size=16,
        resample=2,
        image_mean=[0.3] * 3,
        image_std=[0.4] * 3,
    ).save_pretrained(folder)
    return folder


def write_tiny_siglip(folder):
    """Random weights, and a tokenizer of SigLIP's own kind, which drops punctuation."""
    folder.mkdir(parents=True)
    words = "a photo of the small blue ink cell under glass x"
    with (folder / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([f"{words} {name}" for name in NAMES]),
            model_writer=file,
            model_type="word",
            vocab_size=24,
            hard_vocab_limit=False,
            minloglevel=2,
        )
    transformers.SiglipTokenizer(str(folder / "spiece.model")).save_pretrained(folder)
    tower = {"hidden_size": 16, "intermediate_size": 16}
    tower |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.SiglipConfig(
        text_config=tower | {"vocab_size": 32, "max_position_embeddings": 24},
        vision_config=tower | {"image_size": 16, "patch_size": 8},
    )
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.SiglipModel(config)
        model.logit_scale.fill_(2)
        model.logit_bias.fill_(-3)
    model.save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return folder
