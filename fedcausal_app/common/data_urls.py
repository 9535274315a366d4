"""Links that hold their file, so that a page needs to load nothing."""

import base64
import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def data_url(media_type: str, content: bytes) -> str:
    """A link that holds the file itself."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def picture_url(pixels: NDArray[np.uint8], largest: int | None = None) -> str:
    """Pixels as (3, height, width): exact, or as a small JPEG with this `largest` side."""
    image, file = Image.fromarray(pixels.transpose(1, 2, 0)), io.BytesIO()
    if largest is None:
        image.save(file, "PNG")
        return data_url("image/png", file.getvalue())
    image.thumbnail((largest, largest))
    image.save(file, "JPEG", quality=90, subsampling=0)
    return data_url("image/jpeg", file.getvalue())
