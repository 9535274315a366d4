"""List the images of real_sites.yaml, and the skewed blood cells, as manifests beside the data.

    python benchmarks/real_sites.py DATA

DATA holds the folders `blood-cells`, `breast-ultrasound`, `aerial`, `glaucoma` and `PACS`, each as
<site>/<class>/<image>.
"""

import csv
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path


def write_manifest(path: Path, images: Iterable[Path]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "site", "group"])
        for image in images:
            patient = re.match(r"uclm\d+", image.name)  # only Ciudad Real names its patients
            site, label = image.parts[-3:-1]
            writer.writerow([image.relative_to(path.parent), label, site, patient and patient[0]])


def evenly_spaced(folder: Path, count: int) -> list[Path]:
    images = sorted(folder.iterdir())
    return [images[index * len(images) // count] for index in range(count)]


def skewed(folder: Path, target: Path) -> Iterator[Path]:
    """The classes are dealt to the sources in turn. Of the others, each keeps every tenth image."""
    sources = [site for site in sorted(folder.glob("*/")) if site != target]
    yield from sorted(target.glob("*/*"))
    for place, site in enumerate(sources):
        for number, name in enumerate(sorted(site.glob("*/"))):
            yield from sorted(name.iterdir())[:: 1 if number % len(sources) == place else 10]


if __name__ == "__main__":
    data = Path(sys.argv[1])
    write_manifest(data / "breast-ultrasound.csv", sorted(data.glob("breast-ultrasound/*/*/*")))
    classes = sorted(data.glob("PACS/*/*/"))
    for count in (10, 40):  # of each domain and class
        sample = [one for name in classes for one in evenly_spaced(name, count)]
        write_manifest(data / f"pacs-{len(sample)}.csv", sample)
    for target in (blood := data / "blood-cells").glob("*/"):
        write_manifest(data / f"skewed-{target.name}.csv", skewed(blood, target))
