"""Merge the card, the method's defaults, preset, profile, file and flags, in that order."""

import os
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from fedcausal_app.compatibility import FIRST
from fedcausal_app.errors import InputError, nearest
from fedcausal_app.events import warn_once
from fedcausal_app.methods import registry
from fedcausal_app.models import has_text, is_published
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
    unknown_key,
)

SIGLIP = "hf:google/siglip-base-patch16-224"
CLIP = "open_clip:ViT-B-32/openai"
RESNET = "timm:resnet18.a1_in1k"


def resolve(flags: Mapping[str, Any] | None = None, is_deployed: bool = False) -> Settings:
    """Validate a user's settings and fill in the rest.

    Beside the schema's keys, `flags` may hold `config` (a YAML file) and `set` (`KEY=VALUE`
    pairs). `None` and `""` mean "not given".
    """
    given = gather(flags or {})
    _check_keys(given)
    if "+" in str(given.get("method")):  # short for a method under a server rule
        given["method"], given["server-rule"] = str(given["method"]).split("+", 1)
    is_deployed |= given.get("engine", "ray") not in LOCAL_ENGINES
    if is_deployed or given.get("backbone") == OWN:
        given.setdefault("data", AT_SITES)
    if isinstance(data := given.get("data"), str) and data in shipped("card"):
        given["data"] = _card_or_folder(data) if os.path.isdir(data) else data
    chosen = Settings.from_flat(given)
    given.pop("base-method", None)
    if chosen.method == "pooled" and (is_deployed or chosen.backbone == OWN):
        raise InputError(NO_POOLING)
    if chosen.method in REFERENCE_METHODS:
        return _resolve_reference(given, chosen)
    is_card = chosen.data in shipped("card")
    card = read_shipped("card", chosen.data) if is_card else {}
    is_like_folder = not is_card or card["protocol"]["kind"] != "colored"
    if chosen.select_by == "minority" and (not is_card or card["protocol"]["kind"] == "domains"):
        raise InputError(
            "'select-by=minority' needs a benchmark that marks its shortcut, such as cmnist or "
            "waterbirds. Leave it unset."
        )
    for key in ("backbone", "select-by"):  # `auto` leaves these to the card and the presets
        if given.get(key) == "auto":
            del given[key]
    if chosen.method == "auto":
        given["method"] = card.get("method", "fedcausal")
    family = registry.family(str(given["method"]))
    if family == "clip":
        given.setdefault("backbone", _default_encoder(chosen))

    layers: list[Layer] = []
    names = [chosen.data] * is_card + ["folder"] * is_like_folder
    layers.append({"select-by": "accuracy" if chosen.compatibility == FIRST else "balanced"})
    settings = _with_backbone(merge([*layers, given]), family)
    files = [
        ("card", is_card and chosen.data),
        ("preset", "defaults"),
        ("preset", chosen.preset),
        ("profile", chosen.profile),
    ]
    for kind, name in files:
        for rule in read_shipped(kind, name)["rules"] if name else []:
            if any(_applies(rule, settings, data) for data in names):
                layers.append(flatten(rule["settings"]))
                settings = _with_backbone(merge([*layers, given]), family)

    if settings.method in registry.METHODS:  # a user's is checked once it is loaded
        registry.check_options(settings)
    return with_absolute_paths(_with_out(settings))


def _resolve_reference(given: Layer, chosen: Settings) -> Settings:
    """`local` and `pooled` get all the settings that their base method would."""
    if chosen.base_method.partition("+")[0] in REFERENCE_METHODS:
        raise InputError(f"'base-method' cannot be {chosen.base_method}. Name one that trains.")
    base = resolve(given | {"method": chosen.base_method})
    own = {"method": chosen.method, "base_method": base.method, "out": chosen.out}
    return with_absolute_paths(_with_out(base.model_copy(update=own)))


def _card_or_folder(name: str) -> str:
    """For a card's name that is a folder too: the card if its data is here, and else the folder."""
    from fedcausal_app.datasets.cards import is_at_hand
    from fedcausal_app.datasets.walk import find_images

    folder = Path(name).absolute()
    if not any(find_images(folder)):
        return name
    if is_at_hand(read_shipped("card", name)):
        warn_once(f"{name} means the benchmark, not the folder {folder}. For that, write ./{name}")
        return name
    warn_once(f"{name} means the folder {folder}, as your own data. The benchmark is not here.")
    return str(folder)


def _with_out(settings: Settings) -> Settings:
    out = settings.out or new_run_folder(f"{settings.method}-{Path(settings.data).name}")
    return settings.model_copy(update={"out": str(out)})


def _with_backbone(values: Layer, family: registry.Family) -> Settings:
    """The settings, with the backbone and whether it is frozen filled in for the method."""
    settings = Settings.from_flat(values)
    backbone, frozen = settings.backbone, settings.frozen
    if backbone == "auto":
        is_frozen = frozen or (frozen is None and family != "trained")
        backbone = _default_encoder(settings) if is_frozen else RESNET
    if frozen is None:
        needs = {"trained": False, "either": settings.pretrained}.get(family, True)
        frozen = needs and is_published(backbone)
    return Settings.from_flat(values | {"backbone": backbone, "frozen": frozen})


def _default_encoder(settings: Settings) -> str:
    return CLIP if settings.compatibility == FIRST else SIGLIP


def _applies(rule: Mapping[str, Any], settings: Settings, data: str) -> bool:
    """A rule's conditions are tried in order, so one on `text` goes last: it reads files."""
    facts = settings.to_flat() | {"data": data}
    for key, patterns in rule.get("when", {}).items():
        if key == "text":
            facts[key] = has_text(absolute_backbone(settings.backbone), settings.compatibility)
        if not any(fnmatchcase(str(facts[key]).lower(), one.lower()) for one in patterns):
            return False
    return True


def _check_keys(given: Layer) -> None:
    """Check the keys that belong to no method."""
    common = list(Settings.describe())
    for key in given:
        if "." not in key and key not in common:
            raise unknown_key(key, common if nearest(key, common) else registry.describe_options())
