"""The defaults of the card, the method, the preset and the profile, of which later ones win."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from fedcausal_app.errors import InputError
from fedcausal_app.methods import registry
from fedcausal_app.methods.configurable import call_hook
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
from fedcausal_app.settings.layers import Layer, absolute_backbone, flatten, merge, spelt_out
from fedcausal_app.settings.schema import REFERENCE_METHODS, Settings

if TYPE_CHECKING:
    from fedcausal_app.methods.fedavg import FedAvg


def with_defaults(given: Mapping[str, Any]) -> Settings:
    """The `given` flat settings, over the defaults."""
    given = spelt_out(dict(given))
    asked = Settings.from_flat(given)
    given.pop("base-method", None)
    reference = asked.method if asked.method in REFERENCE_METHODS else None
    if reference:  # `local` and `pooled` only arrange the sites, and have their base's settings
        given = spelt_out(given | {"method": asked.base_method})
    card = read_shipped("card", asked.data) if asked.data in shipped("card") else {}
    preset = read_shipped("preset", asked.preset) if asked.preset else {}
    profile = read_shipped("profile", asked.profile) if asked.profile else {}
    given.setdefault("method", preset.get("method") or card.get("method", "fedcausal"))

    protocol = card["protocol"]["kind"] if card else "domains"
    if asked.select_by == "minority" and protocol == "domains":
        raise InputError(
            "'select-by=minority' needs a benchmark that marks its shortcut, such as cmnist or "
            "waterbirds. Leave it unset."
        )
    method = registry.load(str(given["method"]))
    if method.backbone_family == "clip":  # which no card's or preset's backbone may replace
        given.setdefault("backbone", SIGLIP)
    if asked.is_tuned and not method.trains:  # so that one comparison can have both kinds
        given["tune"] = "head"

    names = {"method": [method.name], "data": [asked.data] if card else []}
    if protocol != "colored":
        names["data"].append("folder")
    layers = _Layers(given, method, names)
    layers.add_rules(card.get("rules", []))
    layers.add(call_hook(method.default_settings, layers.settings))
    layers.add_rules([*preset.get("rules", []), *profile.get("rules", [])])

    settings = layers.settings
    if method.chooses_tuning and "frozen" in given and settings.frozen:  # the user has decided
        settings = settings.model_copy(update={"tune": "head"})
    settings = settings.with_given(given)
    if reference:
        return settings.model_copy(update={"method": reference, "base_method": settings.method})
    return settings


class _Layers:
    """Defaults below the `given` settings. Each new layer can depend on the `settings` so far.

    `names` are those by which a rule's `when` can mean the run's method and data.
    """

    def __init__(self, given: Layer, method: "type[FedAvg]", names: dict[str, list[str]]) -> None:
        self._given, self._method, self._names = given, method, names
        self._defaults: Layer = {}
        self.add({"select-by": "balanced"})

    def add(self, defaults: Mapping[str, Any]) -> None:
        self._defaults = merge([self._defaults, flatten(defaults)])
        self.settings = _with_backbone(merge([self._defaults, self._given]), self._method)

    def add_rules(self, rules: list[dict[str, Any]]) -> None:
        for rule in rules:
            if all(self._matches(key, patterns) for key, patterns in rule.get("when", {}).items()):
                self.add(rule["settings"])

    def _matches(self, key: str, patterns: list[str]) -> bool:
        """Whether one condition holds. One on `text` should stand last, since it reads files."""
        if key in self._names:
            values = self._names[key]
        elif key == "backbone":
            values = names_of(absolute_backbone(self.settings.backbone))
        elif key == "text":
            values = [str(has_text(absolute_backbone(self.settings.backbone)))]
        elif key == "task":
            values = [self.settings.task_name]
        else:
            values = [str(self.settings.to_flat()[key])]
        return any(
            fnmatchcase(value.lower(), pattern.lower()) for value in values for pattern in patterns
        )


def _with_backbone(values: Layer, method: "type[FedAvg]") -> Settings:
    """These settings, with the backbone and whether it is frozen filled in for the method."""
    settings = Settings.from_flat(values)
    family, frozen = method.backbone_family, settings.frozen
    if settings.tune != "auto":
        frozen = settings.tune == "head"
    elif settings.has_cases and frozen is None:
        frozen = True
    wants_frozen = family != "trained" if frozen is None else frozen
    wants_small = settings.is_tuned or settings.has_cases or method.chooses_tuning

    chosen: Layer
    if settings.backbone != "auto":
        chosen = {"backbone": settings.backbone}
    elif not (wants_frozen or settings.is_tuned):
        chosen = {"backbone": RESNET}
    elif wants_small and not settings.has_words:
        chosen = {"backbone": DINOV2_SMALL, "image-size": settings.image_size or SMALL_SIZE}
    else:
        chosen = {"backbone": SIGLIP}
    can_freeze = is_published(chosen["backbone"]) and (settings.pretrained or family != "either")
    chosen["frozen"] = wants_frozen and can_freeze if frozen is None else frozen
    return Settings.from_flat(values | chosen)
