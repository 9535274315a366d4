"""Files of earlier releases, turned into today's as they are read. Nothing else knows of those.

Releases 0.1 and 0.2 wrote every file in format 1, where a key `compatibility` tells them apart.
Each function here is pure, and no stored file is rewritten by it.
"""

import re
from collections.abc import Mapping
from typing import Any

from fedcausal_app.stored.files import json_sha256

Content = dict[str, Any]

SETTINGS_FORMAT = ORIGIN_FORMAT = 2  # of config.yaml and requested.yaml; of checkpoint/run.json

_AS_IT_GROUPED = {"shared-patient-numbers": True, "group-pattern": "given"}
_CAVEAT = (
    "An earlier release began this run. It goes on with today's code, which may list and read "
    "some images in another way. If that stops it, give its folder to a new run as 'start-from'."
)


def _is_of_0_1(settings: Mapping[str, Any]) -> bool:
    return str(settings.get("compatibility", "0.1")) == "0.1"


def _if_tuned(settings: Mapping[str, Any]) -> Content:
    """Release 0.2 kept the defaults that would hold under LoRA as `if-tuned.KEY`."""
    prefix = "if-tuned."
    return {k.removeprefix(prefix): v for k, v in settings.items() if k.startswith(prefix)}


# A run's settings

_AS_CAUFED_CLIP_WAS = {"caufed-clip.damping": False, "caufed-clip.site-axes": 0}


def config_file(content: Content, version: int) -> Content:
    """A file of settings for a new run. One that a run of format 1 wrote has every key."""
    is_stored = {"seed", "engine", "validation-share", "lr-schedule"} <= content.keys()
    return (
        _for_new_run(_without_removed_keys(_as_asked(content)))
        if version == 1 and is_stored
        else content
    )


def requested_settings(content: Content, version: int) -> Content:
    """The settings that a stored run was asked for, before it had a plan."""
    return run_settings(_as_asked(content), version)


def run_settings(content: Content, version: int) -> Content:
    """A stored run's settings, with what its release did in place of keys that it lacked."""
    if version > 1:
        return content
    settings = _AS_IT_GROUPED | _without_removed_keys(content)
    if settings.get("window", "auto") == "auto":
        settings["window"] = "each"
    if "," in (finding := str(settings.get("finding"))) or finding.lower() == "all":
        settings["task"] = "single-label"  # it was one finding's name
    if "caufed-clip.causal" in settings:
        settings |= _AS_CAUFED_CLIP_WAS
    if _is_of_0_1(content):
        settings = {"select-by": "accuracy", "balance": "none"} | settings
        settings["near-duplicates"] = False
        if "caufed-clip.causal" in settings:
            settings.setdefault("caufed-clip.prompt-step", "epoch")
    return settings


def _as_asked(content: Content) -> Content:
    """Until a run of 0.2 chose what to tune, the keys that depend on that held only defaults."""
    undecided = {"frozen", *if_tuned} if (if_tuned := _if_tuned(content)) else set()
    return {key: value for key, value in content.items() if key not in undecided}


def _without_removed_keys(content: Content) -> Content:
    removed = {"compatibility", "fedcausal.leave-out", "report-images"}  # the last was on unasked
    removed |= {f"if-tuned.{key}" for key in _if_tuned(content)}
    settings = {k: v for k, v in content.items() if k not in removed and v not in (None, "", [])}
    for key in settings.keys() & {"method", "base-method"}:
        settings[key] = _method_name(settings[key])
    if "dp.classes" in settings:
        settings["classes"] = settings.pop("dp.classes")
    return settings


def _for_new_run(settings: Content) -> Content:
    """Format 1 does not say which keys the user set, so its unsafe defaults count as unset."""
    unsafe = {"secure-aggregation": "false", "quorum": "0.5", "group-pattern": "given"}
    return {key: value for key, value in settings.items() if unsafe.get(key) != str(value).lower()}


def origin(content: Content, has_rounds: bool) -> Content:
    """`checkpoint/run.json`. Before 0.1 there was none, and `state.json` had the run's id."""
    if content["format"] > 1:
        return content
    settings, given = content.get("settings"), content.get("given")
    if settings and not given:  # 0.1 kept only filled-in settings, whose `clients` fit its sites
        domains = [s["domain"] for s in content["sites"].values() if s["role"] == "source"]
        given = settings | {"clients": None} if len(set(domains)) == len(domains) else settings
    return content | {
        "settings": run_settings(settings, 1) if settings else {},
        "given": _for_new_run(requested_settings(given, 1)) if given else {},
        "reasons": content.get("decisions", {}).get("reasons", []),
        "image_tower_only": has_rounds and _is_of_0_1(content.get("settings") or {}),
        "caveat": _CAVEAT,
    }


# A comparison's runs, whose folders are named by a hash of their settings

