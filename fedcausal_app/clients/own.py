"""A site in someone else's Flower app, which brings its own network and DataLoaders."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from torch import Tensor, nn

from fedcausal_app.clients.augment import augmented
from fedcausal_app.clients.handlers import respond
from fedcausal_app.clients.router import route
from fedcausal_app.clients.runtime import SiteRuntime
from fedcausal_app.clients.training import SiteRound
from fedcausal_app.common.arrays import Arrays
from fedcausal_app.common.names import name_key
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.datasets import SiteData, Split
from fedcausal_app.errors import InputError
from fedcausal_app.evaluation.metrics import score_validation
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.seeding import seeded
from fedcausal_app.planning.plan import Plan
from fedcausal_app.protocol.packing import from_record, pack, unpack
from fedcausal_app.protocol.replies import Scores
from fedcausal_app.protocol.requests import REQUESTS, RollCall, SiteRequest
from fedcausal_app.settings.schema import OWN
from fedcausal_app.stored.files import cache_folder

Loader = Iterable[Any]
_IMAGE_KEYS = ("image", "img", "images", "pixel_values", "x")
_LABEL_KEYS = ("label", "labels", "target", "y")


@dataclass(frozen=True)
class OwnSite:
    """A site with your own network and data loaders.

    Attributes:
        name: The site's name, which no other site of the run may have.
        network: Maps a batch of images to features. The method adds its head.
        train: Gives batches of (images, labels), or of dicts that hold them.
        validation: The same, for the images that score each round.
        classes: The class names. A label is a position in them, and sites may differ in order.
        state: The folder for what a method keeps at the site from round to round.
    """

    name: str
    network: nn.Module
    train: Loader
    validation: Loader
    classes: Sequence[str]
    state: Path = field(default_factory=lambda: cache_folder() / "sites")

    def classifier(self, strategy: Any, arrays: ArrayRecord | None = None) -> nn.Module:
        """The strategy's model on this network, with the weights `arrays` if they are given.

        Its outputs are in the order of `strategy.federation.classes`.
        """
        method: FedAvg = strategy.method
        model = method.build_model(_OwnBackbone(self), strategy.federation.classes)
        if arrays:
            model.set_weights(from_record(arrays))
        return model.eval()


def client_app(load: Callable[[Context], OwnSite]) -> ClientApp:
    """A ClientApp for our strategies with `backbone="own"`.

    `load` takes a node's Flower `Context` and returns its site. It runs for each message.
    """

    def answer(message: Message, context: Context) -> RecordDict:
        request = unpack(REQUESTS[message.metadata.message_type], message.content)
        plan = Plan.from_json(request.plan)
        if plan.settings.backbone != OWN:
            raise InputError(f"This site has its own network. Give the strategy backbone={OWN!r}.")
        with seeded(plan.settings.seed):
            runtime = _OwnRuntime(plan, load(context))
        if isinstance(request, RollCall) and "num-partitions" in context.node_config:
            request = request.replace(partitions=int(context.node_config["num-partitions"]))
        return pack(respond(runtime, request))

    return route(answer)


class _OwnBackbone(Backbone):
    """A network with nothing to train is neither sent nor put into training mode."""

    def __init__(self, site: OwnSite) -> None:
        network, sample = site.network, _as_pair(next(iter(site.validation)))[0][:1]
        device = next(network.parameters(), sample).device
        with torch.no_grad():
            width = network.eval()(sample.to(device)).numel()
        trains = any(parameter.requires_grad for parameter in network.parameters())
        registered = network if trains else nn.Identity()
        super().__init__(registered, width, Preprocessing(sample.size(-1)))
        self._held, self._is_grey = [network], sample.shape[1] == 1

    def forward(self, images: Tensor) -> Tensor:
        network = self._held[0] if isinstance(self.network, nn.Identity) else self.network
        if network is not self.network:
            network.to(images.device)
        features: Tensor = network(images.mean(dim=1, keepdim=True) if self._is_grey else images)
        return features.flatten(1)


@dataclass
class _OwnRound(SiteRound):
    loaders: dict[str, Loader] = field(default_factory=dict)
    own_classes: Sequence[str] = ()

    @property
    def examples(self) -> int:
        return _count(self.loaders["train"])

    def training_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        steps = self.settings.local_steps
        passes = repeat("train", steps or self.settings.local_epochs or 1)
        batches = islice(chain.from_iterable(map(self.batches, passes)), steps)
        if not self.settings.strengths:  # the loader does the standard augmentation
            return batches
        random = self.random("augment")
        return ((augmented(images, self.settings, random), labels) for images, labels in batches)

    def batches(self, split: str) -> Iterator[tuple[Tensor, Tensor]]:
        keys = list(map(name_key, self.classes))
        shared = torch.tensor([keys.index(name_key(str(name))) for name in self.own_classes])
        for images, labels in map(_as_pair, self.loaders[split]):
            if images.ndim == 4 and images.shape[1] == 1:  # counterfactuals need colours
                images = images.expand(-1, 3, -1, -1)
            yield images.to(self.device), shared[labels.cpu()].to(self.device)

    def minority(self, split: str) -> None:
        return None

    @torch.no_grad()
    def features(self, split: str, view: int = 0) -> tuple[Tensor, Tensor]:
        backbone, texture, mix = self.model.backbone.eval(), self.views.texture, self.views.mix
        pairs = [(backbone.view(x, view, texture, mix), y) for x, y in self.batches(split)]
        return torch.cat([z for z, _ in pairs]), torch.cat([y for _, y in pairs])


class _OwnData:
    """Names the classes. The images come from the loaders."""

    def __init__(self, site: OwnSite) -> None:
        self._classes = tuple(map(str, site.classes))
        self.sources: list[str] = [site.name]
        self.targets: list[str] = []

    def load(self, site: str, preprocessing: Preprocessing) -> SiteData:
        return SiteData(self._classes, {})


class _OwnRuntime(SiteRuntime):
    def __init__(self, plan: Plan, site: OwnSite) -> None:
        self._site, self._loaders = site, {"train": site.train, "validation": site.validation}
        super().__init__(plan, _OwnData(site), site.state)

    def counts(self, site: str) -> dict[str, dict[str, int]]:
        classes, counts = self._load(site).classes, {}
        for split, loader in self._loaders.items():
            labels = Counter(label for batch in loader for label in _as_pair(batch)[1].tolist())
            if not labels or not labels.keys() <= set(range(len(classes))):
                raise InputError(
                    f"The {split} loader of site {site!r} must give (images, labels), with labels "
                    f"from 0 to {len(classes) - 1}."
                )
            counts[split] = {name: labels[label] for label, name in enumerate(classes)}
        return counts

    def _backbone(self) -> Backbone:
        return _OwnBackbone(self._site)

    def _own_weights(self, classes: list[str]) -> Arrays:
        weights = self.model(classes).get_weights()
        return {name: weights[name] for name in self.frozen_names}

    def begin(self, request: SiteRequest) -> SiteRound:
        base = vars(super().begin(request))
        return _OwnRound(**base, loaders=self._loaders, own_classes=self._site.classes)

    @torch.no_grad()
    def validate(self, local: SiteRound) -> Scores:
        with seeded(local.seed("predict"), self.device):
            pairs = [(x.cpu().numpy(), y.cpu().numpy()) for x, y in local.batches("validation")]
        log_probs = local.model.log_probabilities((x for x, _ in pairs), self.views)
        labels = np.concatenate([y for _, y in pairs])
        split = Split(log_probs, np.arange(len(labels)), labels)
        return score_validation(log_probs, split, self.settings.select_by)


def _as_pair(batch: Any) -> tuple[Tensor, Tensor]:
    """A batch's images and labels. A dict's are found by their usual keys, or else by shape."""
    if not isinstance(batch, Mapping):
        return batch[0], batch[1]

    def find(what: str, keys: Sequence[str], is_flat: bool) -> Tensor:
        tensors = {key: value for key, value in batch.items() if isinstance(value, Tensor)}
        matches = [key for key in keys if key in tensors]
        matches = matches or [key for key, value in tensors.items() if (value.ndim == 1) == is_flat]
        if len(matches) != 1:
            raise InputError(
                f"Cannot tell which of a batch's {', '.join(map(repr, batch))} is a tensor of the "
                f"{what}. Call it {keys[0]!r}, or give (images, labels)."
            )
        return tensors[matches[0]]

    return find("images", _IMAGE_KEYS, is_flat=False), find("labels", _LABEL_KEYS, is_flat=True)


def _count(loader: Any) -> int:
    try:
        return len(loader.dataset)
    except (AttributeError, TypeError):
        return sum(len(_as_pair(batch)[1]) for batch in loader)
