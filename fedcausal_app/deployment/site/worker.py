"""The process that serves a deployed site for one run. `relay` starts it.

The site's profile says what it reads, and its errors stay with it.
"""

import logging
import os
import shutil
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import psutil
from flwr.app import Error, RecordDict

from fedcausal_app.clients.encoding_time import EncodingForecast
from fedcausal_app.clients.handlers import respond
from fedcausal_app.clients.runtime import SiteRuntime
from fedcausal_app.common.arrays import Arrays
from fedcausal_app.common.events import Event, EventSink, listening, tell
from fedcausal_app.common.names import counted
from fedcausal_app.common.windows import Scale
from fedcausal_app.datasets import SiteData
from fedcausal_app.datasets.checks.classes import unknown_labels
from fedcausal_app.datasets.checks.seen import SEEN
from fedcausal_app.datasets.splits.partitions import without_telling_examples
from fedcausal_app.datasets.splits.sites import OneSite
from fedcausal_app.deployment.site.models import folder_of_model, keep_model
from fedcausal_app.deployment.site.profile import SiteProfile, fault_in, find_folder, read_profile
from fedcausal_app.deployment.site.relay import Progress, receive, send
from fedcausal_app.errors import DeclinedError, InputError, RefusalError
from fedcausal_app.evaluation.multi_label import sides_of
from fedcausal_app.models import is_published
from fedcausal_app.models.libraries import find_network
from fedcausal_app.models.libraries.hub import at_revision
from fedcausal_app.planning.plan import Plan
from fedcausal_app.privacy.policy import LEAST_IMAGES, PrivacyPolicy
from fedcausal_app.protocol.failures import redacted_error
from fedcausal_app.protocol.packing import pack, unpack
from fedcausal_app.protocol.replies import RollCallReply, SiteInfo, StatusReply
from fedcausal_app.protocol.requests import REQUESTS, Delivery, EvaluationRequest, RollCall
from fedcausal_app.settings import Settings
from fedcausal_app.stored.files import read_json, secret_in

_LOG = logging.getLogger("flwr")
_SECONDS_BETWEEN_LINES = 15
_IDLE_SECONDS = 900  # it then gives back the GPU; a later message starts another worker


class _DeployedRuntime(SiteRuntime):
    least_images = LEAST_IMAGES

    @property
    def _model_folder(self) -> Path:
        return folder_of_model(self._state, self.plan.run_id)

    @property
    def seen_folder(self) -> Path:
        return self._model_folder / SEEN

    def keep_model(self, delivery: Delivery) -> None:
        keep_model(delivery, self.settings, self._model_folder)

    def score_model(self) -> None:
        """Score the model that has arrived on the site's held-out images. None of this leaves."""
        from fedcausal_app.experiment.reports import report_at_site, report_quietly
        from fedcausal_app.inference.model_files import read_as_at_site

        assert isinstance(self.data, OneSite)
        folder, data = self._model_folder, self.data.load(self.data.tested, self.plan.preprocessing)
        if self.task.has_cases:  # whose features it has already
            data = self._load(self.data.tested)
        self.release()
        read_as_at_site(folder / "model", self.settings, data.scale)
        report_quietly(partial(report_at_site, data=data, settings=self.settings), folder)
        tell("note", f"The run's model is here: {folder / 'model'}")

    def describe(self, site: str) -> SiteInfo:
        """It also logs what it has to say of its data, which a privacy mode may then withhold."""
        info = super().describe(site)
        for path, why in info.skipped.items():
            _LOG.warning("Skipped %s (%s)", path, why)
        for text in info.warnings:
            _LOG.warning("%s", text)
        for text in info.notes:
            _LOG.info("%s", text)
        return info

    def _usable(self, site: str, data: SiteData) -> SiteData:
        if site in self.data.sources and not self.settings.is_private:
            return _without_small_classes(site, data, self.settings)
        return data

    def _own_weights(self, classes: list[str]) -> Arrays:
        """A site downloads no backbone that trains. If it lacks the files, it is sent them."""
        name = self.settings.backbone
        if self.settings.pretrained and is_published(name) and "local-dir:" not in name:
            return {}
        return super()._own_weights(classes)


