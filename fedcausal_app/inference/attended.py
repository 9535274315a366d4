"""Run a model's attention over one case, and draw where it looked."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from fedcausal_app.common.hardware import autocast
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.datasets.images.case_images import CaseImages
from fedcausal_app.datasets.images.picture import Part
from fedcausal_app.datasets.records import Case
from fedcausal_app.models.attention import CaseBackbone
from fedcausal_app.models.classifier import Classifier, to_inputs

_LARGEST_CELL, _LARGEST_MAP = 128, 2048  # pixels a side
_HEAT, _MOST_TINT = (255, 200, 0), 0.7


@dataclass(frozen=True)
class Attention:
    """How much each image of a case counts in its answer. The weights add up to 1."""

    names: list[str]
    weights: NDArray[np.float32]

    def top(self, count: int) -> list[tuple[str, float]]:
        """The images that count most, each with its weight."""
        order = np.argsort(-self.weights, kind="stable")[:count]
        return [(self.names[index], float(self.weights[index])) for index in order]


@torch.no_grad()
def attend(
    network: Classifier, case: CaseImages, preprocessing: Preprocessing, batch: int
) -> tuple[NDArray[np.float32], Attention]:
    """The case's one feature vector, and its images' weights in that."""
    backbone = network.backbone
    assert isinstance(backbone, CaseBackbone)
    device = backbone.mean.device

    def features() -> Iterator[Tensor]:
        for images in (to_inputs(each, device) for each in case.batches(preprocessing, batch)):
            with autocast(device, network.precision):
                encoded = backbone.network(images).float()
            yield encoded

    mean, weights = backbone.pool(features())
    names = [part.name for part in case.reader.parts(case.case)]
    return mean.cpu().numpy(), Attention(names, weights.cpu().numpy())


def heat_map(case: CaseImages, attention: Attention) -> Image.Image:
    """The case's images, tinted by their weight. A slide's tiles lie in their places."""
    cells = _cells(case)
    columns, rows = cells.max(axis=0) + 1
    side = int(np.clip(_LARGEST_MAP // max(columns, rows), 1, _LARGEST_CELL))
    cells = cells * side * min(_LARGEST_MAP / (side * max(columns, rows)), 1)
    sheet = Image.new("RGB", tuple((cells.max(axis=0) + side).astype(int).tolist()), "white")
    heat, weights = Image.new("RGB", (side, side), _HEAT), attention.weights
    tints = _MOST_TINT * (weights - weights.min()) / max(np.ptp(weights), 0.1 * weights.max())
    for part, (x, y), tint in zip(case.reader.parts(case.case), cells, tints, strict=True):
        sheet.paste(Image.blend(_thumbnail(case, part, side), heat, float(tint)), (int(x), int(y)))
    return sheet


def _cells(case: CaseImages) -> NDArray[np.int64]:
    """Each image's column and row. Slides lie one below another, and other images in a square."""
    by_file = [
        [part.cell for part in case.reader.parts(Case(case.case.name, (path,)))]
        for path in case.case.files
    ]
    if all(map(all, by_file)):
        tiles, top = [], 0
        for cells in filter(None, by_file):
            tiles.append(np.add(np.array(cells), (0, top)))
            top = tiles[-1][:, 1].max() + 2
        return np.concatenate(tiles)
    count = sum(map(len, by_file))
    return np.stack(np.divmod(np.arange(count), math.ceil(math.sqrt(count)))[::-1], axis=1)


def _thumbnail(case: CaseImages, part: Part, side: int) -> Image.Image:
    image = part.thumbnail() if part.thumbnail else case.reader.render(part.load(), case.scale)[0]
    return ImageOps.pad(image, (side, side))
