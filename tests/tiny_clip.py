"""A real open_clip model, small enough to train on the bundled digits in seconds."""

import json

import open_clip
import torch
from safetensors.torch import save_file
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
