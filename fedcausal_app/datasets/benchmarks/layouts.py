"""The layouts and file formats in which a benchmark may lie on disk. A card lists its own."""

import bz2
import gzip
import os
import pickletools
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from fedcausal_app.common.names import name_key
from fedcausal_app.datasets.listing.folders import arrange, find_images
from fedcausal_app.datasets.records import Collection, Record
from fedcausal_app.datasets.types import Indices, Pixels
from fedcausal_app.errors import InputError, as_input_error
from fedcausal_app.settings.schema import DataSettings

Spec = Mapping[str, Any]  # a card, or one of its sets or layouts
LabelledArrays = tuple[Pixels, Indices]  # images as (N, height, width) or (N, height, width, 3)


def locate(root: Path, relative: str) -> Path | None:
    """Find `root/relative` in any spelling of its names, or as `.gz`. `None` if it is absent."""
    for name in Path(relative).parts:
        present = sorted(os.listdir(root)) if root.is_dir() else []
        keys = (name_key(name), name_key(f"{name}.gz"))
        alike = [entry for entry in present if name_key(entry) in keys]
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
    domain, classes = dataset.get("domain", ""), dataset.get("classes", [])
    if layout["reader"] == "folders":
        collection = arrange(folder, list(find_images(folder)), has_domains=not domain)
        # Folders may be named by their classes' numbers, as Dassl's 000 to 009 are.
        by_number = {str(number): name for number, name in enumerate(classes)}
        collection.records = [
            r._replace(label=by_number.get(name_key(r.label), r.label), domain=domain or r.domain)
            for r in collection.records
        ]
        return collection
    with reading(folder):
        if layout["reader"] in ("mnist-m", "label-in-name"):
            return Collection(list(_listed_files(layout["reader"], folder, domain)))
        records = []
        for part, (images, labels) in read_parts(layout, folder, settings).items():
            where = (domain, part) if domain else (part, "test")
            for image, label in zip(images, labels, strict=True):
                records.append(Record(image, classes[label] if classes else str(label), *where))
        return Collection(records)


def _listed_files(reader: str, folder: Path, domain: str) -> Iterator[Record]:
    for part in ("train", "test"):
        if reader == "mnist-m":
            words = (folder / f"mnist_m_{part}_labels.txt").read_text().split()
            for name, label in zip(words[::2], words[1::2], strict=True):
                yield Record(folder / f"mnist_m_{part}" / name, label, domain, part)
        else:
            for path in find_images(folder / f"{part}_images"):
                yield Record(path, path.stem.rpartition("_")[2], domain, part)


def read_parts(layout: Spec, folder: Path, settings: DataSettings) -> dict[str, LabelledArrays]:
    """The images and class numbers of each part of a layout that holds arrays."""
    parts = {}
    for part, names in layout["files"].items():
        paths = [locate(folder, name) or folder / name for name in names]
        with reading(paths[0]):
            parts[part] = _read_part(layout, part, paths, folder, settings.severity)
    return parts


def _read_part(
    layout: Spec, part: str, paths: list[Path], folder: Path, severity: int
) -> LabelledArrays:
    match layout["reader"]:
        case "idx":
            return _paired(_read_idx(paths[0], rank=3), _read_idx(paths[1], rank=1))
        case "libsvm":  # USPS, whose pixels run from -1 to 1 and labels from 1
            from sklearn.datasets import load_svmlight_file

            text = BytesIO(_unpacked(paths[0]))
            values, labels = load_svmlight_file(text, n_features=256, zero_based=False)
            return _paired((values.toarray().reshape(-1, 16, 16) + 1) / 2, labels - 1)
        case "hdf5":  # USPS too
            if not find_spec("h5py"):
                raise InputError(f"Reading {paths[0]} needs another package. Run: pip install h5py")
            import h5py

            with h5py.File(paths[0]) as file:
                return _paired(file[part]["data"][:].reshape(-1, 16, 16), file[part]["target"][:])
        case "mat":
            return _read_mat(paths[0], *layout.get("keys", {}).get(part, ()))
        case "cifar":
            return _read_cifar(paths, layout["labels"])
    # A file of CIFAR-C holds the test set five times. Severity 0 takes all five.
    images, labels = _paired(np.load(paths[0], mmap_mode="r"), np.load(folder / "labels.npy"))
    size = len(labels) // 5
    rows = slice((severity - 1) * size, severity * size) if severity else slice(None)
    return images[rows], labels[rows]


