"""Pack an encoder into one folder, for sites that cannot download it."""

import os
import tempfile
from pathlib import Path

import numpy as np

from fedcausal_app.errors import InputError, RunError
from fedcausal_app.models import PACKED, is_published, names_of
from fedcausal_app.models.frozen import describe_encoder
from fedcausal_app.models.libraries import find_network
from fedcausal_app.stored.files import write_json


def pack_encoder(name: str, out: Path) -> str:
    """Write all files of the backbone `name` to `out`, and return its name from there."""
    if not is_published(name):
        raise InputError(f"{name} has no pretrained weights to pack. Name a library's backbone.")
    if os.path.lexists(out):
        raise InputError(f"{out} exists. Give a new --out.")
    network, library = find_network(name), name.partition(":")[0]
    out.parent.mkdir(parents=True, exist_ok=True)
    # Written beside `out` and then moved, so that a failure leaves nothing half made.
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".pack-") as scratch:
        folder = Path(scratch, "encoder").absolute()
        folder.mkdir()
        with network.downloading():
            network.pack(folder)
        write_json(folder / PACKED, {"name": names_of(name)[-1]})
        (folder / PACKED).chmod(0o644)  # like the public weights, which a service's user reads
        _check_same(name, f"{library}:local-dir:{folder}")
        folder.rename(out)
    return f"{library}:local-dir:{out.absolute()}"


def _check_same(name: str, packed: str) -> None:
    original, copy = (describe_encoder(backbone, None, True) for backbone in (name, packed))
    is_same = (original.weights_sha256, original.width) == (copy.weights_sha256, copy.width)
    if not (is_same and np.allclose(original.probe, copy.probe, atol=1e-4)):
        raise RunError(f"A packed copy of {name} computes other features. Nothing was written.")
    if find_network(name).has_text:
        texts = ["a photo of a cell."]
        tokens, packed_tokens = (
            find_network(backbone).build_text(False).tokenize(texts) for backbone in (name, packed)
        )
        if not np.array_equal(tokens, packed_tokens):
            raise RunError(f"A packed copy of {name} reads other words. Nothing was written.")
