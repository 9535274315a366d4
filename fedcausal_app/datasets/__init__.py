"""Images, and how they are dealt to sites. Nothing here knows of methods or of Flower."""

from pathlib import Path

from fedcausal_app.datasets.colored import ColoredData
from fedcausal_app.datasets.folders import FolderData
from fedcausal_app.datasets.types import FederatedData, SiteData, Split
from fedcausal_app.errors import InputError, nearest
from fedcausal_app.settings import Settings
from fedcausal_app.settings.files import read_shipped, shipped

__all__ = ["FederatedData", "SiteData", "Split", "open_data"]


def open_data(settings: Settings) -> FederatedData:
    """Find the data and name its sites. No image is decoded yet."""
    if settings.data in shipped("card"):
        return ColoredData(read_shipped("card", settings.data), settings)
    root = Path(settings.data)
    if not root.exists():
        guess = nearest(root.name, shipped("card"))
        raise InputError(
            f"There is no folder {root}. "
            + (f"Did you mean the card {guess!r}? " if guess else "")
            + f"Give a <domain>/<class>/<image> folder, or one of: {', '.join(shipped('card'))}."
        )
    return FolderData(root, settings)
