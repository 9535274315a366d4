"""Write a federation's files, and add and revoke its sites."""

import json
import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any, get_args

import tomli_w
import yaml
from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fedcausal_app.common.names import name_key
from fedcausal_app.deployment import keys
from fedcausal_app.deployment.server_folder import (
    ServerConfig,
    ServerFolder,
    join_address,
    nginx_config,
)
from fedcausal_app.deployment.site.profile import Accept, check_site_name
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.stored.files import FORMAT, atomic

_START = '#!/bin/sh\nexec fedcausal deploy {} "$(dirname "$0")"\n'

_PROFILE = """\
# This site's own choices, which no run can override. Relative paths start at this folder.
format: {format}
name: {name}
data: images  # a <class>/<image> folder, or a label file
{classes}  # as the federation has agreed on them
# labels: {{B: benign, M: malignant}}  # this site's own words for them
accept: {accept}  # installed, approved (see `fedcausal site pending`) or any
role: train  # or evaluate, which never trains
device: auto
# threads: 4
# micro-batch: 8  # most images in memory at once
# encoders: [/models/dinov2]  # folders from `fedcausal deploy pack`, matched by hash
# require: [secure-aggregation, dp]  # refuse a run without them
server: {server}
"""

_README = """\
# This federation

1. Keep `ca/` offline: it is needed only by `fedcausal deploy renew`.
2. On {host}, with nginx installed and port {port} open, run `server/start.sh`.
3. Give each site its own folder of `sites/`, and no other. There, set `data` in `site.yaml`, and
   `labels` if the site has its own words for the classes. Run
   `fedcausal doctor --site .`, and then `./start.sh`.
4. On the server, as the same user, run `fedcausal run --engine THIS_FOLDER --out runs/first`.

Flower's own commands reach it with `FLWR_HOME=server/flwr` and the connection `fedcausal`.
"""


def initialise(out: Path, sites: Sequence[str], accept: str = "installed", **settings: Any) -> None:
    """Write a new federation to `out`: its authority, the server's folder and each site's.

    `accept` goes into the sites' profiles, and `settings` are the keys of `ServerConfig`.
    """
    _check_accept(accept)
    given = {key: value for key, value in settings.items() if value is not None}
    config = ServerConfig.parse(given)
    if "listen" not in given:
        config = config.model_copy(update={"listen": _listen_for(config.host)})
    if not sites:
        raise InputError("Name the sites, as in --sites a,b,c.")
    for index, name in enumerate(sites):
        _check_new(name, sites[:index])
    if os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty, and may hold keys in use. Give a new --out.")

    out.parent.mkdir(parents=True, exist_ok=True)
    # Written beside `out` and then moved, so that a failure leaves nothing half made.
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".deploy-") as scratch:
        folder = Path(scratch)
        authority_key = keys.new_key()
        authority = keys.pem(keys.authority_certificate(authority_key))
        _write(folder / "ca" / "ca.key", keys.pem(authority_key))
        _write(folder / "ca" / "ca.crt", authority)
        server = ServerFolder(folder / "server", config)
        content = {"format": FORMAT, **config.model_dump(mode="json", by_alias=True)}
        _write(server.path / "server.yaml", yaml.safe_dump(content, sort_keys=False))
        _write(server.path / "ca.crt", authority)
        _write(server.path / "start.sh", _START.format("server"), 0o700)
        write_configs(server, out.absolute() / "server")
        renew(folder)
        for name in sites:
            _write_site(server, folder / "sites" / name, name, None, accept)
        _write(folder / "README.md", _README.format(host=config.host, port=config.port))
        if out.exists():
            for entry in folder.iterdir():
                entry.rename(out / entry.name)
        else:
            folder.rename(out)


def renew(folder: Path) -> None:
    """Give the server a new key and certificate, for the host in `server.yaml`."""
    server = ServerFolder.find(folder)
    try:
        signer = load_pem_private_key((folder / "ca" / "ca.key").read_bytes(), None)
        authority = x509.load_pem_x509_certificate((server.path / "ca.crt").read_bytes())
        if not isinstance(signer, keys.PrivateKey) or signer.public_key() != authority.public_key():
            raise ValueError("it is the key of another authority")
    except (OSError, ValueError):
        text = f"{folder / 'ca'} must hold this federation's ca.key. Put it back."
        raise InputError(text) from None
    key = keys.new_key()
    certificate = keys.server_certificate(key, server.config.host, authority, signer)
    _write(server.path / "server.key", keys.pem(key))
    _write(server.path / "server.crt", keys.pem(certificate))