# What 0.1 gave the methods on CLIP by default.
_CLIP_METHODS = ("caufed-clip", "fedclip", "faa-clip", "promptfl")
_CLIP_DEFAULTS = {"lr": {"5.0e-05", "0.001"}, "lr-schedule": {"constant"}, "adam-beta2": {"0.98"}}
_CLIP_DEFAULTS |= {"weight-decay": {"0.02", "0.2", "0.0005"}, "optimizer": {"sgd"}}
_CLIP_DEFAULTS |= {"batch-size": {"32"}, "promptfl.tokens": {"16"}}


def defaults_since_changed(config: Content, is_tuned: bool) -> Content:
    """Those settings in a run's config.yaml of format 1 that were its release's defaults.

    `is_tuned` says whether it was asked to tune, and did not only choose that.
    """
    always: Content = {"depths": False} | (
        _AS_CAUFED_CLIP_WAS if "caufed-clip.causal" in config else {}
    )
    if _is_of_0_1(config):
        always |= {"select-by": "accuracy", "balance": "none"}
        earlier = {"backbone": {"open_clip:ViT-B-32/openai"}}
        if {config.get("method"), config.get("base-method")} & {*_CLIP_METHODS}:
            earlier |= _CLIP_DEFAULTS
    else:
        earlier = {"backbone": {"hf:google/siglip-base-patch16-224"}}
        if config.get("dp.unit") == "site":  # fedcausal had the rate that suits a closed form
            earlier["lr"] = {"0.0001"}
        if is_tuned:
            earlier["validate-every"] = {"4"}
    if "fedcausal.closed-form" in config and str(config.get("frozen")).lower() == "false":
        earlier["validate-every"] = earlier.get("validate-every", {"1"})  # of a whole backbone
    return always | {key: config[key] for key in earlier if config.get(key) in earlier[key]}


def run_identity(identity: Content, config: Content, old_origin: Content) -> Content:
    """What named the folder of a run of format 1, if today its settings have this `identity`."""
    left_out = {"select-by": "accuracy", "secure-aggregation": False, "quorum": 0.5}
    values = {key: value for key, value in identity.items() if left_out.get(key, ()) != value}
    options = values.pop("caufed-clip.", {})
    if options := {k: v for k, v in options.items() if k not in ("damping", "site_axes")}:
        values["caufed-clip."] = options
    if "dp." in values:
        values["dp."] = values["dp."] | {"classes": values.pop("classes", [])}
    # Its place among the options counts.
    if str(config.get("fedcausal.leave-out")).lower() == "false":
        options = dict(values.get("fedcausal.", {}))
        first = {key: options.pop(key) for key in options.keys() & {"closed_form"}}
        values["fedcausal."] = first | {"leave_out": False} | options
    if not _is_of_0_1(config):
        values["compatibility"] = "0.2"
    elif values.get("tune") == "head":  # it had no such setting
        del values["tune"]
    if if_tuned := _if_tuned(old_origin.get("given", {})):
        values["if-tuned."] = if_tuned
    return dict(sorted(values.items()))


# Results


def run_result(result: Content) -> Content:
    """A `result.json` with the keys that it lacks, as they were for the release that wrote it."""
    sites = result["sites"]
    lacking: Content = {
        "task": "single-label",
        "tune": "head" if result["frozen"] else "all",
        "interventions": [],
        "average_views": 0,
        "decisions": [],
        "absent_targets": [],
        "undelivered": [],
        "forecast": None,
        "calibrated": None,
        "skipped": [],
        "secure_aggregation": False,
        "privacy": None,
        "trained_on": sorted({s["domain"] for s in sites.values() if s["role"] == "source"}),
        "declined": {},
    }
    if forecast := result.get("forecast"):  # it was one number
        result = result | {"forecast": dict.fromkeys(("low", "high"), forecast["score"]) | forecast}
    sites = {n: {"notes": [], "scale": None, "window": ""} | site for n, site in sites.items()}
    return result | {key: lacking[key] for key in lacking if key not in result} | {"sites": sites}


def run_analysis(analysis: Content, tests: Mapping[str, Any]) -> Content:
    """An `analysis.json` in which every group has `scored`: all of its images, and its errors.

    `tests` are those of the run's result. In release 0.1, only they count what a site hid.
    """
    groups = filter(None, [analysis["validation"], *analysis["tests"].values()])
    if any("sides" in group for group in groups):  # of findings, which no earlier release had
        return analysis
    migrated: Content = analysis | {"tests": {}}
    for name, group in analysis["tests"].items():
        count, accuracy = tests[name]["count"], tests[name]["accuracy"]
        migrated["tests"][name] = {"scored": [count, round(count * (1 - accuracy))]} | group
    if group := analysis["validation"]:
        count = sum(group["counts"])
        migrated["validation"] = {"scored": [count, count - sum(group["hits"])]} | group
    return migrated


