"""How many changed copies `inspect` finds among real images, and which other pairs it joins.

python benchmarks/near_duplicates.py FOLDER...
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from PIL import Image

import fedcausal_app
from fedcausal_app.datasets.images.reader import Reader
from fedcausal_app.datasets.listing.folders import find_images

_Change = Callable[[Image.Image], Image.Image]
CHANGES: dict[str, tuple[_Change, int]] = {  # with the quality of the JPEG file
    "saved again": (lambda image: image, 60),
    "half the size": (lambda image: image.resize((image.width // 2, image.height // 2)), 75),
    "mirrored": (lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), 90),
    "turned": (lambda image: image.transpose(Image.Transpose.ROTATE_90), 90),
}


def sets_among(paths: list[Path]) -> list[list[str]]:
    found = fedcausal_app.inspect([(path, "any") for path in paths])
    return [one["files"] for one in found["duplicates"]["sets"]]


def main() -> None:
    for folder in sys.argv[1:]:
        originals = list(find_images(Path(folder).absolute()))
        own = sets_among(originals)
        print(f"{folder}: {len(originals):,} images, {len(own)} set(s) among them")
        for files in own:
            print("   ", *files)
        for name, (change, quality) in CHANGES.items():
            with tempfile.TemporaryDirectory() as scratch:
                copies = {Path(scratch, f"{n}.jpg"): path for n, path in enumerate(originals)}
                for copy, path in copies.items():
                    change(Reader().open(path)).save(copy, quality=quality)
                sets = sets_among([*originals, *copies])
            home = {Path(file): number for number, files in enumerate(sets) for file in files}
            found = sum(home.get(copy, -1) == home.get(path) for copy, path in copies.items())
            joined = sum(len({copies.get(Path(f), Path(f)) for f in files}) > 1 for files in sets)
            print(
                f"  {name}: {found / len(copies):.1%} found, {joined} set(s) of several originals"
            )


if __name__ == "__main__":
    main()