class DeployedSite:
    """Answers the server's requests as the profile at this path allows."""

    def __init__(self, profile_path: str, scores_models: bool = False) -> None:
        self._profile_path, self._scores_models = profile_path, scores_models
        self._held: tuple[object, _DeployedRuntime] | None = None

    def respond(self, kind: str, content: RecordDict) -> RecordDict | Error:
        """The reply to one request, or an error that names none of the site's files."""
        try:
            request = unpack(REQUESTS[kind], content)
            profile, plan = read_profile(self._profile_path), Plan.from_json(request.plan)
            console = _to_console(Progress(profile.state), plan.settings)
            with listening(console), at_revision(plan.encoder.revision if plan.encoder else ""):
                if plan.evaluates or isinstance(request, EvaluationRequest):
                    from fedcausal_app.deployment.site.evaluation import respond_to_evaluation

                    return pack(respond_to_evaluation(request, _localise(plan, profile), profile))
                runtime = self._runtime(profile, plan, isinstance(request, RollCall))
                reply = respond(runtime, request)
                if isinstance(request, Delivery) and self._scores_models:
                    runtime.score_model()
            if isinstance(reply, RollCallReply):
                window = runtime.settings.window if profile.window else ""
                reply = reply.replace(sites=[_redacted(site, window) for site in reply.sites])
            return pack(reply)
        except Exception as error:
            self._held = None  # so that a mended folder or profile is read again
            return redacted_error(error)

    def _runtime(self, profile: SiteProfile, asked: Plan, is_fresh: bool) -> _DeployedRuntime:
        if is_fresh or not self._held or self._held[0] != (asked, profile):
            self._held = None  # frees the old run's memory first
            plan = _localise(asked, profile)
            data = _open_data(plan, profile)
            runtime = _DeployedRuntime(plan, data, profile.state, secret_in(profile.state))
            if runtime.holds_features and runtime.device.type == "cpu":
                forecast = EncodingForecast()
                forecast.add(plan, data)
                forecast.announce()
            self._held = (asked, profile), runtime
        return self._held[1]


def _open_data(plan: Plan, profile: SiteProfile) -> OneSite:
    """The site's images. Raises an error unless each has an agreed class."""
    site, trains = f"Site {profile.name!r}", profile.role == "train"
    if not plan.settings.classes:
        raise RefusalError(
            f"{site} has no agreed classes, and sends no names of its own. Add the line "
            "`classes: A,B` to the server's server.yaml, or give --set classes=A,B."
        )
    scales = tuple(Scale(*scale) for scale in plan.scales)
    listed = profile.as_listed(plan.settings)
    data = OneSite(profile.name, profile.data, trains, profile.domain, listed, scales)
    for agreed in filter(None, (profile.classes, plan.settings.classes)):
        if fault := unknown_labels(site, data.labels, agreed):
            raise fault
    # A test's scores leave as they are, in any privacy mode.
    data.targets = [
        name
        for name in data.targets
        if len(data.load(name, plan.preprocessing).splits[name].without_copies()) >= LEAST_IMAGES
        and not profile.requires_privacy
    ]
    if not (data.sources or data.targets):
        raise DeclinedError(f"{site} sends no scores of under {LEAST_IMAGES} images.")
    return data


def _to_console(progress: Progress, settings: Settings) -> EventSink:
    may_count = PrivacyPolicy.of(settings).reveals(StatusReply, "total")
    logged = time.monotonic()

    def show(event: Event) -> None:
        nonlocal logged
        if event["event"] != "job":
            level = logging.WARNING if event["event"] == "warning" else logging.INFO
            return _LOG.log(level, "%s", event["text"])
        progress.note(event, may_count)
        if time.monotonic() - logged > _SECONDS_BETWEEN_LINES:
            _LOG.info("%(text)s: %(done)d of %(total)d %(unit)s", event)
            logged = time.monotonic()
        return None

    return show


def _localise(plan: Plan, profile: SiteProfile) -> Plan:
    """The plan with the site's own hardware, and with no path that the server chose."""
    settings = profile.applied_to(plan.settings)
    if reason := profile.privacy_refusal(settings):
        raise DeclinedError(f"Site {profile.name!r} declines: {reason}.")
    backbone = _find_backbone(plan, profile)
    limits = [limit for limit in (profile.micro_batch, settings.micro_batch) if limit]
    local = {
        "data": profile.name,
        "out": "",
        "backbone": backbone,
        "device": profile.device,
        "precision": profile.precision or settings.precision,
        "threads": profile.threads or settings.threads,
        "micro_batch": min(limits, default=None),
    }
    encoder = plan.encoder and replace(plan.encoder, name=backbone)
    preprocessing = replace(plan.preprocessing, fit=settings.fit)
    settings = settings.model_copy(update=local)
    return replace(plan, settings=settings, preprocessing=preprocessing, encoder=encoder)


