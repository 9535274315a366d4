"""The tiles of a whole slide's tissue, through OpenSlide. No more than a block is in memory."""

from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedcausal_app.datasets.images.picture import DecodingError, Part, Picture, needs_extra

SLIDE_SUFFIXES = {".svs", ".ndpi", ".scn", ".bif", ".mrxs"}
TILE = 224  # pixels a side, at the resolution that is asked for
_CELL = 8  # pixels of the overview for a tile
_BLOCK = 2048  # pixels a side that are read at once
_LEAST_CHROMA, _LEAST_TISSUE = 12, 0.25  # glass is grey, and a tile needs this share of colour
_MOST_TILES = 2**20
_MOST_ENLARGED = 2.1


def slide_size(path: Path) -> tuple[int, int] | None:
    """The width and height of a whole slide. `None` for any other file, such as a TIFF stack."""
    import tifffile

    if path.suffix.lower() == ".mrxs" and path.with_suffix("").is_dir():
        return TILE, TILE  # only OpenSlide knows
    with suppress(Exception), tifffile.TiffFile(path) as file:  # its reader reports any damage
        page = file.pages.first
        is_stack = any(other.shape == page.shape for other in file.pages[1:2])
        is_tiled = page.is_tiled and page.samplesperpixel >= 3 and page.bitspersample == 8
        is_large = min(page.imagewidth, page.imagelength) >= 4 * TILE
        if path.suffix.lower() in SLIDE_SUFFIXES or (is_tiled and is_large and not is_stack):
            return page.imagewidth, page.imagelength
    return None


def slide_tiles(path: Path, microns_per_pixel: float) -> list[Part]:
    """The tiles that show stained tissue, row by row."""
    slide = needs_extra("openslide").OpenSlide(path)
    side = round(TILE * _downsample(slide, microns_per_pixel))  # in the slide's own pixels
    columns, rows = (length // side for length in slide.dimensions)
    if not 0 < columns * rows <= _MOST_TILES:
        raise DecodingError(
            f"a slide of {columns * rows:,} tiles, where 1 to {_MOST_TILES:,} are allowed: "
            "change 'microns-per-pixel'"
        )
    overview = _overview(slide, side, columns, rows)
    is_stained = np.ptp(np.asarray(overview), axis=2) >= _LEAST_CHROMA
    tissue = is_stained.reshape(rows, _CELL, columns, _CELL).mean(axis=(1, 3)) >= _LEAST_TISSUE
    if not tissue.any():
        raise DecodingError("a slide without stained tissue")

    def load(column: int, row: int) -> Picture:
        return Picture(_region(slide, side, (column, row), (1, 1), TILE))

    def thumbnail(column: int, row: int) -> Image.Image:
        return overview.crop((column * _CELL, row * _CELL, (column + 1) * _CELL, (row + 1) * _CELL))

    cells = ((column, row) for row, column in np.argwhere(tissue).tolist())
    return [
        Part(f"x={x * side} y={y * side}", partial(load, x, y), (x, y), partial(thumbnail, x, y))
        for x, y in cells
    ]


def _downsample(slide: Any, microns_per_pixel: float) -> float:
    if not microns_per_pixel:
        return 1
    own = float(slide.properties.get("openslide.mpp-x", 0))
    if not 0 < own < 50:  # 72 dots an inch is what a program writes that knows none
        raise DecodingError(
            "a slide that states no resolution: microns-per-pixel=0 takes its pixels as they are"
        )
    if own > _MOST_ENLARGED * microns_per_pixel:
        raise DecodingError(f"a slide of only {own:.2g} microns a pixel: raise 'microns-per-pixel'")
    return microns_per_pixel / own


def _overview(slide: Any, side: int, columns: int, rows: int) -> Image.Image:
    overview = Image.new("RGB", (columns * _CELL, rows * _CELL))
    downsample = slide.level_downsamples[slide.get_best_level_for_downsample(side / _CELL)]
    step = max(int(_BLOCK * downsample / side), 1)
    for row, column in product(range(0, rows, step), range(0, columns, step)):
        tiles = min(step, columns - column), min(step, rows - row)
        block = _region(slide, side, (column, row), tiles, _CELL)
        overview.paste(block, (column * _CELL, row * _CELL))
    return overview


def _region(
    slide: Any, side: int, start: tuple[int, int], tiles: tuple[int, int], pixels: int
) -> Image.Image:
    """So many `tiles` across and down from `start`, with so many `pixels` to a tile's side."""
    level = slide.get_best_level_for_downsample(1.01 * side / pixels)  # a level of 4.001 suits 4
    size = [round(count * side / slide.level_downsamples[level]) for count in tiles]
    region = slide.read_region((start[0] * side, start[1] * side), level, size)
    on_white = Image.new("RGB", region.size, "white")  # what was not scanned is transparent
    on_white.paste(region, mask=region)
    return on_white.resize((tiles[0] * pixels, tiles[1] * pixels), Image.Resampling.BOX)
