"""The layouts in which a benchmark may lie on disk. A card lists those that it knows."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fedcausal_app.compatibility import FIRST
from fedcausal_app.datasets import formats
from fedcausal_app.datasets.folders import read_folder
from fedcausal_app.datasets.records import Collection, Record
from fedcausal_app.datasets.walk import find_images
from fedcausal_app.names import name_key
from fedcausal_app.settings import Settings

Spec = Mapping[str, Any]


def locate(root: Path, relative: str) -> Path | None:
    """`root/relative`, however its names are typed. A file may also be there as `.gz`."""
    for name in Path(relative).parts:
        present = sorted(os.listdir(root)) if root.is_dir() else []
        alike = [
            one for one in present if name_key(one) in (name_key(name), name_key(f"{name}.gz"))
        ]
        if not alike:
            return None
        root /= name if name in alike else alike[0]
    return root


def find_layout(root: Path, dataset: Spec) -> tuple[Spec, Path] | None:
    """The first of a set's layouts that is there whole, and its folder."""
    for layout in dataset["layouts"]:
        needed = [name for names in layout.get("files", {}).values() for name in names]
        for place in layout["at"]:
            folder = locate(root, place)
            is_there = folder and folder.is_dir() and any(folder.iterdir())
            if (
                folder
                and is_there
                and all(locate(folder, n) for n in needed + layout.get("has", []))
            ):
                return layout, folder
    return None


def read_layout(layout: Spec, folder: Path, dataset: Spec, settings: Settings) -> Collection:
    """A set's records. Those of a set that is one domain get the set's name as their domain."""
    domain = dataset.get("domain")
    if layout["reader"] == "folders":
        collection = read_folder(folder, has_domains=not domain)
        if domain:
            collection.records = [record._replace(domain=domain) for record in collection.records]
        if "classes" in dataset and settings.compatibility != FIRST:
            collection.records = _with_class_names(collection.records, dataset["classes"])
        return collection
    if layout["reader"] in _LISTS:
        with formats.reading(folder):
            return Collection(
                [Record(*row[:2], domain or "", row[2]) for row in _LISTS[layout["reader"]](folder)]
            )

    records, classes = [], dataset.get("classes")
    for name, (images, labels) in read_arrays(layout, folder, settings):
        with formats.reading(folder):
            names = [classes[label] if classes else str(label) for label in labels]
        where = (domain, name) if domain else (name, "test")
        records += [
            Record(image, label, *where) for image, label in zip(images, names, strict=True)
        ]
    return Collection(records)


def _with_class_names(records: list[Record], classes: list[str]) -> list[Record]:
    """Folders may be named by their classes' numbers, as Dassl's 000 to 009 are."""
    names = {str(number): name for number, name in enumerate(classes)}
    return [one._replace(label=names.get(name_key(one.label), one.label)) for one in records]


def read_arrays(
    layout: Spec, folder: Path, settings: Settings
) -> Iterator[tuple[str, formats.Labelled]]:
    """Each part of a layout that keeps its images in arrays."""
    for part, names in layout["files"].items():
        paths = [locate(folder, name) or folder / name for name in names]
        with formats.reading(paths[0]):
            match layout["reader"]:
                case "idx":
                    found = formats.read_idx(*paths)
                case "libsvm":
                    found = formats.read_libsvm(paths[0])
                case "hdf5":
                    found = formats.read_hdf5(paths[0], part)
                case "mat":
                    found = formats.read_mat(paths[0], *layout.get("keys", {}).get(part, "Xy"))
                case "cifar":
                    found = formats.read_cifar(paths, layout["labels"])
                case _:
                    found = formats.read_corruption(
                        paths[0], folder / "labels.npy", settings.severity
                    )
        yield part, found


def _mnist_m_lists(folder: Path) -> Iterator[tuple[Path, str, str]]:
    for part in ("train", "test"):
        words = (folder / f"mnist_m_{part}_labels.txt").read_text().split()
        for name, label in zip(words[::2], words[1::2], strict=True):
            yield folder / f"mnist_m_{part}" / name, label, part


def _labels_in_names(folder: Path) -> Iterator[tuple[Path, str, str]]:
    for part in ("train", "test"):
        for path in find_images(folder / f"{part}_images"):
            yield path, path.stem.rpartition("_")[2], part


_LISTS: dict[str, Callable[[Path], Iterator[tuple[Path, str, str]]]] = {
    "mnist-m": _mnist_m_lists,
    "label-in-name": _labels_in_names,
}
