"""Layers of settings: flat mappings from files, `--set` pairs and flags, and how they merge."""

import os
import re
import secrets
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fedcausal_app.common.field_encoders import SHORT_NAMES
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.settings.files import shipped
from fedcausal_app.settings.listing import Columns, Listing
from fedcausal_app.settings.schema import AT_SITES, LOCAL_ENGINES, RIVALS, Settings
from fedcausal_app.stored import migrations
from fedcausal_app.stored.files import user_path
from fedcausal_app.stored.yaml_files import read_versioned_yaml, read_yaml

Layer = dict[str, Any]
_DEEPEST_NESTING = 3
_DEFAULTED = ("method", "backbone", "select-by", "tune")
NO_POOLING = "pooled needs all images on one machine. Simulate it, with the engine ray or inline."


def with_absolute_paths(settings: Settings) -> Settings:
    """The settings with absolute paths, since sites and the SuperLink run in other folders."""
    data = settings.data
    is_name = data in shipped("card") or data == AT_SITES or names_python_object(data)
    return settings.model_copy(
        update={
            "out": _absolute(settings.out),
            "data": data if is_name else _absolute(data),
            "images": tuple(_images_folder(folder, data) for folder in settings.images),
            "backbone": absolute_backbone(settings.backbone),
            "start_from": settings.start_from and absolute_model(settings.start_from),
            "engine": absolute_engine(settings.engine),
        }
    )


def _images_folder(folder: str, data: str) -> str:
    """People name it from where they stand, or from where the label file lies."""
    beside = user_path(data).parent / user_path(folder)
    return _absolute(beside if beside.is_dir() and not user_path(folder).is_dir() else folder)


def gather(flags: Mapping[str, Any]) -> Layer:
    """The `config` file, the `set` pairs and the other flags as one layer. Later ones win."""
    given = flatten(flags)
    given = merge([parse_pairs(given.pop("set", [])), given])
    if "config" in given:
        stored = read_versioned_yaml(
            user_path(str(given.pop("config"))), migrations.SETTINGS_FORMAT
        )
        given = merge([flatten(migrations.config_file(*stored)), given])
    if "descriptions" in given:
        texts = read_yaml(user_path(str(given.pop("descriptions"))))
        given = flatten({"descriptions": texts}) | given
    return given


def spelt_out(given: Layer) -> Layer:
    """The layer with `method+rule` as two keys, and without an `auto` that the defaults fill in."""
    if "+" in str(given.get("method")):
        method, rule = str(given["method"]).split("+", 1)
        given = given | {"method": method, "server-rule": rule}
    return {key: value for key, value in given.items() if key not in _DEFAULTED or value != "auto"}


def reading_settings(flags: Mapping[str, Any]) -> Settings:
    """The settings for a saved model, which only say how images are found, read and encoded."""
    given = gather(flags)
    valid = [*Columns.describe("columns."), *Listing.describe()]
    valid += [
        "fit",
        "window",
        "microns-per-pixel",
        "precision",
        "max-unreadable",
        "duplicates",
        "shared-patient-numbers",
    ]
    if strays := {key for key in given if not key.startswith("labels.")} - set(valid):
        raise unknown("setting for a model's images", min(strays), valid)
    return Settings.from_flat(given)


def names_python_object(data: str) -> bool:
    """Whether the text has the form `package.module:name`, and is not a path that exists."""
    return bool(re.fullmatch(r"[\w.]{2,}:[\w.]+", data)) and not os.path.exists(data)


def absolute_backbone(name: str) -> str:
    """Spell a backbone in a folder with its whole path. `hf:./folder` is short for one."""
    name = re.sub(r"^hf:(?=[./~])", "hf:local-dir:", SHORT_NAMES.get(name.lower(), name))
    return re.sub(r"(?s)(?<=:local-dir:).+", lambda path: _absolute(path[0]), name)


def absolute_model(name: str | os.PathLike[str]) -> str:
    """A model's absolute path, or its name on the hub."""
    return os.fspath(name) if hub_model(name) else _absolute(os.fspath(name))


def hub_model(name: str | os.PathLike[str]) -> str:
    """The `ORG/NAME` or `ORG/NAME@COMMIT` of a model called `hf:ORG/NAME`. Empty for a path."""
    match = re.fullmatch(r"hf:(\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?)", os.fspath(name))
    return match[1] if match and not os.path.exists(name) else ""


def absolute_engine(name: str) -> str:
    """The engine's name, or an absolute path if it names a deployment's folder."""
    is_folder = name not in LOCAL_ENGINES and user_path(name).is_dir()
    return _absolute(name) if is_folder else name


def _absolute(path: str | Path) -> str:
    return os.path.abspath(user_path(path))


def new_run_folder(label: str) -> Path:
    """A new path under `runs/`, named by the time and `label`. It is not created."""
    label = re.sub(r"[^\w-]+", "-", label)
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{label}-{secrets.token_hex(2)}")


def flatten(values: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Layer:
    """Give nested mappings dotted keys, spell keys with hyphens, and drop what is unset."""
    flat: Layer = {}
    for name, value in values.items():
        key = prefix + str(name).strip().lower().replace("_", "-")
        if isinstance(value, Mapping):
            if depth == _DEEPEST_NESTING:
                raise InputError(f"{key!r} is nested too deeply. Write `feduni: {{beta: 1}}`.")
            entries = flatten(value, f"{key}.", depth + 1)
        elif value is None or (isinstance(value, str | list | tuple) and not value):
            continue
        else:
            entries = {key: os.fspath(value) if isinstance(value, os.PathLike) else value}
        if twice := entries.keys() & flat.keys():
            raise InputError(f"{min(twice)!r} is set twice. Remove one of the two.")
        flat |= entries
    return flat


def parse_pairs(pairs: str | Iterable[str]) -> Layer:
    """The layer that `KEY=VALUE` texts give."""
    if isinstance(pairs, str):  # from a run config, as "lr=0.1,target=a,b"
        pairs = re.split(r"[,\s]+(?=[\w.-]+=)", pairs.strip())
    values: Layer = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals or not value.strip():
            raise InputError(f"Cannot read the setting {pair!r}. Write KEY=VALUE, as in lr=0.001.")
        values |= flatten({key: re.sub(r"""^(["'])(.*)\1$""", r"\2", value.strip())})
    return values


def merge(layers: Iterable[Layer]) -> Layer:
    """One layer, in which later ones win. A key also displaces its rival, as epochs do steps."""
    merged: Layer = {}
    for layer in layers:
        for rivals in RIVALS:
            if any(key in layer for key in rivals):
                merged = {key: value for key, value in merged.items() if key not in rivals}
        merged |= layer
    return merged
