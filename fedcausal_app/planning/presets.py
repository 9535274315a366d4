"""Merge the card, the method's defaults, preset, profile, file and flags, in that order."""

import os
from collections.abc import Mapping
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedcausal_app.common.events import warn_once
from fedcausal_app.errors import InputError
from fedcausal_app.methods import registry
from fedcausal_app.models import (
    DINOV2_SMALL,
    RESNET,
    SIGLIP,
    SMALL_SIZE,
    has_text,
    is_published,
    names_of,
)
from fedcausal_app.settings.files import read_shipped, shipped
from fedcausal_app.settings.layers import (
    NO_POOLING,
    Layer,
    absolute_backbone,
    flatten,
    gather,
    merge,
    new_run_folder,
    with_absolute_paths,
)
from fedcausal_app.settings.schema import (
    AT_SITES,
    LOCAL_ENGINES,
    OWN,
    REFERENCE_METHODS,
    Settings,
    check_not_removed,
)
from fedcausal_app.settings.trust import check_config

if TYPE_CHECKING:
    from fedcausal_app.methods.fedavg import FedAvg


def resolve(
    flags: Mapping[str, Any] | None = None, is_deployed: bool = False, trust_code: bool = False
) -> Settings:
    """Validate a user's settings and fill in the rest.

    Beside the schema's keys, `flags` may hold `config` (a YAML file) and `set` (`KEY=VALUE`
    pairs). `None` and `""` mean "not given". It imports the method, and so torch, but only after
    it has checked the keys and values. `trust_code` lets a run's `config.yaml` name a method in
    that run's own folder.
    """
    flags = flags or {}
    given = _read_flags(flags, is_deployed)
    Settings.from_flat(given)
    if config := flags.get("config"):
        check_config(config, flags, trust_code)
    settings = with_defaults(given)
    out = settings.out or new_run_folder(f"{settings.method}-{Path(settings.data).name}")
    absolute = with_absolute_paths(settings.model_copy(update={"out": str(out)}))
    return absolute.with_given([*settings.given(), "out"])


def with_defaults(given: Mapping[str, Any]) -> Settings:
    """The `given` flat settings, over those of the card, the method, the preset and the profile."""
    asked = Settings.from_flat(given)
    given = {key: value for key, value in given.items() if key != "base-method"}
    if asked.method not in REFERENCE_METHODS:
        return _with_defaults(given).with_given([*given, "method"])
    if asked.base_method.partition("+")[0] in REFERENCE_METHODS:
        raise InputError(f"'base-method' cannot be {asked.base_method}. Name one that trains.")
    # `local` and `pooled` only arrange the sites, and have all the settings of their base.
    base = with_defaults(_spelt_out(given | {"method": asked.base_method}))
    return base.model_copy(update={"method": asked.method, "base_method": base.method})


def given_settings(flags: Mapping[str, Any]) -> Settings:
    """The user's settings alone, without those of the card, the method and the presets.

    They are enough to find the data. Unlike `resolve`, this imports no method.
    """
    return with_absolute_paths(Settings.from_flat(_read_flags(flags, is_deployed=False)))


def _read_flags(flags: Mapping[str, Any], is_deployed: bool) -> Layer:
    """All that the user gave, as one layer, with shorthands spelt out."""
    given = gather(flags)
    check_not_removed(given)
    for key in given:
        registry.check_key(key)
    is_deployed |= given.get("engine", "ray") not in LOCAL_ENGINES
    if is_deployed or given.get("backbone") == OWN:
        if given.get("method") == "pooled":
            raise InputError(NO_POOLING)
        given.setdefault("data", AT_SITES)
    if isinstance(data := given.get("data"), str) and data in shipped("card"):
        given["data"] = _card_or_folder(data) if os.path.isdir(data) else data
    return _spelt_out(given)


def _spelt_out(given: Layer) -> Layer:
    if "+" in str(given.get("method")):  # short for a method under a server rule
        given["method"], given["server-rule"] = str(given["method"]).split("+", 1)
    for key in ("method", "backbone", "select-by", "tune"):  # `auto` leaves these to the defaults
        if given.get(key) == "auto":
            del given[key]
    return given


