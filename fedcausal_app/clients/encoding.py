"""Work on a site's images that is done once: a frozen encoder's features, and fixed views."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict, astuple, replace
from functools import partial

import numpy as np
import torch

from fedcausal_app.common.events import Job
from fedcausal_app.common.hardware import autocast
from fedcausal_app.datasets import SiteData, Split
from fedcausal_app.datasets.cache.case_features import CaseFeatures, cached_case
from fedcausal_app.datasets.cache.features import FeatureCache, Features
from fedcausal_app.datasets.images.case_images import CaseImages
from fedcausal_app.datasets.types import Indices, Pixels, Store
from fedcausal_app.errors import RunError
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import inference_batch, to_inputs
from fedcausal_app.models.frozen import Encoder
from fedcausal_app.models.libraries import software_behind
from fedcausal_app.models.quick import quicken
from fedcausal_app.models.views import Views, counterfactual_view

# Raise this whenever the same encoder gives other features for the same pixels.
_VERSION = 3
_SHARD = 1024  # images
_BATCHES_IN_A_SHARD = 8  # an interrupted run loses at most so many


class SiteEncoder:
    """Turns a site's images into a frozen encoder's features, through the feature cache."""

    def __init__(
        self,
        encoder: Encoder,
        views: Views,
        device: torch.device,
        precision: str,
        skips_training_images: bool = False,
        micro_batch: int | None = None,
    ) -> None:
        self._encoder, self._views = encoder, views
        self._skipped = "train" if skips_training_images else None
        self._device, self._precision = device, precision
        self._network: Backbone | None = None
        self._caches: dict[str, FeatureCache] = {}
        largest = min(inference_batch(encoder.preprocessing.size), 256)
        self._usual_batch = 2 ** int(np.log2(largest)) * (8 if device.type == "cuda" else 1)
        self._batch = min(self._usual_batch, micro_batch or self._usual_batch)

    def release(self) -> None:
        """Free the encoder's memory. It is loaded again if it is needed."""
        self._network = None

    def encode(self, site: str, data: SiteData) -> SiteData:
        """The same splits, whose stores hold features as (image, view, feature), or cases'."""
        if data.task.endswith("cases"):
            splits = {name: self._with_cases(site, split) for name, split in data.splits.items()}
            return replace(data, splits=splits)
        images, views = self._wanted(data), list(self._each_view(data))
        features = np.zeros((len(images), len(views), self._encoder.width), np.float32)
        for view, some, digests in views:
            places = np.searchsorted(images.rows, some.rows)
            features[places, view] = self._fill(site, some, digests, view, self._views)
        splits = {
            name: replace(split, store=features, rows=np.searchsorted(images.rows, split.rows))
            for name, split in data.splits.items()
            if name != self._skipped
        }
        return replace(data, splits=data.splits | splits)

    def _with_cases(self, site: str, split: Split) -> Split:
        assert split.cases is not None
        job, paths = Job(f"Encoding {site}", len(split), "cases"), []
        for case in split.cases:
            recipe = [*self._recipe(), self._batch, case.content, asdict(case.reader), case.scale]
            encode_from = partial(self._encode_case, case)
            paths.append(cached_case(recipe, self._encoder.width, self._batch, encode_from))
            job.advance(1)
        store = CaseFeatures(paths, self._encoder.width)
        return replace(split, store=store, rows=np.arange(len(split)))

    def _encode_case(self, case: CaseImages, start: int) -> Iterator[Features]:
        """A case fills its own batches, so that its features depend on no other."""
        for batch in case.batches(self._encoder.preprocessing, self._batch, start):
            yield self._run(batch, 0, self._views, len(batch)) if batch.ndim == 4 else batch

    def missing(self, data: SiteData) -> set[tuple[int, bytes]]:
        """What `encode` would have to compute, as pairs of a view and an image's hash."""
        return {
            (view, digest)
            for view, images, digests in self._each_view(data)
            for digest in self._cache(view, self._views, self._batch_for(images)).lacking(digests)
        }

    def _wanted(self, data: SiteData, without: str | None = None) -> Split:
        (store,) = {id(split.store): split.store for split in data.splits.values()}.values()
        parts = [
            split.rows
            for name, split in data.splits.items()
            if name not in (self._skipped, without)
        ]
        rows = np.unique(np.concatenate([np.empty(0, np.int64), *parts]))
        return Split(store, rows, np.zeros_like(rows))

    def _each_view(self, data: SiteData) -> Iterator[tuple[int, Split, list[bytes]]]:
        """Each view's number, the images that need it, and their hashes."""
        # Validation images get the training views too, since another seed will train on them.
        trained = range(1 + (self._views.train if "train" in data.splits else 0))
        predicted = range(-self._views.predict, 0)
        for numbers, without in ((trained, None), (predicted, "train")):
            if numbers:
                images = self._wanted(data, without)
                digests = _digests(images.store, images.rows)
                yield from ((number, images, digests) for number in numbers)

    def features(self, site: str, images: Split, view: int, views: Views) -> Features:
        """The features of one view of each image. What the cache lacks is computed and kept."""
        return self._fill(site, images, _digests(images.store, images.rows), view, views)

    def _fill(
        self, site: str, images: Split, digests: list[bytes], view: int, views: Views
    ) -> Features:
        batch = self._batch_for(images)
        cache = self._cache(view, views, batch)
        features = np.empty((len(images), self._encoder.width), np.float32)
        if not cache.read(digests, features):  # without a lock, so the cache may be read-only
            return features
        with cache.locked(digests):
            missing = cache.read(digests, features)  # another process may have added some
            job = Job(f"Encoding {site}, view {view}" if view else f"Encoding {site}", len(missing))
            size = _BATCHES_IN_A_SHARD * self._batch
            for start in range(0, len(missing), size):
                shard = missing[start : start + size]
                for offset in range(0, len(shard), batch):
                    some = np.array(shard[offset : offset + batch])
                    features[some] = self._run(images.inputs(some), view, views, batch)
                    job.advance(len(some))
                cache.write([digests[position] for position in shard], features[shard])
        return features

    def _batch_for(self, images: Split) -> int:
        """Too few images to fill a batch get a smaller one, so that less of it is padding."""
        return max(self._batch // 8, 1) if len(images) < self._batch else self._batch

    def _cache(self, view: int, views: Views, batch: int) -> FeatureCache:
        counterfactual = view and [view, astuple(views.mix) if views.mix else views.texture]
        if (key := repr((counterfactual, batch))) not in self._caches:
            smaller = [] if batch == self._usual_batch else [f"batches of {batch}"]
            self._caches[key] = FeatureCache([*self._recipe(counterfactual), *smaller])
        return self._caches[key]

    def _recipe(self, counterfactual: object = 0) -> list[object]:
        """All that decides features, but for the pixels and the batch."""
        encoder = self._encoder
        network = [encoder.files_sha256, encoder.image_tower_only, asdict(encoder.preprocessing)]
        hardware = [self._device.type, self._precision, software_behind(encoder.name)]
        return [_VERSION, *network, *encoder.depths, counterfactual, *hardware]

    def _loaded(self) -> Backbone:
        if self._network is None:
            self._network = self._encoder.load().to(self._device)
            quicken(self._network, self._device, self._precision)
        return self._network

    def _run(self, pixels: Pixels, view: int, views: Views, batch: int) -> Features:
        # Rounding depends on a batch's size, so a fixed size keeps the cache's history out of it.
        padded = to_inputs(np.resize(pixels, (batch, *pixels.shape[1:])), self._device)
        network = self._loaded()
        with torch.no_grad(), autocast(self._device, self._precision):
            output = network.view(padded, view, views.texture, views.mix)
        features = output[: len(pixels)].float().cpu().numpy()
        if not np.isfinite(features).all():
            raise RunError(
                f"{self._encoder.name} gave features that are not finite. Set precision=fp32."
            )
        return features


def with_views(split: Split, views: Views, device: torch.device) -> Split:
    """The split with each image's views made once, as (image, view, 3, size, size)."""
    parts = []
    for start in range(0, len(split), _SHARD):
        images = to_inputs(split.inputs(slice(start, start + _SHARD)), device)
        numbers = range(-views.predict, 0)
        made = [counterfactual_view(images, n, views.texture, views.mix) for n in numbers]
        parts.append(torch.stack([images, *made], dim=1).cpu().numpy())
    return replace(split, store=np.concatenate(parts), rows=np.arange(len(split)))


def _digests(store: Store, rows: Indices) -> list[bytes]:
    batches = (store[rows[start : start + 256]] for start in range(0, len(rows), 256))
    return [hashlib.sha256(image.tobytes()).digest()[:16] for batch in batches for image in batch]
