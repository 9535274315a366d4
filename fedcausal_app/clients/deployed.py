"""A site on its own machine. Its profile says what it reads, and its errors stay with it."""

import logging
from dataclasses import replace

from flwr.app import Error, RecordDict

from fedcausal_app.arrays import Arrays
from fedcausal_app.clients.encoding_time import EncodingForecast
from fedcausal_app.clients.fingerprint import secret_in
from fedcausal_app.clients.handlers import respond
from fedcausal_app.clients.profile import SiteProfile, read_profile
from fedcausal_app.clients.runtime import SiteRuntime
from fedcausal_app.datasets.one_site import OneSite
from fedcausal_app.errors import InputError, RefusalError
from fedcausal_app.models import is_published
from fedcausal_app.models.libraries import find_network
from fedcausal_app.names import name_key
from fedcausal_app.plan import Plan
from fedcausal_app.protocol.failures import pack_error
from fedcausal_app.protocol.packing import pack, unpack
from fedcausal_app.protocol.replies import RollCallReply, SiteInfo
from fedcausal_app.protocol.requests import REQUESTS, RollCall
from fedcausal_app.settings import Settings

_LOG = logging.getLogger("flwr")


class _DeployedRuntime(SiteRuntime):
    least_images = 5

    def _own_weights(self, classes: list[str]) -> Arrays:
        """A site downloads no backbone that trains. If it lacks the files, it is sent them."""
        name = self.settings.backbone
        if self.settings.pretrained and is_published(name) and "local-dir:" not in name:
            return {}
        return super()._own_weights(classes)


class DeployedSite:
    """Answers the server's requests as the profile at this path allows."""

    def __init__(self, profile_path: str) -> None:
        self._profile_path = profile_path
        self._held: tuple[object, SiteRuntime] | None = None

    def respond(self, kind: str, content: RecordDict) -> RecordDict | Error:
        """The reply to one request, or an error that names none of the site's files."""
        try:
            request = unpack(REQUESTS[kind], content)
            reply = respond(self._runtime(request.plan, isinstance(request, RollCall)), request)
            if isinstance(reply, RollCallReply):
                reply = reply.replace(sites=list(map(_without_file_names, reply.sites)))
            return pack(reply)
        except Exception as error:
            self._held = None  # so that a mended folder or profile is read again
            return discreet(error)

    def _runtime(self, text: str, is_fresh: bool) -> SiteRuntime:
        profile = read_profile(self._profile_path)
        if is_fresh or not self._held or self._held[0] != (text, profile):
            self._held = None  # frees the old run's memory first
            plan = localise(Plan.from_json(text), profile)
            trains = profile.role == "train"
            data = OneSite(profile.name, profile.data, trains, profile.domain, plan.settings)
            runtime = _DeployedRuntime(plan, data, profile.state, secret_in(profile.state))
            if runtime.holds_features and runtime.device.type == "cpu":
                forecast = EncodingForecast()
                forecast.add(plan, data)
                forecast.announce()
            self._held = (text, profile), runtime
        return self._held[1]


def localise(plan: Plan, profile: SiteProfile) -> Plan:
    """The plan with the site's own hardware, and with no path that the server chose."""
    settings = profile.applied_to(plan.settings)
    _check_privacy(settings, profile)
    backbone = _find_backbone(settings.backbone, plan.weights_sha256, profile)
    limits = [limit for limit in (profile.micro_batch, settings.micro_batch) if limit]
    own = {
        "data": profile.name,
        "out": "",
        "backbone": backbone,
        "device": profile.device,
        "precision": profile.precision or settings.precision,
        "threads": profile.threads or settings.threads,
        "micro_batch": min(limits, default=None),
    }
    encoder = plan.encoder and replace(plan.encoder, name=backbone)
    preprocessing = replace(plan.preprocessing, fit=settings.fitting)
    settings = settings.model_copy(update=own)
    return replace(plan, settings=settings, preprocessing=preprocessing, encoder=encoder)


def _check_privacy(settings: Settings, profile: SiteProfile) -> None:
    site, dp, most = f"Site {profile.name!r}", settings.dp, profile.max_epsilon
    targets = set(map(name_key, settings.target))
    is_held_out = profile.role == "train" and name_key(profile.name) in targets
    if is_held_out and (profile.require or most):
        raise RefusalError(f"{site} requires privacy, which a target's scores do not have.")
    if "secure-aggregation" in profile.require and not settings.secure_aggregation:
        raise RefusalError(f"{site} requires secure aggregation. Set secure-aggregation=true.")
    if (not dp and ("dp" in profile.require or most)) or (dp and most and dp.epsilon > most):
        limit = f" to {most:g} or less" if most else ""
        raise RefusalError(f"{site} requires differential privacy. Set 'dp.epsilon'{limit}.")


def _find_backbone(name: str, weights_sha256: str, profile: SiteProfile) -> str:
    if not is_published(name):
        return name
    for folder in profile.encoders:
        local = f"{name.partition(':')[0]}:local-dir:{folder}"
        if find_network(local).identify()[0] == weights_sha256:
            return local
    if "local-dir:" in name:
        raise RefusalError(
            f"Site {profile.name!r} has no folder with the weights of the run's backbone. "
            "Copy the server's there, and list it under 'encoders' in the site's profile."
        )
    return name


def _without_file_names(site: SiteInfo) -> SiteInfo:
    for path, why in site.skipped.items():
        _LOG.warning("Skipped %s (%s)", path, why)
    for text in site.warnings:
        _LOG.warning("%s", text)
    for text in site.notes:
        _LOG.info("%s", text)
    summary = (
        f"Site {site.name!r} skipped {len(site.skipped)} file(s) and has {len(site.warnings)} "
        "warning(s) about its data. Its own log has them."
    )
    warnings = [summary] if site.skipped or site.warnings else []
    return site.replace(skipped={}, warnings=warnings, notes=[])


def discreet(error: Exception) -> Error:
    """Log the error here, and give the server only its kind. Its text may name a patient."""
    packed = pack_error(error)
    _LOG.error("%s", packed.reason)
    if isinstance(error, RefusalError):
        return packed
    if isinstance(error, InputError):
        text = "Its data or profile has a fault: see its log, or run `fedcausal doctor` there."
        return Error(packed.code, text)
    return Error(packed.code, f"{type(error).__name__}. Its own log has the details.")
