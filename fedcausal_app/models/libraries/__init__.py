"""The libraries that published networks come from. Each is imported only when it is named."""

import pkgutil

from fedcausal_app.errors import unknown
from fedcausal_app.models import BACKBONES, small
from fedcausal_app.models.libraries.base import Network

_LIBRARIES = {
    "hf": "from_transformers:TransformersNetwork",
    "open_clip": "from_open_clip:OpenClipNetwork",
    "timm": "from_timm:TimmNetwork",
    "torchvision": "from_torchvision:TorchvisionNetwork",
}


def find_network(name: str) -> Network:
    """The network called `library:model`. Nothing is downloaded or built yet."""
    library, _, model = name.partition(":")
    if library not in _LIBRARIES or not model:
        import timm

        known = [*small.NETWORKS, *(f"timm:{known}" for known in timm.list_models())]
        raise unknown("backbone", name, known, f"Choose from: {', '.join(BACKBONES)}.")
    network: Network = pkgutil.resolve_name(f"{__name__}.{_LIBRARIES[library]}")(name)
    return network