def comparison_tables(comparison: Content) -> list[Content]:
    """The tables of a `comparison.json`, with what release 0.1 did not store."""
    tables = []
    for table in comparison["tables"]:
        titles = [f"{table['title']}: {name}" for name in ("accuracy by test", "summary")]
        lacking = {"metric": "accuracy", "intervals": [], "gains": []}
        # It had both grids, or only the last.
        tables.append(lacking | {"grid_titles": titles[-len(table["grids"]) :]} | table)
    return tables


# Models

MODEL_FORMAT = 2
CHANGED = "it has been changed since the run wrote it"
# Code and encoders may move, and these others leave the network as it is.
_UNCHECKED = {"format", "check", "method", "backbone", "encoder", "adapt", "skipped"}

_CHECKED_1 = ["classes", "preprocessing", "options", "predict_views", "compatibility"]
_CHECKED_1 += ["temperature", "weights_sha256", "familiar_sha256"]
_CHECKED_1_IF_THERE = ["settings", "depth", "precision", "trained_on", "site", "site_sha256"]


def model_checksum(content: Mapping[str, Any]) -> str:
    """The `check` of a `model.json` in today's format. It finds accidents, not forgery."""
    return json_sha256([(key, content[key]) for key in sorted(content.keys() - _UNCHECKED)])


def model_description(content: Content) -> Content:
    """The content in today's format. Raises `ValueError` if an older one fails its checksum."""
    if content["format"] == MODEL_FORMAT:
        return content
    keys = [*_CHECKED_1, *(key for key in _CHECKED_1_IF_THERE if key in content)]
    if "check" in content and content["check"] != json_sha256([content.get(key) for key in keys]):
        raise ValueError(CHANGED)

    rest = dict(content)
    is_of_0_1 = _is_of_0_1(rest)
    rest.pop("compatibility", None)
    settings, depth = rest.pop("settings", {}), rest.pop("depth", {})
    method, options = _method_name(rest["method"]), rest["options"]
    tune = settings.get("tune") if settings.get("tune") in ("lora", "last-blocks") else "head"
    if encoder := rest["encoder"]:
        encoder = {key: value for key, value in encoder.items() if key != "compatibility"}
        encoder["image_tower_only"] = is_of_0_1
    if "skipped" not in rest and not rest.get("familiar_sha256"):
        rest["skipped"] = ["The model cannot flag unfamiliar images: its run did not fit that."]
    views = _views(options, settings, rest.pop("predict_views"))
    reading: Content = {"ct_window": None, "follows_presentation_shape": False}
    reading |= {"per_image_window": is_of_0_1, "eight_bit_colour": is_of_0_1}
    migrated = rest | {
        "format": MODEL_FORMAT,
        "method": method,
        "head": None if ":" in method else _head(method, options),
        "encoder": encoder,
        "image_tower_only": is_of_0_1,
        "trains": tune if encoder else "all",
        "lora_rank": settings.get("lora-rank", 16),
        "tuned_blocks": settings.get("tuned-blocks", 2),
        "interventions": settings.get("interventions", []),
        "views": views,
        "reader": depth | reading,
    }
    return migrated | {"check": model_checksum(migrated)}


def _method_name(name: str) -> str:
    """A built-in method that was named by its `module:Class` gets its name, since modules moved."""
    match = re.fullmatch(r"fedcausal_app\.methods\.(\w+):\w+", name)
    return match[1].replace("_", "-") if match else name


def _head(method: str, options: Mapping[str, Any]) -> Content:
    def head(kind: str, *keys: str, **arguments: Any) -> Content:
        return {"kind": kind, "arguments": {k: options[f"{method}.{k}"] for k in keys} | arguments}

    match method:
        case "fedcausal":
            return head("causal", "hidden", "compressor", "causal")
        case "feduni" if options["feduni.compressor"]:
            return head("compressed")
        case "caufed-clip":
            return head("concept", "hidden", "causal")
        case "zero-shot" | "promptfl":
            return head("cosine")
        case "fedclip" | "faa-clip":
            return head("adapted", batch_norm=method == "faa-clip")
        case "moon":
            return head("projected", outputs=options["moon.projection"])
        case "fedsr":
            return head("gaussian", "width", "draws")
        case "foogd":
            return head("scored", "hidden")
    return head("linear")


def _views(options: Mapping[str, Any], settings: Mapping[str, Any], without_image: int) -> Content:
    names = (name.partition(":") for name in settings.get("interventions", []))
    strengths = [(name, float(s or 1)) for name, _, s in names if name not in ("none", "recolour")]
    with_image = settings.get("average-views") or 0
    return {
        "predict": without_image or with_image,
        "texture": options.get("fedcausal.texture", 0.0),
        "mix": {"strengths": strengths} if strengths else None,
        "with_image": bool(with_image),
    }
