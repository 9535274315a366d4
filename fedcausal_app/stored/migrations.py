"""Files of earlier releases, turned into today's as they are read. Nothing else knows of those.

Releases 0.1 and 0.2 wrote every file in format 1, where a key `compatibility` tells them apart.
Each function here is pure, and no stored file is rewritten by it.
"""

from collections.abc import Mapping
from typing import Any

Content = dict[str, Any]

SETTINGS_FORMAT = ORIGIN_FORMAT = 2  # of config.yaml and requested.yaml; of checkpoint/run.json

_CAVEAT = (
    "An earlier release began this run. It goes on with today's code, which may list and read "
    "some images in another way."
)


def _is_of_0_1(settings: Mapping[str, Any]) -> bool:
    return str(settings.get("compatibility", "0.1")) == "0.1"


def _if_tuned(settings: Mapping[str, Any]) -> Content:
    """Release 0.2 kept the defaults that would hold under LoRA as `if-tuned.KEY`."""
    prefix = "if-tuned."
    return {k.removeprefix(prefix): v for k, v in settings.items() if k.startswith(prefix)}


# A run's settings


def config_file(content: Content, version: int) -> Content:
    """A file of settings for a new run. One that a run of format 1 wrote has every key."""
    is_stored = {"seed", "engine", "validation-share", "lr-schedule"} <= content.keys()
    return _without_removed_keys(content) if version == 1 and is_stored else content


def run_settings(content: Content, version: int) -> Content:
    """A stored run's settings, with what its release did in place of keys that it lacked."""
    if version > 1:
        return content
    settings = {"shared-patient-numbers": True} | _without_removed_keys(content)
    if settings.get("window", "auto") == "auto":
        settings["window"] = "each"
    if _is_of_0_1(content):
        settings = {"select-by": "accuracy", "balance": "none"} | settings
        settings["near-duplicates"] = False
        if "caufed-clip.causal" in settings:
            settings.setdefault("caufed-clip.prompt-step", "epoch")
    return settings


def _without_removed_keys(content: Content) -> Content:
    removed = {"compatibility", "fedcausal.leave-out"}
    if if_tuned := _if_tuned(content):  # the run had yet to decide, so these held only defaults
        removed |= {"frozen", *if_tuned, *(f"if-tuned.{key}" for key in if_tuned)}
    settings = {k: v for k, v in content.items() if k not in removed and v not in (None, "", [])}
    if "dp.classes" in settings:
        settings["classes"] = settings.pop("dp.classes")
    return settings


def origin(content: Content) -> Content:
    """`checkpoint/run.json`. Before 0.1 there was none, and `state.json` had the run's id."""
    if content["format"] > 1:
        return content
    settings, given = content.get("settings"), content.get("given")
    if settings and not given:  # 0.1 kept only filled-in settings, whose `clients` fit its sites
        domains = [s["domain"] for s in content["sites"].values() if s["role"] == "source"]
        given = settings | {"clients": None} if len(set(domains)) == len(domains) else settings
    return content | {
        "settings": run_settings(settings, 1) if settings else {},
        "given": run_settings(given, 1) if given else {},
        "reasons": content.get("decisions", {}).get("reasons", []),
        "caveat": _CAVEAT,
    }


# A comparison's runs, whose folders are named by a hash of their settings

# What 0.1 gave the methods on CLIP by default.
_CLIP_METHODS = ("caufed-clip", "fedclip", "faa-clip", "promptfl")
_CLIP_DEFAULTS = {"lr": {"5.0e-05", "0.001"}, "lr-schedule": {"constant"}, "adam-beta2": {"0.98"}}
_CLIP_DEFAULTS |= {"weight-decay": {"0.02", "0.2", "0.0005"}, "optimizer": {"sgd"}}
_CLIP_DEFAULTS |= {"batch-size": {"32"}, "promptfl.tokens": {"16"}}


def defaults_since_changed(config: Content) -> Content:
    """Those settings in a run's config.yaml of format 1 that were its release's defaults."""
    if not _is_of_0_1(config):
        return {}
    earlier = {"backbone": {"open_clip:ViT-B-32/openai"}}
    if {config.get("method"), config.get("base-method")} & {*_CLIP_METHODS}:
        earlier |= _CLIP_DEFAULTS
    kept = {key: config[key] for key, values in earlier.items() if config.get(key) in values}
    return {"select-by": "accuracy", "balance": "none"} | kept


def run_identity(identity: Content, config: Content, old_origin: Content) -> Content:
    """What named the folder of a run of format 1, if today its settings have this `identity`."""
    left_out = {"select-by": "accuracy", "secure-aggregation": False, "quorum": 0.5}
    values = {key: value for key, value in identity.items() if left_out.get(key, ()) != value}
    if "dp." in values:
        values["dp."] = values["dp."] | {"classes": values.pop("classes", [])}
    if not _is_of_0_1(config):
        values["compatibility"] = "0.2"
    elif values.get("tune") == "head":  # it had no such setting
        del values["tune"]
    if if_tuned := _if_tuned(old_origin.get("given", {})):
        values["if-tuned."] = if_tuned
    return dict(sorted(values.items()))
