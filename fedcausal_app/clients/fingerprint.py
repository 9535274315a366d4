"""How a run notices that a site's images have changed."""

import hmac
import json
import secrets
from pathlib import Path

from filelock import FileLock

from fedcausal_app.datasets import SiteData
from fedcausal_app.storage import atomic, make_private_folder


def fingerprint(data: SiteData, key: bytes) -> str:
    """A keyed hash of the images and labels. With a secret `key`, it shows only a change."""
    digest = hmac.new(key, json.dumps(data.classes).encode(), "sha256")
    for split in data.splits.values():
        digest.update(split.labels.tobytes())
        for chunk in split.chunks(256):
            digest.update(chunk.data)
    return digest.hexdigest()


def secret_in(folder: Path) -> bytes:
    """The site's secret key for `fingerprint`, which is made on first use."""
    path = folder / "secret"
    make_private_folder(folder)
    with FileLock(folder / ".secret.lock"):
        if not path.exists():
            with atomic(path) as scratch:
                scratch.write_bytes(secrets.token_bytes(32))
    return path.read_bytes()
