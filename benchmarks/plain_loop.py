"""FedAvg as today's tools write it: float32, files decoded in every epoch, each tensor copied."""

import copy
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

from fedcausal_app.settings import Settings

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def loaders(folder: Path, settings: Settings) -> tuple[DataLoader[Any], DataLoader[Any]]:
    size, finish = settings.image_size, [transforms.ToTensor(), transforms.Normalize(_MEAN, _STD)]
    crop = [transforms.RandomResizedCrop(size, (0.7, 1)), transforms.RandomHorizontalFlip()]
    train, validation = (
        datasets.ImageFolder(folder, transforms.Compose([*first, *finish]))
        for first in (crop, [transforms.Resize((size, size))])
    )
    order = torch.randperm(len(train)).tolist()[: settings.images_per_domain]
    cut = round(len(order) * settings.validation_share)
    return (
        DataLoader(Subset(train, order[cut:]), settings.batch_size, shuffle=True),
        DataLoader(Subset(validation, order[:cut]), settings.batch_size),
    )


def rounds(
    model: nn.Module, folders: list[Path], settings: Settings, device: str
) -> Iterator[float]:
    """Each round's seconds. A site validates the shared weights and then trains, as ours do."""
    sites, model = [loaders(folder, settings) for folder in folders], model.to(device)
    shared = copy.deepcopy(model.state_dict())
    while True:
        started, states = time.perf_counter(), []
        for train, validation in sites:
            model.load_state_dict(shared)
            with torch.no_grad():
                for images, labels in validation:
                    (model.eval()(images.to(device)).argmax(1) == labels.to(device)).sum().item()
            optimizer = torch.optim.Adam(model.train().parameters(), settings.lr)
            for images, labels in islice(train, settings.local_steps):
                optimizer.zero_grad()
                cross_entropy(model(images.to(device)), labels.to(device)).backward()
                optimizer.step()
            states.append({name: one.cpu().clone() for name, one in model.state_dict().items()})
        shared = {name: torch.stack([s[name].float() for s in states]).mean(0) for name in shared}
        yield time.perf_counter() - started
