"""List the images of the recipe real_sites.yaml, as two manifests beside its data.

    python benchmarks/real_sites.py DATA

DATA holds the folders `breast-ultrasound` and `PACS`, each as <site>/<class>/<image>.
"""

import csv
import re
import sys
from collections.abc import Iterable
from pathlib import Path

PACS_IMAGES = 10  # of each domain and class


def write_manifest(path: Path, images: Iterable[Path]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "site", "group"])
        for image in images:
            patient = re.match(r"uclm\d+", image.name)  # only Ciudad Real names its patients
            site, label = image.parts[-3:-1]
            writer.writerow([image.relative_to(path.parent), label, site, patient and patient[0]])


def evenly_spaced(folder: Path) -> list[Path]:
    images = sorted(folder.iterdir())
    return [images[index * len(images) // PACS_IMAGES] for index in range(PACS_IMAGES)]


if __name__ == "__main__":
    data = Path(sys.argv[1])
    write_manifest(data / "breast-ultrasound.csv", sorted(data.glob("breast-ultrasound/*/*/*")))
    classes = sorted(data.glob("PACS/*/*/"))
    write_manifest(data / "pacs-280.csv", (one for name in classes for one in evenly_spaced(name)))
