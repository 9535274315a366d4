"""A user's own Python dataset. It is written out once, as files that every process can read."""

import csv
import hashlib
import io
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedcausal_app.datasets.images.formats import alpha_is_data, to_srgb
from fedcausal_app.datasets.images.picture import Deep
from fedcausal_app.datasets.listing.columns import is_known, marked, matching
from fedcausal_app.datasets.records import part_of
from fedcausal_app.errors import InputError, as_input_error, import_named, one_line
from fedcausal_app.stored.cache import writing_cache
from fedcausal_app.stored.files import atomic, cache_folder, user_path

_POSITIONS = ("image", "label", "site", "split", "group")  # in an item that is a tuple
_MOST_BYTES = 2**34  # of an `.npz` file's arrays
_LONGEST_CELL = 4096  # a longer one is a text or a vector, not a name


def import_dataset(name: str) -> Any:
    """Import `package.module:name`, which is a dataset or a function that returns one."""
    dataset = import_named("dataset", name)
    return dataset() if callable(dataset) else dataset


def read_arrays_file(path: Path) -> dict[str, list[tuple[Any, str]]]:
    """The splits of an `.npz` file such as MedMNIST's, from `train_images` and the like."""
    splits = {}
    fix = "Give one with arrays such as train_images and train_labels."
    with as_input_error(lambda why: f"Cannot read {path} ({why}). {fix}"), np.load(path) as file:
        if sum(entry.file_size for entry in file.zip.infolist()) > _MOST_BYTES:
            raise ValueError(f"it unpacks to over {_MOST_BYTES:,} bytes")
        for key in (key for key in file if key.endswith("images")):
            images, labels = file[key], file[key.replace("images", "labels")]
            if images.ndim != 3 and images.shape[3:] not in ((1,), (3,)):
                raise ValueError(f"{key} holds no 2D images")
            rows = labels.reshape(len(labels), -1)  # one number, or a 0 or 1 for each finding
            names = [str(r[0]) if len(r) == 1 else _findings(r) for r in rows]
            splits[key.removesuffix("images").strip("_")] = list(zip(images, names, strict=True))
        if not splits:
            raise ValueError("it has no images")
    return splits


def _findings(flags: NDArray[Any]) -> str:
    return "|".join(map(str, np.flatnonzero(flags))) or "no finding"


def export_dataset(dataset: Any) -> Path:
    """Write a dataset to the cache as image files, and return the path of their label file.

    Each item is `(image, label[, site, split, group])` or a dict of columns. `dataset` may also be
    a mapping from the names of sites or splits to datasets.
    """
    folder = cache_folder().absolute() / "datasets"
    named = dataset if isinstance(dataset, Mapping) else {"": dataset}
    role = "split" if all(part_of(str(name)) for name in named) else "site"
    rows: list[dict[str, str]] = []
    kinds: dict[str, set[str]] = {"path": set(), "label": set()}  # columns, by their content
    with writing_cache(folder):
        for name, items in named.items():
            classes = _class_names(items)
            kinds["label"] |= classes.keys() if hasattr(items, "features") else set()
            for index, item in enumerate(_items(items)):
                try:
                    cells = _cells(item)
                    pictures = {key for key, cell in cells.items() if _is_image(key, cell)}
                    texts = [key for key in cells if key not in pictures]
                    row = {key: _label(cells[key], classes.get(key)) for key in texts}
                    row |= {k: _save(cells[k], folder, f"{name}/{index}") for k in pictures}
                except (KeyError, IndexError, TypeError, ValueError) as error:
                    raise InputError(
                        f"Cannot read item {index} of the dataset ({one_line(error)}). Give "
                        "(image, label), (image, label, site), or a dict with an image and a label."
                    ) from error
                kinds["path"] |= pictures
                rows.append(row | ({role: row.get(role) or str(name)} if name != "" else {}))
        raw = _as_csv(rows, kinds)
        return _write(folder / f"{hashlib.sha256(raw).hexdigest()[:32]}.csv", raw)


def _as_csv(rows: list[dict[str, str]], kinds: dict[str, set[str]]) -> bytes:
    """Where only one column holds pictures or class numbers, the header marks it as such."""
    keys = list(dict.fromkeys(key for row in rows for key in row)) or ["image", "label"]
    header = dict(zip(keys, keys, strict=True))
    for role, columns in kinds.items():
        known = matching(role, keys)
        if role == "label":
            columns = set() if known else {key for key in columns if not is_known(key)}
        if len(columns) == 1 and known[:1] != [*columns]:
            header |= {key: marked(key, role) for key in columns}
    text = io.StringIO()
    csv.DictWriter(text, keys, quoting=csv.QUOTE_ALL).writerows([header, *rows])
    return text.getvalue().encode(errors="replace")


