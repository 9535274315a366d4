"""FedAvg on a ResNet-18 as Flower apps usually have it: per-tensor arrays, the stock strategy."""

import time
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import torch
import yaml
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from torch.utils.data import DataLoader, random_split
from torchvision import datasets, models, transforms

ROUNDS, STEPS, PIXELS, CLASSES, SITES = 3, 2, 96, 7, 3
server = ServerApp()
client = ClientApp()


def load(message: Message, context: Context, part: int) -> tuple[Any, DataLoader[Any]]:
    torch.set_num_threads(1)
    model = models.resnet18(num_classes=CLASSES)
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    folder = yaml.safe_load(Path(str(context.node_config["profile"])).read_text())["data"]
    prepare = transforms.Compose([transforms.Resize((PIXELS, PIXELS)), transforms.ToTensor()])
    parts = random_split(datasets.ImageFolder(folder, prepare), [0.8, 0.2], torch.manual_seed(0))
    return model, DataLoader(parts[part], 32, shuffle=not part)


@client.train()
def train(message: Message, context: Context) -> Message:
    model, loader = load(message, context, 0)
    optimizer = torch.optim.Adam(model.parameters())
    for images, labels in islice(loader, STEPS):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": 32 * len(loader)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    model, loader = load(message, context, 1)
    with torch.no_grad():
        hits = torch.cat([model.eval()(images).argmax(1) == labels for images, labels in loader])
    metrics = MetricRecord({"num-examples": len(hits), "accuracy": hits.float().mean().item()})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    ends: list[float] = []
    initial = ArrayRecord(models.resnet18(num_classes=CLASSES).state_dict())
    strategy = FedAvg(min_train_nodes=SITES, min_evaluate_nodes=SITES, min_available_nodes=SITES)
    result = strategy.start(grid, initial, ROUNDS, evaluate_fn=lambda *_: ends.append(time.time()))
    if len(result.evaluate_metrics_clientapp) == ROUNDS:
        print("Seconds:", *(later - earlier for earlier, later in pairwise(ends)), flush=True)
