"""How a run notices that a site's images have changed."""

import hmac
import json

from fedcausal_app.datasets import SiteData


def fingerprint(data: SiteData, key: bytes) -> str:
    """A keyed hash of the images and labels. With a secret `key`, it shows only a change."""
    digest = hmac.new(key, json.dumps(data.classes).encode(), "sha256")
    for split in data.splits.values():
        digest.update(split.labels.tobytes())
        for chunk in split.chunks(256):
            digest.update(chunk.data)
    return digest.hexdigest()