def _items(dataset: Any) -> Iterator[Any]:
    if hasattr(dataset, "iloc") and hasattr(dataset, "columns"):  # a DataFrame
        dataset = dataset.to_dict("records")
    if isinstance(dataset, Iterable):
        return iter(dataset)
    if isinstance(dataset, Sized):
        return (dataset[index] for index in range(len(dataset)))  # type: ignore[index]
    raise InputError(
        f"Cannot use a {type(dataset).__name__} as data. Give a path, a card's name or a dataset."
    )


def _cells(item: Any) -> dict[str, Any]:
    if not isinstance(item, Mapping):
        image, label, *rest = item
        for role, cell in zip(_POSITIONS[2:], rest, strict=False):
            if isinstance(cell, Mapping) or np.size(cell) > 1:
                raise ValueError(f"its {role} must be one name, and no vector or dict")
        return dict(zip(_POSITIONS, [image, label, *rest], strict=False))
    return {str(key): cell for key, cell in item.items()}


def _is_image(key: str, cell: Any) -> bool:
    """Whether the cell holds a picture, or names a file from the current folder."""
    if isinstance(cell, str):
        return any(mark in cell for mark in "./\\") and os.path.isfile(user_path(cell))
    is_encoded = isinstance(cell, Mapping) and "bytes" in cell  # as Hugging Face keeps one
    is_array = getattr(cell, "ndim", 0) > 1 or (key == "image" and isinstance(cell, list))
    return is_encoded or is_array or isinstance(cell, Image.Image | Path | bytes)


def _class_names(dataset: Any) -> dict[str, Any]:
    """torchvision's and Hugging Face's datasets give numbers, and keep the names apart."""
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        kinds: dict[str, Any] = {key: getattr(f, "feature", f) for key, f in features.items()}
        return {key: kind.names for key, kind in kinds.items() if hasattr(kind, "names")}
    if hasattr(dataset, "iloc"):
        return {}
    if hasattr(dataset, "dataset"):  # a Subset
        return _class_names(dataset.dataset)
    if parts := getattr(dataset, "datasets", None):  # a ConcatDataset
        first, *others = map(_class_names, parts)
        if any(other.get("label") != first.get("label") for other in others):
            raise InputError("The joined datasets number other classes. Give class names instead.")
        return first
    if getattr(dataset, "classes", None) is None:
        return {}
    numbers = getattr(dataset, "class_to_idx", None) or {
        n: i for i, n in enumerate(dataset.classes)
    }
    remap = getattr(dataset, "target_transform", None) or int
    names = defaultdict(list)  # a transform may give several classes one number
    try:
        for name, number in numbers.items():
            names[int(remap(number))].append(str(name))
    except (KeyError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"The dataset's target_transform gives no class number ({one_line(error)}). Remove it."
        ) from error
    return {"label": {number: " or ".join(each) for number, each in names.items()}}


def _label(cell: Any, classes: Any) -> str:
    value = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(value, list | tuple):
        return "|".join(_label(part, classes) for part in value)[:_LONGEST_CELL]
    if classes is None or isinstance(value, str | None):
        return "" if value is None else str(value)[:_LONGEST_CELL]
    return str(classes[int(value)]) if int(value) >= 0 else ""  # -1 means unlabelled


def _save(image: Any, folder: Path, place: str) -> str:
    if isinstance(image, Mapping):
        image = image["bytes"] or image["path"]
    if isinstance(image, str | Path):
        return str(user_path(image).absolute())
    raw, suffix = (image, "image") if isinstance(image, bytes) else _encoded(image)
    # Equal images need files of their own, because a label file merges rows with the same path.
    name = hashlib.sha256(place.encode() + raw).hexdigest()[:32]
    return str(_write(folder / name[:2] / f"{name}.{suffix}", raw))


def _encoded(image: Any) -> tuple[bytes, str]:
    """A file's bytes and suffix. Deep values are kept, so that the site's images share a scale."""
    file = io.BytesIO()
    image = image if isinstance(image, Image.Image) else _to_values(image)
    if isinstance(image, Image.Image) and image.mode[0] in "IF":
        image = Deep.of(image).values
    if isinstance(image, np.ndarray) and image.itemsize > 1:
        import tifffile

        tifffile.imwrite(file, image, photometric="rgb" if image.ndim == 3 else "minisblack")
        return file.getvalue(), "tif"
    opened = image if isinstance(image, Image.Image) else Image.fromarray(image)
    kept = opened if alpha_is_data(opened) else to_srgb(opened)  # the reader remarks on that band
    kept.save(file, "PNG", compress_level=1, icc_profile=None)
    return file.getvalue(), "png"


def _to_values(image: Any) -> NDArray[Any]:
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
    return values[..., 0] if values.shape[2:] == (1,) else values


def _write(path: Path, raw: bytes) -> Path:
    if not (path.is_file() and path.read_bytes() == raw):
        with atomic(path, durable=False) as scratch:
            scratch.write_bytes(raw)
    return path