def reading(path: Path) -> AbstractContextManager[None]:
    """Turn whatever a parser raises on a damaged file into an `InputError` that names `path`."""
    return as_input_error(lambda reason: f"Cannot read {path} ({reason}). Download it again.")


def _paired(images: Any, labels: Any) -> LabelledArrays:
    if len(images) != len(labels):
        raise ValueError(f"{len(images)} images have {len(labels)} labels")
    if images.dtype != np.uint8:
        images = np.rint(images * (255 if images.max() <= 1 else 1)).clip(0, 255).astype(np.uint8)
    return images, np.asarray(labels).astype(np.int64)


def _unpacked(path: Path) -> bytes:
    raw = path.read_bytes()
    if raw.startswith(b"\x1f\x8b"):
        return gzip.decompress(raw)
    return bz2.decompress(raw) if raw.startswith(b"BZh") else raw


def _read_idx(path: Path, rank: int) -> Pixels:
    """Read MNIST's IDX format, plain or compressed."""
    with reading(path):
        raw = _unpacked(path)
        magic, *shape = struct.unpack_from(f">{1 + rank}I", raw)
        if magic != 0x800 + rank:
            raise ValueError("not an idx file of bytes")
        return np.frombuffer(raw, np.uint8, offset=4 + 4 * rank).reshape(shape)


def _read_mat(path: Path, images_key: str = "X", labels_key: str = "y") -> LabelledArrays:
    """Read digits in MATLAB's format. A number as key picks a row of the cell array `dataset`."""
    from scipy.io import loadmat

    if images_key.isdigit():
        images, labels = loadmat(path)["dataset"][int(images_key)]
    else:
        content = loadmat(path, variable_names=[images_key, labels_key])
        images, labels = content[images_key], content[labels_key]
    is_one_hot = labels.ndim == 2 and min(labels.shape) > 1
    labels = labels.argmax(axis=1) if is_one_hot else labels.ravel() % 10  # SVHN's 0 is 10
    if images.shape[-2:] == (3, len(labels)):
        images = np.moveaxis(images, -1, 0)
    elif images.ndim == 4 and images.shape[1] in (1, 3):
        images = np.moveaxis(images, 1, -1)
    return _paired(images[..., 0] if images.shape[-1] == 1 else images, labels)


def _pickled_values(path: Path) -> list[str | int]:
    """The strings and integers in a pickle, in order. It is only parsed, so none of it runs."""
    values: list[str | int] = []
    for opcode, argument, _ in pickletools.genops(path.read_bytes()):
        if isinstance(argument, bytes | bytearray):
            values.append(argument.decode("latin-1"))
        elif opcode.name.startswith("BININT") or (
            isinstance(argument, str) and opcode.name != "GLOBAL"
        ):
            values.append(argument)  # type: ignore[arg-type]
    return values


def _read_cifar(paths: Sequence[Path], labels_key: str) -> LabelledArrays:
    """Read CIFAR's batches, in the Python or the binary version."""
    images, labels = [], []
    for path in paths:
        with reading(path):
            if path.suffix == ".bin":
                label_bytes = 1 if labels_key == "labels" else 2  # CIFAR-100 has a coarse one too
                rows = np.fromfile(path, np.uint8).reshape(-1, label_bytes + 3072)
                pixels, numbers = rows[:, -3072:], rows[:, -3073].tolist()
            else:
                values = _pickled_values(path)
                blob = max((value for value in values if isinstance(value, str)), key=len)
                pixels = np.frombuffer(blob.encode("latin-1"), np.uint8).reshape(-1, 3072)
                after = values[values.index(labels_key) + 1 :]
                numbers = [value for value in after if isinstance(value, int)][: len(pixels)]
            images.append(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
            labels += numbers
    return _paired(np.concatenate(images), labels)
