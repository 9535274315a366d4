"""Roughly how long a run takes here, from its backbone's measured speed and its count of images."""

import time
from functools import cache

import torch

from fedcausal_app.common.hardware import autocast, choose_device, choose_precision, using_threads
from fedcausal_app.comparison.listing import DataListing
from fedcausal_app.errors import InputError
from fedcausal_app.methods import registry
from fedcausal_app.models.backbones import build_backbone
from fedcausal_app.models.classifier import inference_batch
from fedcausal_app.models.frozen import describe_encoder
from fedcausal_app.models.seeding import seeded
from fedcausal_app.planning.planner import tuning_is_open, with_tuning
from fedcausal_app.settings import Settings

_FORWARDS_IN_A_STEP = 3  # the backward pass costs about two


class Estimator:
    """Estimates the seconds of a comparison's runs, for `--dry-run`."""

    def __init__(self, listing: DataListing, threads: int) -> None:
        self._listing, self._threads = listing, threads
        self._encoded: set[object] = set()

    def seconds(self, settings: Settings) -> float | None:
        """A run's expected seconds, or `None` if its data or backbone is missing.

        Encoding with a frozen backbone is charged to the first run that needs those features.
        """
        if not (images := self._listing.images(settings)):
            return None
        try:
            return self._seconds(self._as_planned(settings, images[0]), *images)
        except InputError as error:  # the configuration of a hub's model is not at hand
            self._listing.missing[str(error)] = None
            return None

    def _as_planned(self, settings: Settings, images: int) -> Settings:
        """The settings with `tune=auto` decided."""
        if not tuning_is_open(settings):
            return settings
        sources, training = self._listing.sites(settings), images * (1 - settings.validation_share)
        device = choose_device(settings.device).type
        flops = _flops(settings.backbone, settings.image_size)
        return with_tuning(settings, sources, round(training), device, flops)

    def _seconds(self, settings: Settings, sources: int, tests: int) -> float:
        method = registry.create(settings)
        rounds = settings.rounds if method.trains else 0
        trained = sources * (1 - settings.validation_share) * (settings.local_epochs or 1)
        if settings.local_steps:
            trained = self._listing.sites(settings) * settings.local_steps * settings.batch_size
        trained *= rounds * settings.fraction_train
        passes = method.step_cost
        # The smallest network's step stands for a head's, and for the loop around any step.
        seconds = passes * method.head_cost * trained / settings.batch_size * self._step_overhead()
        if settings.frozen:
            key = settings.data, settings.backbone, settings.image_size, method.views.train
            forwards = 0.0 if key in self._encoded else sources * (1 + method.views.train) + tests
            self._encoded.add(key)
        else:
            validated = sources * settings.validation_share * rounds / settings.validate_every
            predicted = len(method.views.predicted) * (validated + tests)
            forwards = _FORWARDS_IN_A_STEP * passes * trained + predicted
        hardware = settings.device, settings.precision, self._threads
        forward = _forward_seconds(settings.backbone, settings.image_size, *hardware)
        return seconds + forwards * forward

    def _step_overhead(self) -> float:
        return 10 * _forward_seconds("cnn", 8, "cpu", "fp32", 1, count=1)


@cache
def _forward_seconds(
    name: str, size: int | None, device_name: str, precision: str, threads: int, count: int = 0
) -> float:
    """Time a forward pass, for one image. The weights are random, so none are downloaded."""
    device = choose_device(device_name)
    with seeded(0), using_threads(threads), torch.no_grad():
        backbone = build_backbone(name, size).to(device).eval()
        size = backbone.preprocessing.size
        count = count or max(inference_batch(size) // (1 if device.type == "cuda" else 4), 1)
        images = torch.rand(count, 3, size, size, device=device)
        times = []
        for _ in range(3):
            started = time.perf_counter()
            with autocast(device, choose_precision(precision, device)):
                backbone(images).sum().item()
            times.append(time.perf_counter() - started)
    return min(times) / count


@cache
def _flops(name: str, size: int | None) -> float:
    return describe_encoder(name, size, pretrained=False).flops