def add_site(folder: Path, name: str, public_key: Path | None, accept: str = "installed") -> Path:
    """Register a site, and return the folder to give it.

    With `public_key` the site keeps its own private key, and the folder holds no secret.
    """
    server = ServerFolder.find(folder)
    _check_accept(accept)
    _check_new(name, list(server.public_keys))
    bundle = server.path.parent / "sites" / name
    if os.path.lexists(bundle):
        raise InputError(f"{bundle} is left from an earlier site of that name. Move it away.")
    given = keys.openssh(keys.read_public_key(public_key)) if public_key else None
    for path in server.path.glob("*/*.pub*"):
        if path.read_bytes() == given:
            raise InputError(f"That key is already known, as {path}. Make a new one.")
    _write_site(server, bundle, name, given, accept)
    return bundle


def revoke_site(folder: Path, name: str) -> None:
    """Move a site's public key to `revoked/`, so that the server refuses it from now on."""
    server = ServerFolder.find(folder)
    if name not in server.public_keys:
        raise unknown("site", name, server.public_keys)
    revoked = server.path / "revoked"
    revoked.mkdir(mode=0o700, exist_ok=True)
    server.public_keys[name].rename(revoked / f"{name}.pub.{len(list(revoked.iterdir()))}")


def make_key(path: Path) -> Path:
    """Write a site's own key, and return the path of its public half."""
    public = path.with_name(f"{path.name}.pub")
    for file in (path, public):
        if os.path.lexists(file):
            raise InputError(f"{file} exists, and may be in use. Give another --out.")
    _write(public, _write_new_key(path))
    return public


def _write_new_key(path: Path) -> bytes:
    """Write a new private key for a site, and return the content of its public key's file."""
    key = keys.new_key()
    _write(path, keys.openssh(key))
    return keys.openssh(key.public_key())


def _listen_for(host: str) -> str:
    try:
        address = ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        return "0.0.0.0"
    if address.is_loopback:
        return str(address)
    return "::" if address.version == 6 else "0.0.0.0"


def _check_accept(accept: str) -> None:
    if accept not in (valid := get_args(Accept)):
        raise unknown("value of --accept", accept, valid)


def _check_new(name: str, others: Sequence[str]) -> None:
    try:
        check_site_name(name)
    except InputError as error:
        raise InputError(f"{error}.") from None
    if name_key(name) in map(name_key, others):
        raise InputError(f"There is a site called {name!r} already. Give another name.")


def write_configs(server: ServerFolder, place: Path) -> None:
    """Write the configs of nginx and Flower, for a server folder at the absolute path `place`."""
    revoked = _fingerprints(server.path.glob("revoked/*"))
    put_back = _fingerprints(server.public_keys.values())
    _write(server.path / "nginx.conf", nginx_config(server.config, revoked - put_back))
    connection = {"address": server.control_address, "root-certificates": str(place / "ca.crt")}
    flower = {"superlink": {"default": "fedcausal", "fedcausal": connection}}
    _write(server.path / "flwr" / "config.toml", tomli_w.dumps(flower))


def _fingerprints(key_files: Iterable[Path]) -> set[str]:
    fingerprints = set()
    for path in key_files:
        with suppress(InputError, OSError):
            fingerprints.add(keys.fingerprint(keys.read_public_key(path)))
    return fingerprints


def _write_site(
    server: ServerFolder, bundle: Path, name: str, public: bytes | None, accept: str
) -> None:
    public = public or _write_new_key(bundle / "site.key")
    address = join_address(server.config.host, server.config.port)
    values = {"format": FORMAT, "name": json.dumps(name), "server": json.dumps(address)}
    names = json.dumps(server.config.classes, ensure_ascii=False)
    classes = f"classes: {names}" if server.config.classes else "# classes: [A, B]"
    _write(bundle / "site.yaml", _PROFILE.format(**values, classes=classes, accept=accept))
    _write(bundle / "ca.crt", (server.path / "ca.crt").read_bytes())
    _write(bundle / "start.sh", _START.format("site"), 0o700)
    _write(server.path / "sites" / f"{name}.pub", public)


def _write(path: Path, content: bytes | str, mode: int = 0o600) -> None:
    with atomic(path) as scratch:
        scratch.chmod(mode)
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)
