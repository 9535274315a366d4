"""`fedcausal doctor`: checks of this machine, each with the fix if it fails."""

import os
import platform
import shutil
import ssl
import stat
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import partial
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path
from typing import NamedTuple

import httpx
from packaging.requirements import Requirement

from fedcausal_app._flower.control import MAX_REQUEST_AGE, MIN_REQUEST_AGE
from fedcausal_app.common.hardware import choose_device, choose_precision, gpu_fault
from fedcausal_app.common.names import counted
from fedcausal_app.datasets import read_collection
from fedcausal_app.datasets.checks.classes import unknown_labels
from fedcausal_app.datasets.inspection import Inspection
from fedcausal_app.datasets.records import Collection
from fedcausal_app.datasets.splits.sites import read_site
from fedcausal_app.deployment import keys
from fedcausal_app.deployment.connection import find_connection
from fedcausal_app.deployment.control import controlling
from fedcausal_app.deployment.server_folder import ServerFolder, find_nginx
from fedcausal_app.deployment.site.profile import SiteProfile, fault_in, profile_path, read_profile
from fedcausal_app.errors import InputError, RunError, describe_os_error, one_line
from fedcausal_app.models.frozen import describe_encoder
from fedcausal_app.models.libraries import find_network
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.settings import Settings
from fedcausal_app.settings.layers import absolute_backbone
from fedcausal_app.stored.files import cache_folder, user_path

_Check = tuple[str, Callable[[], str]]
_LEAST_DAYS = 30
_PROTOBUF = {"content-type": "application/protobuf"}


class Check(NamedTuple):
    """The outcome of one check. `text` says what was found, or how to fix it."""

    topic: str
    is_ok: bool
    text: str


def examine(
    site: str | None, engine: str | None, data: str | None, backbone: str | None
) -> Iterator[Check]:
    """Check this machine and each argument that is given, and yield each outcome."""
    profile = read_profile(profile_path(site)) if site else None
    checks: list[_Check] = [
        ("versions", _versions),
        ("device", partial(_device, profile.device if profile else "auto")),
        ("cache", partial(_free_space, cache_folder(), "Set FEDCAUSAL_CACHE to another folder.")),
    ]
    if data:
        checks.append(("data", partial(_data, data)))
    if backbone:
        checks.append(("weights", partial(_weights, absolute_backbone(backbone))))
    if profile:
        checks += _site_checks(profile)
    if engine:
        checks += _server_checks(engine)
    for topic, check in checks:
        try:
            yield Check(topic, True, check())
        except (InputError, RunError) as error:
            yield Check(topic, False, str(error))
        except OSError as error:
            yield Check(topic, False, describe_os_error(error))


def _site_checks(profile: SiteProfile) -> Iterator[_Check]:
    yield "data", partial(_site_data, profile)
    yield "accept", lambda: profile.accept
    yield "state", partial(_free_space, profile.state, "Change 'state' in the profile.")
    for folder in profile.encoders:
        yield "weights", partial(_local_weights, folder)
    yield "key", partial(_site_key, profile.key)
    yield "certificate", partial(_certificate, profile.certificate, "Ask for a new bundle.")
    yield "server", partial(_reach, profile)


def _server_checks(engine: str) -> Iterator[_Check]:
    if user_path(engine).is_dir():
        folder = ServerFolder.find(engine).path
        yield "nginx", find_nginx
        yield "key", partial(_is_private, folder / "server.key")
        fix = "Run `fedcausal deploy renew`, and start the server again."
        yield "certificate", partial(_certificate, folder / "server.crt", fix)
    yield "sites", partial(_sites, engine)


def _versions() -> str:
    try:
        for needed in map(Requirement, requires("fedcausal") or ()):
            if not needed.marker and not needed.specifier.contains(
                version(needed.name), prereleases=True
            ):
                raise InputError(
                    f"{needed.name} is {version(needed.name)}. Run: pip install '{needed}'"
                )
    except PackageNotFoundError as error:
        raise InputError(f"{error.name} is not installed. Install fedcausal again.") from None
    installed = ", ".join(f"{name} {version(name)}" for name in ("fedcausal", "flwr", "torch"))
    return f"Python {platform.python_version()}, {installed}"


def _device(name: str) -> str:
    device = choose_device(name)
    if name == "auto" and (fault := gpu_fault()):
        raise InputError(f"{fault} Or set 'device' to 'cpu'.")
    return f"{device}, in {choose_precision('auto', device)}"


