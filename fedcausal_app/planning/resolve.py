"""From a user's flags to `Settings`: what was given, over the defaults."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedcausal_app.errors import InputError
from fedcausal_app.methods import registry
from fedcausal_app.planning.defaults import with_defaults
from fedcausal_app.settings.files import shipped
from fedcausal_app.settings.layers import (
    NO_POOLING,
    Layer,
    gather,
    new_run_folder,
    spelt_out,
    with_absolute_paths,
)
from fedcausal_app.settings.schema import AT_SITES, LOCAL_ENGINES, OWN, Settings
from fedcausal_app.settings.trust import check_config


def resolve(
    flags: Mapping[str, Any] | None = None, is_deployed: bool = False, trust_code: bool = False
) -> Settings:
    """Validate a user's settings and fill in the rest.

    It imports the method, and so torch, but only after it has checked the keys and values.

    Args:
        flags: Settings, and perhaps `config` (a YAML file) and `set` (`KEY=VALUE` pairs). `None`
            and `""` mean "not given".
        is_deployed: The sites bring their own data, whatever `engine` says.
        trust_code: Let a run's `config.yaml` name a method in that run's own folder.
    """
    flags = with_exported_data(flags or {})
    given = spelt_out(gather(flags))
    if config := flags.get("config"):
        check_config(config, flags, trust_code)
    registry.check_keys(given)
    given = _with_data(given, is_deployed)
    settings = with_defaults(given)
    out = settings.out or new_run_folder(f"{settings.method}-{Path(settings.data).name}")
    absolute = with_absolute_paths(settings.model_copy(update={"out": str(out)}))
    return absolute.with_given([*settings.given(), "out"])


def given_settings(flags: Mapping[str, Any]) -> Settings:
    """The user's settings alone, without those of the card, the method and the presets.

    They are enough to find the data. Unlike `resolve`, this imports no method.
    """
    given = spelt_out(gather(flags))
    registry.check_keys({key: value for key, value in given.items() if "." not in key})
    return with_absolute_paths(Settings.from_flat(_with_data(given, is_deployed=False)))


def with_exported_data(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags with a Python dataset in `data` written to files, for other processes to read."""
    if isinstance(data := flags.get("data"), str | os.PathLike | None):
        return dict(flags)
    from fedcausal_app.datasets.listing.python import export_dataset

    return {**flags, "data": export_dataset(data)}


def _with_data(given: Layer, is_deployed: bool) -> Layer:
    """The layer with `data` as it is meant: the sites' own, a card's or a folder."""
    is_deployed |= given.get("engine", "ray") not in LOCAL_ENGINES
    if is_deployed or given.get("backbone") == OWN:
        if given.get("method") == "pooled":
            raise InputError(NO_POOLING)
        given = {"data": AT_SITES} | given
    data = given.get("data")
    if isinstance(data, str) and data in shipped("card") and os.path.isdir(data):
        from fedcausal_app.datasets.benchmarks.cards import card_or_folder

        return given | {"data": card_or_folder(data)}
    return given
