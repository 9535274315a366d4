"""All the images of a case, as an encoder takes them. They are read as they are needed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.common.windows import Scale
from fedcausal_app.datasets.images.feature_files import encoder_of, feature_batches, is_feature_file
from fedcausal_app.datasets.images.picture import Part
from fedcausal_app.datasets.images.reader import Reader, decoding
from fedcausal_app.datasets.images.resize import to_pixels
from fedcausal_app.datasets.images.stacks import start_of
from fedcausal_app.datasets.records import Case
from fedcausal_app.datasets.types import Pixels
from fedcausal_app.errors import InputError


@dataclass(frozen=True)
class CaseImages:
    """A case, with the way in which its site reads images."""

    case: Case
    reader: Reader
    scale: Scale | None  # of the site's deep images
    content: str = ""  # its `content_hash`

    def encoder(self) -> str:
        """The name that `encoder_of` gives its feature files. Empty if it has images."""
        names = set()
        for path in self.case.files:
            with decoding(path):
                names.add(encoder_of(path) if is_feature_file(start_of(path)) else "")
        if len(names) > 1:
            raise InputError(f"{self.case} mixes features with images, or with others'. Part them.")
        return names.pop()

    def pixels(self, part: Part, preprocessing: Preprocessing) -> Pixels:
        """One image. A tile is not cropped, since its edges are tissue that no other shows."""
        image = self.reader.render(part.load(), self.scale)[0]
        return to_pixels(image, replace(preprocessing, crop=1.0) if part.cell else preprocessing)

    def batches(
        self, preprocessing: Preprocessing, size: int, start: int = 0
    ) -> Iterator[NDArray[Any]]:
        """Its images' pixels, or its files' features, from number `start` on."""
        rows: Iterator[NDArray[Any]]
        if self.encoder():
            rows = islice(chain.from_iterable(self._features(size)), start, None)
        else:
            parts = islice(self.reader.parts(self.case), start, None)
            rows = (self.pixels(part, preprocessing) for part in parts)
        while batch := list(islice(rows, size)):
            yield np.stack(batch)

    def _features(self, size: int) -> Iterator[NDArray[np.float32]]:
        for path in self.case.files:
            with decoding(path):
                yield from feature_batches(path, size)
