"""Find a method by name. Its module, and torch with it, is imported only by `load`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from fedcausal_app.errors import InputError, import_named, nearest, unknown
from fedcausal_app.methods.options import OPTIONS
from fedcausal_app.methods.rules import RULES as RULES
from fedcausal_app.methods.rules import load_rule as load_rule
from fedcausal_app.settings.listing import Columns
from fedcausal_app.settings.options import Options, below, unknown_key
from fedcausal_app.settings.schema import (
    GROUPS,
    REFERENCE_METHODS,
    Privacy,
    Settings,
    check_not_removed,
)

if TYPE_CHECKING:
    from fedcausal_app.methods.fedavg import FedAvg

_COMMON_KEYS = Settings.describe().keys()


class Entry(NamedTuple):
    """A built-in method: its `module:Class` in this package, and its line in `fedcausal list`."""

    path: str
    summary: str


METHODS = {
    "fedcausal": Entry("fedcausal:FedCausal", "Solve for the head, then train on counterfactuals."),
    "feduni": Entry("feduni:FedUni", "Train on private counterfactuals; mask inactive features."),
    "caufed-clip": Entry("caufed_clip:CauFedCLIP", "Learn prompts and a causal module over CLIP."),
    "fedavg": Entry("fedavg:FedAvg", "Average the sites' weights."),
    "fedprox": Entry("baselines.drift:FedProx", "Pull each site toward the shared weights."),
    "scaffold": Entry("baselines.drift:Scaffold", "Cancel drift with control variates."),
    "moon": Entry("baselines.drift:Moon", "Contrast with the shared and the site's last model."),
    "fedsr": Entry("baselines.generalisation:FedSR", "Learn a small Gaussian representation."),
    "fediir": Entry("baselines.generalisation:FedIIR", "Align the sites' gradients at the head."),
    "feddg-ga": Entry("baselines.generalisation:FedDGGA", "Give weight to the sites served worst."),
    "fedsdr": Entry("baselines.fedsdr:FedSDR", "Find and avoid shortcuts (a reconstruction)."),
    "fedln": Entry("baselines.outliers:FedLN", "Train on logits of a fixed length."),
    "foogd": Entry("baselines.outliers:FOOGD", "Model the features' density; score outliers."),
    "fedsam": Entry("baselines.generalisation:FedSAM", "Seek flat minima at each site."),
    "fedomg": Entry(
        "baselines.generalisation:FedOMG", "Bend the mean update so that all sites gain."
    ),
    "fed3r": Entry("baselines.fed3r:Fed3R", "Solve the pooled ridge regression, with no training."),
    "zero-shot": Entry("baselines.clip:ZeroShot", "CLIP with the class names, as it comes."),
    "fedclip": Entry("baselines.clip:FedCLIP", "Learn a mask over CLIP's image features."),
    "promptfl": Entry("baselines.clip:PromptFL", "Learn one prompt through CLIP's text encoder."),
    "faa-clip": Entry("baselines.clip:FAACLIP", "FedCLIP, with sites aligned by an adversary."),
}


def load(name: str) -> "type[FedAvg]":
    """The class of a built-in method's name, or of a user's `package.module:Class`."""
    if name not in METHODS and ":" not in name:
        names = [*METHODS, *REFERENCE_METHODS]
        hint = f"Choose from: {', '.join(names)}. For your own, write module:Class."
        raise unknown("method", name, names, hint)
    path = f"{__package__}.{METHODS[name].path}" if name in METHODS else None
    method_type = import_named("method", name, path)
    from fedcausal_app.methods.fedavg import FedAvg

    if not (isinstance(method_type, type) and issubclass(method_type, FedAvg)):
        raise InputError(f"{name!r} is not a method. Derive it from {FedAvg.__module__}:FedAvg.")
    return method_type


def create(settings: Settings) -> "FedAvg":
    """An instance of the settings' method, in the form that their privacy mode needs.

    In the instance's own `settings`, `dp.unit` is `image` or `site`, and never `auto`.
    """
    method_type = load(settings.algorithm)
    check_keys(settings.options | {"server-rule": settings.server_rule}, method_type)
    if not method_type.trains:
        settings = settings.model_copy(update={"rounds": 0})
    from fedcausal_app.methods.privacy_forms import private_form

    return private_form(method_type, settings) if settings.is_private else method_type(settings)


def check_keys(values: Mapping[str, Any], method_type: "type[FedAvg] | None" = None) -> None:
    """Refuse an unknown key or server rule, or a bad value for any built-in method's key.

    One file can then serve several methods. A user's own keys look like typos until their class is
    loaded, so keys with a dot wait for that `method_type`, whose instance checks its own.
    """
    check_not_removed(values)
    is_users = any(":" in str(values.get(key)) for key in ("method", "base-method"))
    for key in values:
        owner, has_dot, _ = key.partition(".")
        is_own = is_users or (method_type and owner == method_type.name)
        if key in _COMMON_KEYS or (has_dot and (is_own or owner in GROUPS)):
            continue
        if has_dot and owner in METHODS | RULES:
            OPTIONS.get(owner, Options).parse(below(owner, values), f"{owner}.")
        elif is_users:
            hint = f"If it is your method's, put the class's `name` in front, as in NAME.{key}."
            raise unknown("setting", key, _COMMON_KEYS, hint)
        else:
            own = method_type.options_type.describe(f"{method_type.name}.") if method_type else {}
            is_near = not has_dot and nearest(key, _COMMON_KEYS)
            raise unknown_key(key, _COMMON_KEYS if is_near else describe_options() | own)
    if (rule := values.get("server-rule", "auto")) not in ("auto", *RULES):
        raise unknown("server rule", str(rule), RULES)


def describe_options() -> dict[str, tuple[Any, str]]:
    """The default and meaning of every key with a dot, such as `dp.*` and the methods' own."""
    described = Columns.describe("columns.") | Privacy.describe("dp.")
    for name, options_type in OPTIONS.items():
        described |= options_type.describe(f"{name}.")
    return described
