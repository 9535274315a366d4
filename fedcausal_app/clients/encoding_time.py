"""Say how long a frozen encoder will take on this CPU, before it starts, and what is quicker."""

import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import joblib
import torch

from fedcausal_app.clients.encoding import SiteEncoder
from fedcausal_app.common import hardware
from fedcausal_app.common.events import duration, tell
from fedcausal_app.datasets import FederatedData, open_data
from fedcausal_app.errors import InputError
from fedcausal_app.methods import registry
from fedcausal_app.models import is_published
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.interventions import FAMILIES
from fedcausal_app.models.quick import quicken
from fedcausal_app.planning.plan import Plan, with_backbone
from fedcausal_app.planning.planner import interventions_are_open, tuning_is_open, with_tuning
from fedcausal_app.planning.survey import images_to_probe
from fedcausal_app.settings import Settings

Missing = set[tuple[int, bytes]]  # pairs of a view and an image's hash

_SAMPLE = 4  # images that are timed
_LONG = 60  # seconds, from which quicker ways are worth a mention
_SMALL_ENCODER = 30e6  # parameters
# Settings that decide which images are encoded, and how.
_DECISIVE = {"data", "domains", "target", "images_per_domain", "severity"}
_DECISIVE |= {"backbone", "pretrained", "image_size", "precision"}


def announce_encoding(runs: Iterable[Settings]) -> None:
    """Tell the user how long these simulated runs will encode for, all together."""
    forecast, seen = EncodingForecast(), set()
    for settings in runs:
        if not (settings.frozen and is_published(settings.backbone)) or settings.cluster:
            continue
        with suppress(InputError):  # the run itself says what is wrong
            method = registry.create(settings)
            key = (
                settings.model_dump_json(include=_DECISIVE),
                method.views,
                method.reads_training_images,
            )
            if key not in seen and hardware.choose_device(settings.device).type == "cpu":
                seen.add(key)
                forecast.add(with_backbone(Plan(settings))[0], open_data(settings))
    forecast.announce()


class EncodingForecast:
    """Counts the images that the feature cache lacks, and times the encoder on a few."""

    def __init__(self) -> None:
        self._missing: defaultdict[str, Missing] = defaultdict(set)
        self._plans: dict[str, Plan] = {}
        self._has_views = False

    def add(self, plan: Plan, data: FederatedData) -> None:
        """Count what one run would have to encode."""
        assert plan.encoder
        first = data.load([*data.sources, *data.targets][0], plan.preprocessing)
        if first.task.endswith("cases"):  # counting their images would mean opening every file
            return
        if tuning_is_open(plan.settings) and _will_tune(plan, data):  # its rounds take the time
            return
        method, precision = registry.create(plan.settings), _precision(plan)
        views, is_open = method.views, interventions_are_open(plan.settings)
        skips = not method.reads_training_images
        encoder = SiteEncoder(plan.encoder, views, torch.device("cpu"), precision, skips)
        key = repr((plan.encoder, precision))
        for site in [*data.sources, *data.targets]:
            missing = encoder.missing(data.load(site, plan.preprocessing))
            if is_open:
                probed = images_to_probe(len(data.sources)) if site in data.sources else 0
                missing = _with_views_to_come(missing, views.train, probed)
            if missing:
                self._missing[key] |= missing
                self._plans[key] = plan
                self._has_views |= bool(views.train and not views.predict)

    def announce(self) -> None:
        """Give the user a note for each encoder that has work to do."""
        for key, plan in self._plans.items():
            assert plan.encoder
            network, count = plan.encoder.load(), len(self._missing[key])
            seconds = count * _seconds_an_image(network, plan)
            what = "images and views of them" if self._has_views else "images"
            text = (
                f"Encoding {count:,} {what} with {plan.encoder.name} will take about "
                f"{duration(seconds)} on this CPU. Later runs find them in the cache."
            )
            if seconds >= _LONG:
                text += f" Quicker: {', or '.join(self._quicker_ways(network))}."
            tell("note", text)

    def _quicker_ways(self, network: Backbone) -> list[str]:
        ways = ["a GPU"]
        if sum(parameter.numel() for parameter in network.parameters()) > _SMALL_ENCODER:
            ways.append("the smaller --backbone hf:facebook/dinov2-small with --preset cpu")
        else:
            ways.append("a lower --image-size")
        if self._has_views:
            ways.append("--set fedcausal.weight=0, which skips the views")
        return ways


def _will_tune(plan: Plan, data: FederatedData) -> bool:
    assert plan.encoder
    images = sum(len(data.load(site, plan.preprocessing).splits["train"]) for site in data.sources)
    return with_tuning(plan.settings, len(data.sources), images, "cpu", plan.encoder.flops).is_tuned


def _with_views_to_come(missing: Missing, views: int, probed: int) -> Missing:
    """Before the interventions are chosen: a new image will need its views, and perhaps probes."""
    new = sorted(digest for view, digest in missing if view == 0)
    probes = {
        (-number, digest) for number in range(1, len(FAMILIES) + 1) for digest in new[:probed]
    }
    return probes | {(view, digest) for view in range(1 + views) for digest in new}


def _precision(plan: Plan) -> str:
    return hardware.choose_precision(plan.settings.precision, torch.device("cpu"), plan.is_heavy)


@torch.no_grad()
def _seconds_an_image(network: Backbone, plan: Plan) -> float:
    """With all the cores that the run will use, however it divides them among its sites."""
    settings, size = plan.settings, plan.preprocessing.size
    quicken(network, torch.device("cpu"), _precision(plan))
    is_one_process = settings.engine == "inline" and settings.threads
    with (
        hardware.using_threads(settings.threads if is_one_process else joblib.cpu_count()),
        hardware.autocast(torch.device("cpu"), _precision(plan)),
    ):
        network(torch.zeros(_SAMPLE, 3, size, size))  # the first pass of a shape is slower
        started = time.perf_counter()
        network(torch.zeros(_SAMPLE, 3, size, size))
    return (time.perf_counter() - started) / _SAMPLE
