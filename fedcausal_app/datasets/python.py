"""A user's own Python dataset. It is written out once, as files that every process can read."""

import csv
import hashlib
import io
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedcausal_app.datasets.cache import writing_cache
from fedcausal_app.datasets.colorspace import to_srgb
from fedcausal_app.datasets.records import part_of
from fedcausal_app.errors import InputError, import_named, one_line
from fedcausal_app.storage import atomic, cache_folder, user_path


def import_dataset(name: str) -> Any:
    """Import `package.module:name`, which is a dataset or a function that returns one."""
    found = import_named("dataset", name)
    return found() if callable(found) else found


def export_dataset(dataset: Any) -> Path:
    """Write a dataset to the cache as PNG files, and return the path of their manifest.

    `dataset` may also be a mapping from the names of sites or splits to datasets.
    """
    folder = cache_folder().absolute() / "datasets"
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["image", "label", "site", "split", "group"])
    named = dataset if isinstance(dataset, Mapping) else {"": dataset}
    are_splits = all(part_of(str(name)) for name in named)
    with writing_cache(folder):
        for name, items in named.items():
            classes = _class_names(items)
            for index, item in enumerate(_items(items)):
                try:
                    image, label, site, split, group = _cells(item)
                    site, split = (site, split or name) if are_splits else (site or name, split)
                    path = _save(image, folder, f"{name}/{index}")
                    writer.writerow([path, _label(label, classes), site, split, group])
                except (KeyError, IndexError, TypeError, ValueError) as error:
                    raise InputError(
                        f"Cannot read item {index} of the dataset ({one_line(error)}). Give "
                        "(image, label), or a dict with the keys 'image' and 'label'."
                    ) from error
        raw = text.getvalue().encode(errors="replace")
        return _write(folder / f"{hashlib.sha256(raw).hexdigest()[:32]}.csv", raw)


def _items(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, Iterable):
        return iter(dataset)
    if isinstance(dataset, Sized):
        return (dataset[index] for index in range(len(dataset)))  # type: ignore[index]
    raise InputError(
        f"Cannot use a {type(dataset).__name__} as data. Give a path, a card's name or a dataset."
    )


def _cells(item: Any) -> list[Any]:
    if isinstance(item, Mapping):
        site = item.get("site", item.get("domain"))
        item = (item["image"], item["label"], site, item.get("split"), item.get("group"))
    image, label, *rest = item
    optional = [_plain(cell) for cell in rest[:3]]  # site, split and group
    return [image, label, *optional] + [""] * (3 - len(optional))


def _plain(cell: Any) -> str:
    return "" if cell is None else str(cell.item() if hasattr(cell, "item") else cell)


def _class_names(dataset: Any) -> Any:
    """torchvision's and Hugging Face's datasets give numbers, and keep the names apart."""
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        return getattr(features.get("label"), "names", None)
    if hasattr(dataset, "dataset"):  # a Subset
        return _class_names(dataset.dataset)
    if parts := getattr(dataset, "datasets", None):  # a ConcatDataset
        first, *others = map(_class_names, parts)
        if not all(np.array_equal(first, other) for other in others):
            raise InputError("The joined datasets number other classes. Give class names instead.")
        return first
    return getattr(dataset, "classes", None)


def _label(label: Any, classes: Any) -> str:
    text = _plain(label)
    if classes is None or isinstance(label, str) or not text:
        return text
    return str(classes[int(text)]) if int(text) >= 0 else ""  # -1 means unlabelled


def _save(image: Any, folder: Path, place: str) -> Path:
    if isinstance(image, str | Path):
        return user_path(image).absolute()
    file = io.BytesIO()
    to_srgb(_to_image(image)).save(file, "PNG", compress_level=1, icc_profile=None)
    # Equal images need files of their own, because a manifest merges rows with the same path.
    name = hashlib.sha256(place.encode() + file.getvalue()).hexdigest()[:32]
    return _write(folder / name[:2] / f"{name}.png", file.getvalue())


def _to_image(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    is_tensor = hasattr(image, "detach")
    values = np.asarray(image.detach().cpu() if is_tensor else image)
    is_planar = values.ndim == 3 and values.shape[0] in (1, 3, 4)
    if is_planar and (is_tensor or values.shape[2] > 4):
        values = values.transpose(1, 2, 0)
    if values.dtype.kind == "f":
        if not 0 <= values.min() <= values.max() <= 1:
            raise ValueError("floats must lie from 0 to 1, so remove any normalisation")
        values = np.rint(values * 255).astype(np.uint8)
    elif values.dtype.itemsize > 2 and 0 <= values.min() <= values.max() <= 255:
        values = values.astype(np.uint8)
    return Image.fromarray(values[..., 0] if values.shape[2:] == (1,) else values)


def _write(path: Path, raw: bytes) -> Path:
    if not (path.is_file() and path.read_bytes() == raw):
        with atomic(path, durable=False) as scratch:
            scratch.write_bytes(raw)
    return path
