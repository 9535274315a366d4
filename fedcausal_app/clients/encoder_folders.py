"""The folders of pretrained weights that a site's profile lists. It imports no torch."""

import re
from collections.abc import Iterable
from pathlib import Path

from fedcausal_app.stored.files import file_sha256_once, json_sha256, visible_files


def find_folder(folders: Iterable[Path], weights_sha256: str) -> Path | None:
    """The first folder whose weights have this hash, as `Network.identify` gives it."""
    for folder in folders:
        hashes = [file_sha256_once(path) for path in visible_files(folder, "*.safetensors")]
        if hashes and json_sha256(hashes) == weights_sha256:
            return folder
    return None


def fault_in(folder: Path) -> str | None:
    """Why no run's backbone is likely to match the folder, or could be built from it."""
    names = [path.name for path in visible_files(folder, "*.safetensors")]
    models = {re.sub(r"-\d+-of-\d+", "", name) for name in names}  # shards count as one
    if not models:
        fault = "has no .safetensors file"
    elif len(models) > 1:
        fault = f"has {len(models)} weight files ({', '.join(names)}), where a backbone has one"
    elif not visible_files(folder, "*config.json"):
        fault = "has weights but no config"
    else:
        return None
    return f"{fault}. Make it again with `fedcausal deploy pack`"