def _with_defaults(given: Layer) -> Settings:
    given = _spelt_out(given)
    chosen = Settings.from_flat(given)
    card = read_shipped("card", chosen.data) if chosen.data in shipped("card") else {}
    protocol = card["protocol"]["kind"] if card else "domains"
    if chosen.select_by == "minority" and protocol == "domains":
        raise InputError(
            "'select-by=minority' needs a benchmark that marks its shortcut, such as cmnist or "
            "waterbirds. Leave it unset."
        )
    preset = read_shipped("preset", chosen.preset) if chosen.preset else {}
    presets = preset.get("rules", [])
    presets += read_shipped("profile", chosen.profile)["rules"] if chosen.profile else []
    given.setdefault("method", preset.get("method") or card.get("method", "fedcausal"))
    chosen = Settings.from_flat(given)
    if chosen.method in registry.METHODS:  # a user's own is checked by `registry.create`
        registry.check_options(chosen)

    method = registry.load(chosen.method)
    if chosen.is_tuned and not method.trains:  # so that one comparison can have both kinds
        given = given | {"tune": "head"}
    if method.backbone_family == "clip":  # which no card's or preset's backbone may replace
        given.setdefault("backbone", SIGLIP)
    # The names by which a rule's `when` can mean this run's method and data.
    names = {"method": [method.name]}
    names["data"] = [chosen.data] if card else []
    if protocol != "colored":
        names["data"].append("folder")
    layers: list[Layer] = [{"select-by": "balanced"}]

    def so_far() -> Settings:
        return _with_backbone(merge([*layers, given]), method)

    def apply(rules: list[dict[str, Any]]) -> None:
        for rule in rules:
            if _applies(rule.get("when", {}), so_far(), names):
                layers.append(flatten(rule["settings"]))

    apply(card.get("rules", []))
    layers.append(flatten(method.default_settings(so_far())))
    apply(presets)
    settings = so_far()
    if method.chooses_tuning and "frozen" in given and settings.frozen:  # the user has decided
        return settings.model_copy(update={"tune": "head"})
    return settings


def _card_or_folder(name: str) -> str:
    """For a card's name that is a folder too: the card if its data is here, and else the folder."""
    from fedcausal_app.datasets.benchmarks.cards import is_at_hand
    from fedcausal_app.datasets.listing.folders import find_images

    folder = Path(name).absolute()
    if not any(find_images(folder)):
        return name
    if is_at_hand(read_shipped("card", name)):
        warn_once(f"{name} means the benchmark, not the folder {folder}. For that, write ./{name}")
        return name
    warn_once(f"{name} means the folder {folder}, as your own data. The benchmark is not here.")
    return str(folder)


def _with_backbone(values: Layer, method: "type[FedAvg]") -> Settings:
    """The settings, with the backbone and whether it is frozen filled in for the method."""
    settings, family = Settings.from_flat(values), method.backbone_family
    frozen = False if settings.is_tuned else True if settings.tune == "head" else settings.frozen
    if settings.has_cases and frozen is None:
        frozen = True
    wants_frozen = family != "trained" if frozen is None else frozen
    backbone = settings.backbone
    if backbone == "auto":
        if not (wants_frozen or settings.is_tuned):
            backbone = RESNET
        elif (
            settings.is_tuned or settings.has_cases or method.chooses_tuning
        ) and not settings.has_words:
            backbone = DINOV2_SMALL
            values = values | {"image-size": settings.image_size or SMALL_SIZE}
        else:
            backbone = SIGLIP
    if frozen is None:
        can_freeze = is_published(backbone) and (settings.pretrained or family != "either")
        frozen = wants_frozen and can_freeze
    return Settings.from_flat(values | {"backbone": backbone, "frozen": frozen})


def _applies(when: dict[str, list[str]], settings: Settings, names: dict[str, list[str]]) -> bool:
    """Whether a rule's conditions hold. One on `text` should stand last, since it reads files."""
    facts = settings.to_flat() | {"task": settings.task_name}
    for key, patterns in when.items():
        if key == "text":
            facts[key] = has_text(absolute_backbone(settings.backbone))
        values = (
            names_of(absolute_backbone(settings.backbone))
            if key == "backbone"
            else [str(facts[key])]
        )
        pairs = product(names.get(key, values), patterns)
        if not any(fnmatchcase(fact.lower(), pattern.lower()) for fact, pattern in pairs):
            return False
    return True
