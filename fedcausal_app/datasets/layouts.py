"""The layouts in which a benchmark may lie on disk. A card lists those that it knows."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedcausal_app.common.names import name_key
from fedcausal_app.datasets import formats
from fedcausal_app.datasets.folders import read_folder
from fedcausal_app.datasets.records import Collection, Record
from fedcausal_app.datasets.walk import find_images
from fedcausal_app.settings.schema import DataSettings

Spec = Mapping[str, Any]  # a card, or one of its sets or layouts


def locate(root: Path, relative: str) -> Path | None:
    """Find `root/relative` in any spelling of its names, or as `.gz`. `None` if it is absent."""
    for name in Path(relative).parts:
        present = sorted(os.listdir(root)) if root.is_dir() else []
        keys = (name_key(name), name_key(f"{name}.gz"))
        alike = [one for one in present if name_key(one) in keys]
        if not alike:
            return None
        root /= name if name in alike else alike[0]
    return root


def find_layout(root: Path, dataset: Spec) -> tuple[Spec, Path] | None:
    """The first of a dataset's layouts whose files are all under `root`, and its folder."""
    for layout in dataset["layouts"]:
        needed = [name for names in layout.get("files", {}).values() for name in names]
        needed += layout.get("has", [])
        for place in layout["at"]:
            folder = locate(root, place)
            if not (folder and folder.is_dir() and any(folder.iterdir())):
                continue
            if all(locate(folder, name) for name in needed):
                return layout, folder
    return None


def read_layout(layout: Spec, folder: Path, dataset: Spec, settings: DataSettings) -> Collection:
    """List the labelled images of one of a card's datasets, from the layout in `folder`."""
    domain = dataset.get("domain")
    if layout["reader"] == "folders":
        collection = read_folder(folder, has_domains=not domain)
        if domain:
            collection.records = [record._replace(domain=domain) for record in collection.records]
        if "classes" in dataset:
            collection.records = _with_class_names(collection.records, dataset["classes"])
        return collection
    if layout["reader"] in _LISTS:
        with formats.reading(folder):
            return Collection(list(_LISTS[layout["reader"]](folder, domain or "")))

    classes = dataset.get("classes")
    records = []
    for name, (images, labels) in read_arrays(layout, folder, settings):
        with formats.reading(folder):
            names = [classes[label] if classes else str(label) for label in labels]
        where = (domain, name) if domain else (name, "test")
        for image, label in zip(images, names, strict=True):
            records.append(Record(image, label, *where))
    return Collection(records)


def _with_class_names(records: list[Record], classes: list[str]) -> list[Record]:
    """Folders may be named by their classes' numbers, as Dassl's 000 to 009 are."""
    names = {str(number): name for number, name in enumerate(classes)}
    return [one._replace(label=names.get(name_key(one.label), one.label)) for one in records]


def read_arrays(
    layout: Spec, folder: Path, settings: DataSettings
) -> Iterator[tuple[str, formats.Labelled]]:
    """Yield the name, and the images and labels, of each part of a layout that holds arrays."""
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
                    found = formats.read_mat(paths[0], *layout.get("keys", {}).get(part, ()))
                case "cifar":
                    found = formats.read_cifar(paths, layout["labels"])
                case _:
                    labels = folder / "labels.npy"
                    found = formats.read_corruption(paths[0], labels, settings.severity)
        yield part, found


def _mnist_m_lists(folder: Path, domain: str) -> Iterator[Record]:
    for part in ("train", "test"):
        words = (folder / f"mnist_m_{part}_labels.txt").read_text().split()
        for name, label in zip(words[::2], words[1::2], strict=True):
            yield Record(folder / f"mnist_m_{part}" / name, label, domain, part)


def _labels_in_names(folder: Path, domain: str) -> Iterator[Record]:
    for part in ("train", "test"):
        for path in find_images(folder / f"{part}_images"):
            yield Record(path, path.stem.rpartition("_")[2], domain, part)


_LISTS = {"mnist-m": _mnist_m_lists, "label-in-name": _labels_in_names}
