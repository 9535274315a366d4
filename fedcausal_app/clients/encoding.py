"""Work on a site's images that is done once: a frozen encoder's features, and fixed views."""

import hashlib
from dataclasses import asdict, replace

import numpy as np
import torch

from fedcausal_app.datasets import SiteData, Split
from fedcausal_app.datasets.feature_cache import FeatureCache, Features
from fedcausal_app.datasets.types import Indices, Pixels, Store
from fedcausal_app.errors import RunError
from fedcausal_app.events import Job
from fedcausal_app.hardware import autocast
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import inference_batch, to_inputs
from fedcausal_app.models.frozen import Encoder
from fedcausal_app.models.libraries import software_behind
from fedcausal_app.models.views import Views, counterfactual_view

# Raise this whenever the same encoder gives other features for the same pixels.
_VERSION = 1
_SHARD = 1024  # images
_BATCHES_IN_A_SHARD = 8  # an interrupted run loses at most so many


class SiteEncoder:
    """Turns a site's images into a frozen encoder's features, through the feature cache."""

    def __init__(
        self, encoder: Encoder, views: Views, device: torch.device, precision: str
    ) -> None:
        self._encoder, self._views = encoder, views
        self._device, self._precision = device, precision
        self._network: Backbone | None = None
        self._caches: dict[int, FeatureCache] = {}
        largest = min(inference_batch(encoder.preprocessing.size), 256)
        self._batch = 2 ** int(np.log2(largest)) * (8 if device.type == "cuda" else 1)

    def release(self) -> None:
        """Free the encoder's memory. It is loaded again if it is needed."""
        self._network = None

    def encode(self, site: str, data: SiteData) -> SiteData:
        """The same splits, whose stores hold features as (image, view, feature)."""
        images = _all_images(data)
        features = self._features(site, images, self._count_views(data))
        splits = {
            name: replace(split, store=features, rows=np.searchsorted(images.rows, split.rows))
            for name, split in data.splits.items()
        }
        return replace(data, splits=splits)

    def missing(self, data: SiteData) -> set[tuple[int, bytes]]:
        """What `encode` would have to compute, as pairs of a view and an image's hash."""
        images = _all_images(data)
        digests = _digests(images.store, images.rows)
        return {
            (view, digest)
            for view in range(self._count_views(data))
            for digest in self._cache(view).lacking(digests)
        }

    def _count_views(self, data: SiteData) -> int:
        # Validation images get the training views too, since another seed will train on them.
        return 1 + max(self._views.predict, self._views.train if "train" in data.splits else 0)

    def _features(self, site: str, images: Split, views: int) -> Features:
        digests = _digests(images.store, images.rows)
        features = np.empty((len(images), views, self._encoder.width), np.float32)
        for view in range(views):
            cache, found = self._cache(view), features[:, view]
            if not cache.read(digests, found):  # without a lock, so the cache may be read-only
                continue
            with cache.locked(digests):
                missing = cache.read(digests, found)  # another process may have added some
                which = f", view {view} of {views - 1}" if view else ""
                job = Job(f"Encoding {site}{which}", len(missing))
                size = _BATCHES_IN_A_SHARD * self._batch
                for start in range(0, len(missing), size):
                    shard = missing[start : start + size]
                    for offset in range(0, len(shard), self._batch):
                        batch = np.array(shard[offset : offset + self._batch])
                        found[batch] = self._run(images.inputs(batch), view)
                        job.advance(len(batch))
                    cache.write([digests[position] for position in shard], found[shard])
        return features

    def _cache(self, view: int) -> FeatureCache:
        if view not in self._caches:
            encoder, counterfactual = self._encoder, view and [view, self._views.texture]
            hardware = [self._device.type, self._precision, software_behind(encoder.name)]
            network = [encoder.files_sha256, encoder.compatibility, asdict(encoder.preprocessing)]
            recipe = [_VERSION, *network, counterfactual]
            self._caches[view] = FeatureCache([*recipe, *hardware])
        return self._caches[view]

    def _run(self, pixels: Pixels, view: int) -> Features:
        if self._network is None:
            self._network = self._encoder.load().to(self._device)
        # Rounding depends on a batch's size, so a fixed size keeps the cache's history out of it.
        padded = np.resize(pixels, (self._batch, *pixels.shape[1:]))
        with torch.no_grad(), autocast(self._device, self._precision):
            output = self._network.view(to_inputs(padded, self._device), view, self._views.texture)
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
        made = [counterfactual_view(images, number, views.texture) for number in views.predicted]
        parts.append(torch.stack([images, *made], dim=1).cpu().numpy())
    return replace(split, store=np.concatenate(parts), rows=np.arange(len(split)))


def _all_images(data: SiteData) -> Split:
    (store,) = {id(split.store): split.store for split in data.splits.values()}.values()
    rows = np.unique(np.concatenate([split.rows for split in data.splits.values()]))
    return Split(store, rows, np.zeros_like(rows))


def _digests(store: Store, rows: Indices) -> list[bytes]:
    batches = (store[rows[start : start + 256]] for start in range(0, len(rows), 256))
    return [hashlib.sha256(image.tobytes()).digest()[:16] for batch in batches for image in batch]