def _find_backbone(plan: Plan, profile: SiteProfile) -> str:
    """The name of the run's backbone at this site, which has its files or can download them."""
    if not is_published(name := plan.settings.backbone):
        return name
    if folder := find_folder(profile.encoders, plan.weights_sha256):
        return f"{name.partition(':')[0]}:local-dir:{folder}"
    faults = [fault_in(folder) for folder in profile.encoders]
    for folder, fault in zip(profile.encoders, faults, strict=True):
        _LOG.warning("%s %s.", folder, fault or f"does not hold {name}")
    try:
        if "local-dir:" not in name:
            if plan.encoder and plan.encoder.pretrained:
                find_network(name).files()
            return name
    except InputError as error:
        _LOG.warning("%s", error)
    hint = " Its log names a faulty one." if any(faults) else ""
    raise DeclinedError(
        f"Site {profile.name!r} has no folder with the weights of the run's backbone.{hint} "
        "Make one with `fedcausal deploy pack`, and list it under 'encoders' in its profile."
    )


def _redacted(site: SiteInfo, window: str) -> SiteInfo:
    """What a site says of itself, less all that its own log alone may have."""
    summary = (
        f"Site {site.name!r} skipped {counted(len(site.skipped), 'file')} and has "
        f"{counted(len(site.warnings), 'warning')} about its data. Its own log has them."
    )
    warnings = [summary] if site.skipped or site.warnings else []
    scale = site.scale and list(Scale(*site.scale).rounded())
    counts = {
        split: {name: count if count >= LEAST_IMAGES else 0 for name, count in by_class.items()}
        for split, by_class in site.counts.items()
    }
    return site.replace(
        skipped={}, warnings=warnings, notes=[], scale=scale, counts=counts, window=window
    )


def _without_small_classes(site: str, data: SiteData, settings: Settings) -> SiteData:
    """A source's images, less its small classes: a sum over a few images could give them away.

    Raises `DeclinedError` if a split, or a round of training, would have too few in all.
    """
    if settings.local_steps and settings.local_steps * settings.batch_size < LEAST_IMAGES:
        raise DeclinedError(
            f"Site {site!r} sends no update from under {LEAST_IMAGES} images. Raise 'batch-size'."
        )
    train = data.splits["train"]
    if train.is_multi_label:
        splits = data.splits | {"train": without_telling_examples(train, LEAST_IMAGES)}
        is_kept = sides_of(splits["train"].labels).any(axis=1)
    else:
        is_kept = np.bincount(train.labels, minlength=len(data.classes)) >= LEAST_IMAGES
        splits = {n: s.take(np.flatnonzero(is_kept[s.labels])) for n, s in data.splits.items()}
    if min(map(len, splits.values())) < LEAST_IMAGES:
        raise DeclinedError(
            f"Site {site!r} has too few images to send its own sums: it needs {LEAST_IMAGES} of a "
            f"class to train and {LEAST_IMAGES} to validate. Use secure aggregation."
        )
    if is_kept.all() and len(splits["train"]) == len(train):
        return data
    names = ", ".join(np.array(data.classes)[~is_kept])
    warning = (
        f"Without secure aggregation, classes with under {LEAST_IMAGES} training images take no "
        f"part: {names}."
    )
    if train.is_multi_label:
        warning = (
            "Without secure aggregation, sums could give away rare findings and rare combinations. "
            f"So {counted(len(train) - len(splits['train']), 'training image')} and these findings "
            f"take no part: {names or 'none'}."
        )
    return replace(data, splits=splits, warnings=[*data.warnings, warning])


def _end(address: str) -> None:
    shutil.rmtree(Path(address).parent, ignore_errors=True)
    os._exit(0)


def _watch(node: int, note: Path, address: str) -> None:
    """End this process, even in the middle of a round, once its node or its run is gone."""
    with suppress(psutil.Error, InputError):
        process = psutil.Process(node)
        while process.status() != psutil.STATUS_ZOMBIE and read_json(note)["address"] == address:
            time.sleep(0.5)
    _end(address)


def main() -> None:
    """Answer requests on the inherited socket until the run or the node ends, or none comes."""
    profile, note, descriptor, node = sys.argv[1:]
    os.umask(0o077)  # for private state and cached images
    listener = socket.socket(fileno=int(descriptor))
    address = listener.getsockname()
    threading.Thread(target=_watch, args=(int(node), Path(note), address), daemon=True).start()

    site = DeployedSite(profile, scores_models=True)
    listener.settimeout(_IDLE_SECONDS)
    with suppress(TimeoutError):
        while True:
            with (
                Connection(listener.accept()[0].detach()) as connection,
                suppress(EOFError, ConnectionError),  # Flower ended the message's process
            ):
                kind, content = receive(connection)
                assert isinstance(content, RecordDict)
                send(connection, kind, site.respond(kind, content))
    _end(address)


if __name__ == "__main__":
    main()
