"""Time a LoRA step with its interventions against a plain peft loop in the same precision.

    python benchmarks/lora_step.py [KEY=VALUE]...

The plain loop trains both of LoRA's matrices on the same layers, with crops and mirrors.
"""

import sys
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from timing import seconds_in_turns
from torch import nn
from torch.nn.functional import cross_entropy
from torchvision.transforms import v2
from transformers import AutoModel

from fedcausal_app.clients.training import SiteRound
from fedcausal_app.common.hardware import autocast, choose_device, choose_precision
from fedcausal_app.datasets import Split
from fedcausal_app.methods import registry
from fedcausal_app.planning.plan import Plan, backbone_over, with_backbone
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.settings.families import ASPECTS

CLASSES, STEPS = list("abcd"), 2

given: dict[str, Any] = {
    "preset": "cpu",
    "tune": "lora",  # on DINOv2-small
    "data": ".",
}
given |= {"interventions": ",".join(ASPECTS), "average_views": 0, "local_steps": STEPS}
plan, _ = with_backbone(Plan(resolve(given | {"set": sys.argv[1:]})))
settings, size = plan.settings, plan.preprocessing.size
torch.set_num_threads(settings.threads or torch.get_num_threads())
device = choose_device(settings.device)
precision, count = choose_precision(settings.precision, device, True), settings.batch_size
pixels = np.random.default_rng(0).integers(0, 256, (count, 3, size, size), np.uint8)
labels = np.arange(count) % len(CLASSES)

assert plan.encoder
method = registry.create(settings)
model = method.build_model(backbone_over(plan.encoder, settings), CLASSES).to(device)
if precision != "fp32":
    model.to(memory_format=torch.channels_last)  # as a site does
splits, broadcast = (
    {"train": Split(pixels, np.arange(count), labels)},
    {"weight": torch.tensor(0, device=device)},
)
site = SiteRound(
    settings, "a", 1, CLASSES, device, precision, splits, model, broadcast, {}, method.views
)

encoder = AutoModel.from_pretrained(
    settings.backbone.removeprefix("hf:").removeprefix("local-dir:")
)
config = LoraConfig(r=settings.lora_rank, target_modules="all-linear")
encoder = get_peft_model(getattr(encoder, "vision_model", encoder), config).to(device)
head = nn.Linear(model.backbone.widths[0], len(CLASSES)).to(device)
optimizer = torch.optim.Adam(
    p for p in [*encoder.parameters(), *head.parameters()] if p.requires_grad
)
augment = v2.Compose([v2.RandomResizedCrop(size, (0.7, 1)), v2.RandomHorizontalFlip()])


def plain_steps() -> None:
    for _ in range(STEPS):
        images = torch.stack([augment(one) for one in torch.from_numpy(pixels)]).to(device) / 255
        with autocast(device, precision):
            logits = head(encoder(pixel_values=images).pooler_output)
        optimizer.zero_grad()
        cross_entropy(logits, torch.from_numpy(labels).to(device)).backward()
        optimizer.step()
    head.bias[0].item()  # waits for a GPU, as our round does for its losses


if __name__ == "__main__":
    seconds = seconds_in_turns({"peft": plain_steps, "ours": lambda: site.train(method)}, 5)
    for name, own in seconds.items():
        print(f"{name}: {STEPS * count / own:.1f} images a second in {precision}, at {size} px")
    print(f"Ratio: {seconds['peft'] / seconds['ours']:.2f}")
