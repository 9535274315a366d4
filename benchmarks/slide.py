"""Encode a generated pyramidal slide: the peak memory, and the rate against the encoder's own.

    python benchmarks/slide.py FOLDER [SIDE] [TISSUE]

The slide has SIDE pixels a side (50,000) at 0.25 microns a pixel, in JPEG tiles. The share TISSUE
(0.2) of it is stained.
"""

import os
import resource
import sys
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
import torch

from fedcausal_app.clients.encoding import SiteEncoder
from fedcausal_app.datasets import open_data
from fedcausal_app.models import DINOV2_SMALL, SMALL_SIZE
from fedcausal_app.models.frozen import describe_encoder
from fedcausal_app.models.quick import quicken
from fedcausal_app.models.views import Views
from fedcausal_app.settings import Settings

TILE, BATCH, CPU = 512, 32, torch.device("cpu")


def write_slide(path: Path, side: int, tissue: float) -> None:
    grain = (
        np.random.default_rng(0).normal(0, 25, (TILE // 4, TILE // 4, 1)).repeat(4, 0).repeat(4, 1)
    )
    glass, stained = (
        imagecodecs.jpeg8_encode(pixels.clip(0, 255).astype(np.uint8), level=80)
        for pixels in (np.full((TILE, TILE, 3), 243.0), grain + np.array([200, 120, 180]))
    )

    def tiles(length: int) -> Iterator[bytes]:
        for y, x in product(np.arange(0, length, TILE) + TILE / 2, repeat=2):
            is_inside = np.hypot(x / length - 0.5, y / length - 0.5) < (tissue / np.pi) ** 0.5
            yield bytes(stained if is_inside else glass)

    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for step in (1, 4, 16):
            file.write(
                tiles(side // step),
                shape=(side // step, side // step, 3),
                dtype=np.uint8,
                tile=(TILE, TILE),
                compression="jpeg",
                photometric="ycbcr",
                subfiletype=int(step > 1),
                resolution=(4e4 / step, 4e4 / step),
                resolutionunit="CENTIMETER",
            )


@torch.no_grad()
def rate_of(network: torch.nn.Module) -> float:
    images, started = torch.rand(BATCH, 3, SMALL_SIZE, SMALL_SIZE), time.process_time()
    for _ in range(4):
        network(images)
    return 4 * BATCH / (time.process_time() - started)


def main(folder: str, side: str = "50000", tissue: str = "0.2") -> None:
    os.environ["FEDCAUSAL_CACHE"] = str(Path(folder, f"cache-{time.time():.0f}"))
    for name, small in (("x", 2000), ("y", 2500)):  # a source, stained all over
        write_slide(Path(folder, "data", "a", name, "slide.svs"), small, np.inf)
    write_slide(Path(folder, "data", "b", "x", "slide.svs"), int(side), float(tissue))
    encoder = describe_encoder(DINOV2_SMALL, SMALL_SIZE, True, depths=True)
    network = encoder.load()
    quicken(network, CPU, "fp32")
    rate_of(network)  # the first passes are slower
    before, started = rate_of(network), time.process_time()
    data = open_data(Settings.from_flat({"data": f"{folder}/data", "target": "b"}))
    site = data.load("b", encoder.preprocessing)
    split = SiteEncoder(encoder, Views(), CPU, "fp32").encode("b", site).splits["b"]
    seconds, tiles = time.process_time() - started, split.inputs(slice(1)).shape[1]
    own = (before + rate_of(network)) / 2
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    rate = tiles / seconds
    print(f"{tiles:,} tiles at {rate:.1f} a second: {rate / own:.0%} of the encoder's rate")
    print(f"Peak memory: {peak:.2f} GB")


if __name__ == "__main__":
    main(*sys.argv[1:])
