"""The libraries that published networks come from. Each is imported only when it is named."""

import pkgutil
from functools import cache
from importlib import metadata

from fedcausal_app.common.field_encoders import SHORT_NAMES
from fedcausal_app.errors import unknown
from fedcausal_app.models import BACKBONES, small
from fedcausal_app.models.libraries.base import Network

# prefix: (the packages that compute its features, its class)
_LIBRARIES = {
    "hf": (["transformers"], "from_transformers:TransformersNetwork"),
    "open_clip": (["open_clip_torch", "timm"], "from_open_clip:OpenClipNetwork"),
    "timm": (["timm"], "from_timm:TimmNetwork"),
    "torchvision": (["torchvision"], "from_torchvision:TorchvisionNetwork"),
}
version = cache(metadata.version)  # each call would parse the package's metadata again


def software_behind(name: str) -> list[str]:
    """The versions that can change what a network computes from the same weights."""
    prefix = name.partition(":")[0]
    packages = _LIBRARIES[prefix][0] if prefix in _LIBRARIES else []
    return [version(package) for package in ["torch", *packages]]


def find_network(name: str, *, image_tower_only: bool = False) -> Network:
    """The network called `library:model`. Nothing is downloaded or built yet.

    With `image_tower_only`, an `hf:` model has neither its text tower nor CLIP's projection.
    """
    library, _, model = name.partition(":")
    if library not in _LIBRARIES or not model:
        import timm

        known = [*small.NETWORKS, *SHORT_NAMES, *(f"timm:{known}" for known in timm.list_models())]
        raise unknown("backbone", name, known, f"Choose from: {', '.join(BACKBONES)}.")
    kind: type[Network] = pkgutil.resolve_name(f"{__name__}.{_LIBRARIES[library][1]}")
    return kind(name, image_tower_only)
