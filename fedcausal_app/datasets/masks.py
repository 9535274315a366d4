"""Tell segmentation masks from the images that they lie beside."""

import re
from collections.abc import Sequence
from pathlib import Path

_MASK = r"(?:masks?|segmentations?|seg|gt|ground[ _-]?truth|superpixels|annotations?|labels?)"
_IMAGE = r"(?:images?|img)"
_MASK_WORD, _IMAGE_WORD = (
    re.compile(rf"[ _.-]{word}(?:[ _.-]?\d{{1,2}})?$|^{word}[ _.-]|[ _.-]{word}(?=[ _.-])")
    for word in (_MASK, _IMAGE)
)


def is_mask_folder(name: str) -> bool:
    """Whether a folder's name says that it holds masks."""
    return bool(re.fullmatch(_MASK, name.lower()))


def find_masks(images: Sequence[Path]) -> dict[Path, Path]:
    """Each mask, with its image: `x_mask.png` or `masks/x.png` beside `x.png`.

    A name alone is not enough, since people also photograph face masks.
    """
    suspects = []
    for image in images:
        stem = image.stem.lower()
        plain = _MASK_WORD.sub("", stem, count=1)
        if plain != stem:
            suspects.append((image, image.parent, plain))
        if is_mask_folder(image.parent.name):
            suspects.append((image, image.parent.parent, plain))
    if not suspects:
        return {}
    originals = {}
    for image in images:
        stem = image.stem.lower()
        for key in (stem, _IMAGE_WORD.sub("", stem, count=1)):
            originals[image.parent, key] = image
    found = ((mask, originals.get((folder, stem))) for mask, folder, stem in suspects)
    return {mask: image for mask, image in found if image}
