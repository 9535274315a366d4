"""What a site does with each kind of request."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedcausal_app.arrays import Arrays, join, select
from fedcausal_app.clients import hardware
from fedcausal_app.clients.encoding import SiteEncoder, with_views
from fedcausal_app.clients.private import PrivateStore
from fedcausal_app.clients.training import SiteRound, train
from fedcausal_app.datasets import SiteData, Split, open_data
from fedcausal_app.evaluation.metrics import LogProbabilities, auc, score_split
from fedcausal_app.methods import registry
from fedcausal_app.models.backbones import Backbone, build_backbone
from fedcausal_app.models.classifier import Classifier, to_arrays, to_tensors
from fedcausal_app.models.frozen import CachedBackbone
from fedcausal_app.models.seeding import seeded
from fedcausal_app.plan import Plan
from fedcausal_app.wire import Parcel

# Pixels. Making a small image's views costs more than scoring them, and keeping them costs little.
_LARGEST_KEPT_VIEW = 32


class Host:
    """Serves one run's sites. It caches data and the network, and no result depends on that."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.settings = plan.settings
        self.device = hardware.choose_device(self.settings.device)
        self.precision = hardware.choose_precision(self.settings.precision, self.device)
        self.data = open_data(self.settings)
        self.views = registry.create(self.settings).views
        self._encoder = plan.encoder and SiteEncoder(
            plan.encoder, self.views, self.device, self.precision
        )
        self._loaded: dict[str, SiteData] = {}
        self._models: dict[tuple[str, ...], Classifier] = {}

    def roll_call(self, partition: int, partitions: int) -> Parcel:
        """Describe the sites that fall to one simulated node."""
        sites = [*self.data.sources, *self.data.targets]
        described = [self._describe(site) for site in sites[partition::partitions]]
        if self._encoder:
            self._encoder.release()
        return Parcel({"partitions": partitions, "sites": described})

    def train(self, request: Parcel) -> Parcel:
        """Score the server's weights on the validation split, then train from them."""
        local = self._begin(request)
        validation = self._validate(local) if request.info["validate"] else None
        method, store = registry.create(self.settings), self._store(local.site)
        local.private = self._to_device(store.load(before=local.number))
        with seeded(local.seed("model"), self.device):
            method.server_rule.before_training(local)
            losses = train(method, local)
            extras = method.finish(local) | method.server_rule.after_training(local)
        store.save(local.number, to_arrays(local.private))
        return Parcel(
            {"validation": validation, "train": losses},
            join({"weights": local.model.get_weights(), "extras": to_arrays(extras)}),
        )

    def validate(self, request: Parcel) -> Parcel:
        return Parcel({"validation": self._validate(self._begin(request))})

    def answer(self, request: Parcel) -> Parcel:
        local = self._begin(request)
        local.private = self._to_device(self._store(local.site).load(before=local.number))
        with seeded(local.seed("answer"), self.device):
            answer = registry.create(self.settings).answer(local, request.info["question"])
        return Parcel({}, to_arrays(answer))

    def test(self, request: Parcel) -> Parcel:
        local, tests = self._begin(request), {}
        for name, split in local.splits.items():
            predictions = self._predict(local, name, self.settings.adapt)
            tests[name] = score_split(predictions, split) | {"auc": auc(predictions, split.labels)}
        return Parcel({"tests": tests})

    def _load(self, site: str) -> SiteData:
        if site not in self._loaded:
            data = self.data.load(site, self.plan.preprocessing)
            is_small = self.plan.preprocessing.size <= _LARGEST_KEPT_VIEW
            if self._encoder:
                data = self._encoder.encode(site, data)
            elif self.views.predict and is_small and "validation" in data.splits:
                validation = with_views(data.splits["validation"], self.views, self.device)
                data = replace(data, splits=data.splits | {"validation": validation})
            self._loaded[site] = data
        return self._loaded[site]

    def _describe(self, site: str) -> dict[str, Any]:
        data = self._load(site)
        return {
            "name": site,
            "role": "target" if site in self.data.targets else "source",
            "domain": data.domain or site,
            "counts": {name: _count(split, data.classes) for name, split in data.splits.items()},
            "skipped": data.skipped,
            "warnings": data.warnings,
            "device": str(self.device),
            "precision": self.precision,
            "threads": torch.get_num_threads(),
        }

    def _begin(self, request: Parcel) -> SiteRound:
        site, classes = request.info["site"], request.info["classes"]
        data, model = self._load(site), self._model(tuple(classes))
        model.set_weights(select(request.arrays, "weights"))
        model.zero_grad()
        model.eval()
        return SiteRound(
            self.settings,
            site,
            request.info["round"],
            classes,
            self.device,
            "fp32" if self._encoder else self.precision,  # a head alone gains nothing from less
            {name: split.relabel(data.classes, classes) for name, split in data.splits.items()},
            model,
            broadcast=self._to_device(select(request.arrays, "broadcast")),
            private={},
            views=self.views,
            domain=data.domain or site,
        )

    def _model(self, classes: tuple[str, ...]) -> Classifier:
        if classes not in self._models:
            plan = self.plan
            with seeded(self.settings.seed):
                if plan.encoder:
                    backbone: Backbone = CachedBackbone(plan.encoder)
                else:  # the server sends the weights, so a site downloads none
                    backbone = build_backbone(self.settings.backbone, plan.preprocessing.size)
                model = registry.create(self.settings).build_model(backbone, classes)
            self._models[classes] = model.to(self.device)
        return self._models[classes]

    def _validate(self, local: SiteRound) -> dict[str, Any]:
        return score_split(self._predict(local, "validation"), local.splits["validation"])

    def _predict(self, local: SiteRound, split: str, adapt: bool = False) -> LogProbabilities:
        with seeded(local.seed("predict"), self.device):
            return local.model.log_probabilities(local.chunks(split), self.views, adapt)

    def _store(self, site: str) -> PrivateStore:
        return PrivateStore(Path(self.settings.out) / "sites", self.plan.run_id, site)

    def _to_device(self, arrays: Arrays) -> dict[str, torch.Tensor]:
        return {name: tensor.to(self.device) for name, tensor in to_tensors(arrays).items()}


def _count(split: Split, classes: tuple[str, ...]) -> dict[str, int]:
    counts = np.bincount(split.labels, minlength=len(classes))
    return {name: int(count) for name, count in zip(classes, counts, strict=True) if count}


@lru_cache(maxsize=1)
def host_for(plan: str) -> Host:
    return Host(Plan.from_json(plan))


def serve(request: Parcel, action: Callable[[Host, Parcel], Parcel]) -> Parcel:
    """Run `action` on the host of the request's run, with that run's threads."""
    host = host_for(request.info["plan"])
    with hardware.using_threads(host.settings.threads):
        return action(host, request)