def _free_space(folder: Path, fix: str) -> str:
    existing = next(filter(Path.exists, [folder, *folder.absolute().parents]))
    free = shutil.disk_usage(existing).free / 1e9
    if not (existing.is_dir() and os.access(existing, os.W_OK)) or free < 1:
        raise InputError(f"{folder} cannot be written, or has under 1 GB free. {fix}")
    return f"{folder}, {free:.0f} GB free"


def _site_data(profile: SiteProfile) -> str:
    settings = profile.as_listed(Settings.from_flat({}))
    collection = read_site(profile.name, profile.data, settings)
    labels = (name for record in collection.records for name in record.classes)
    if profile.classes and (fault := unknown_labels(str(profile.data), labels, profile.classes)):
        raise InputError(f"{fault} In the profile, that is `labels: {{WORD: CLASS}}`.")
    return _summary(collection, settings)


def _data(data: str) -> str:
    settings = resolve({"data": data})
    return _summary(read_collection(settings), settings)


def _summary(collection: Collection, settings: Settings) -> str:
    summary = Inspection(collection, settings).summary()
    domains = summary["domains"].values()
    if not (images := sum(sum(counts.values()) for counts in domains)):
        raise InputError("No image can be read. `fedcausal inspect` says why.")
    classes = len({name for counts in domains for name in counts})
    counts = f"{counted(images, 'image')} of {counted(classes, 'class', 'classes')}, "
    counts += f"{counted(len(summary['skipped']), 'file')} skipped"
    return " ".join([f"{counts}.", *summary["warnings"]]) if summary["warnings"] else counts


def _weights(backbone: str) -> str:
    return f"{backbone}, hash {describe_encoder(backbone, None, True).weights_sha256[:12]}"


def _local_weights(folder: Path) -> str:
    if folder.is_dir() and (fault := fault_in(folder)):
        raise InputError(f"{folder} {fault}.")
    return f"{folder}, hash {find_network(f'timm:local-dir:{folder}').identify()[0][:12]}"


def _is_private(path: Path) -> str:
    if stat.S_IMODE(path.stat().st_mode) & 0o077:
        raise InputError(f"Other users can read {path}. Set its mode to 600.")
    return f"{path}, which only its owner can read"


def _site_key(path: Path) -> str:
    keys.read_private_key(path)
    return _is_private(path)


def _certificate(path: Path, fix: str) -> str:
    if (days := keys.days_left(path)) < _LEAST_DAYS:
        raise InputError(f"{path} has {max(days, 0)} days left. {fix}")
    return f"{path}, {days} days left"


def _reach(profile: SiteProfile) -> str:
    """Check the server from a site, with empty requests that change nothing."""
    if not profile.server:
        raise InputError("The profile names no server. Add a line `server: HOST:PORT`.")
    keys.days_left(profile.certificate)
    trust = ssl.create_default_context(cafile=profile.certificate)
    try:
        with httpx.Client(base_url=f"https://{profile.server}", verify=trust, timeout=10) as client:
            control = client.post("/v1/control/list-nodes", headers=_PROTOBUF)
            fleet = client.post("/v1/fleet/pull-messages", headers=_PROTOBUF)
    except (httpx.TransportError, httpx.InvalidURL) as error:
        is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
        fix = "'certificate' and 'server' in the profile" if is_untrusted else "server and firewall"
        raise InputError(
            f"Cannot reach {profile.server} ({one_line(error)}). Check the {fix}."
        ) from None
    if control.is_success:
        raise InputError(
            f"{profile.server} lets anyone submit code to this site. Do not connect until its "
            "operator has put it behind the proxy of `fedcausal deploy server`."
        )
    if fleet.is_server_error:
        raise InputError(f"The proxy at {profile.server} has no SuperLink. Tell its operator.")
    if date := fleet.headers.get("date"):
        lag = (parsedate_to_datetime(date) - datetime.now(UTC)).total_seconds()
        if not MIN_REQUEST_AGE - 1 < lag < MAX_REQUEST_AGE:  # the header has whole seconds
            raise InputError(f"This clock is {abs(lag):.0f} s off the server's. Set both by NTP.")
    return f"{profile.server} is trusted, and keeps its control routes closed"


def _sites(engine: str) -> str:
    with controlling(find_connection(engine)) as control:
        nodes = {node.name or str(node.node_id): node.status for node in control.nodes()}
    if offline := sorted(name for name, status in nodes.items() if status != "online"):
        raise InputError(
            f"Not connected: {', '.join(offline)}. Start `fedcausal deploy site` there, and see "
            "`fedcausal doctor --site`."
        )
    if not nodes:
        raise InputError("No site is registered. Run `fedcausal deploy add`.")
    return f"{', '.join(sorted(nodes))} connected"
