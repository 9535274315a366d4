"""Find a method by name. Its module, and torch with it, is imported only when needed."""

from __future__ import annotations

import ast
import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

from fedcausal_app.errors import InputError, import_named, unknown

if TYPE_CHECKING:
    from fedcausal_app.methods.fedavg import FedAvg
    from fedcausal_app.methods.rules import Mean
    from fedcausal_app.settings import Options, Settings

# The backbone that a method has by default:
# - trained: one that it trains
# - frozen: a frozen one
# - either: a frozen one, if it has pretrained weights
# - clip: a frozen one with a text tower, on a card too
Family = Literal["trained", "frozen", "either", "clip"]


class Entry(NamedTuple):
    path: str  # below this package
    family: Family
    summary: str
    passes: float = 1.0  # roughly, a step's cost in FedAvg's steps


METHODS = {
    "fedcausal": Entry(
        "fedcausal:FedCausal",
        "either",
        "Start from the closed form; weigh counterfactuals by need.",
        2.2,
    ),
    "feduni": Entry(
        "feduni:FedUni",
        "trained",
        "Train on private counterfactuals, and mask inactive features.",
        2.2,
    ),
    "caufed-clip": Entry(
        "caufed_clip:CauFedCLIP", "clip", "Infer a concept under prompts, and predict from it."
    ),
    "fedavg": Entry("fedavg:FedAvg", "trained", "Average the sites' weights."),
    "fedprox": Entry("fedprox:FedProx", "trained", "Pull each site toward the shared weights."),
    "scaffold": Entry("scaffold:Scaffold", "trained", "Cancel drift with control variates."),
    "moon": Entry(
        "moon:Moon", "trained", "Contrast with the shared and the site's last model.", 1.7
    ),
    "fedsr": Entry("fedsr:FedSR", "trained", "Learn a small Gaussian representation."),
    "fediir": Entry("fediir:FedIIR", "trained", "Align the sites' gradients at the head.", 1.5),
    "feddg-ga": Entry("feddg_ga:FedDGGA", "trained", "Give weight to the sites served worst.", 1.2),
    "fedsdr": Entry("fedsdr:FedSDR", "trained", "Find and avoid shortcuts (a reconstruction).", 2),
    "fedln": Entry("fedln:FedLN", "trained", "Train on logits of a fixed length."),
    "foogd": Entry("foogd:FOOGD", "trained", "Model the features' density; score outliers.", 2.3),
    "fedsam": Entry("fedsam:FedSAM", "trained", "Seek flat minima at each site.", 2),
    "fedomg": Entry("fedomg:FedOMG", "trained", "Bend the mean update so that all sites gain."),
    "fed3r": Entry("fed3r:Fed3R", "frozen", "Solve the pooled ridge regression, with no training."),
    "zero-shot": Entry("zero_shot:ZeroShot", "clip", "CLIP with the class names, as it comes."),
    "fedclip": Entry("fedclip:FedCLIP", "clip", "Learn a mask over CLIP's image features."),
    "promptfl": Entry("promptfl:PromptFL", "clip", "Learn one prompt through CLIP's text encoder."),
    "faa-clip": Entry("faa_clip:FAACLIP", "clip", "FedCLIP, with sites aligned by an adversary."),
}
RULES = {
    "mean": ("rules:Mean", "The weighted mean."),
    "median": ("robust:Median", "The median of each value."),
    "trimmed-mean": ("robust:TrimmedMean", "The mean of each value without its extremes."),
    "fedomg": ("fedomg:Matching", "FedOMG's gradient matching."),
    "feddg-ga": ("feddg_ga:Adjustment", "FedDG-GA's learnt weights."),
}


def family(name: str) -> Family:
    if name not in METHODS and ":" not in name:
        from fedcausal_app.settings.schema import REFERENCE_METHODS

        raise unknown("method", name, [*METHODS, *REFERENCE_METHODS])
    return METHODS[name].family if name in METHODS else "trained"


def load(name: str) -> type[FedAvg]:
    from fedcausal_app.methods.fedavg import FedAvg

    family(name)
    path = f"{__package__}.{METHODS[name].path}" if name in METHODS else None
    found = import_named("method", name, path)
    if not (isinstance(found, type) and issubclass(found, FedAvg)):
        raise InputError(f"{name!r} is not a method. Derive it from {FedAvg.__module__}:FedAvg.")
    return found


def load_rule(name: str) -> type[Mean]:
    if name not in RULES:
        raise unknown("server rule", name, RULES)
    rule: type[Mean] = import_named("server rule", name, f"{__package__}.{RULES[name][0]}")
    return rule


def create_rule(settings: Settings, method: FedAvg) -> Mean:
    own, chosen = method.default_server_rule, settings.server_rule
    if chosen not in ("auto", own) and (own != "mean" or not method.trains):
        why = "is a server rule itself" if method.trains else "has no updates to join"
        raise InputError(
            f"{method.name} {why}, so it cannot run under {chosen}. Unset 'server-rule'."
        )
    return load_rule(own if chosen == "auto" else chosen)(settings)


@cache
def options_type(owner: str) -> type[Options]:
    """A built-in method's or rule's settings, at none of the seconds that importing torch takes.

    They stand beside the method, so this runs their class statement alone.
    """
    from pydantic import Field

    from fedcausal_app.settings.schema import Options

    module, _, name = (METHODS[owner].path if owner in METHODS else RULES[owner][0]).partition(":")
    tree = ast.parse(Path(__file__).with_name(f"{module}.py").read_bytes())
    classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
    if not (named := re.search(r"options_type = (\w+Options)", ast.unparse(classes[name]))):
        return Options
    scope: dict[str, Any] = {"Field": Field, "Literal": Literal, "Options": Options}
    exec(compile(ast.Module([classes[named[1]]], []), module, "exec", dont_inherit=True), scope)
    return cast(type[Options], scope[named[1]])


def check_options(settings: Settings, own: type[FedAvg] | None = None) -> None:
    """Check every method's keys, so one file can serve several. `own` is a user's method."""
    from fedcausal_app.settings.schema import unknown_key

    if settings.server_rule not in ("auto", *RULES):
        raise unknown("server rule", settings.server_rule, RULES)
    for key in settings.options:
        owner = key.partition(".")[0]
        if owner == "dp" or (own and owner == own.name):
            continue
        if owner not in METHODS | RULES:
            known = own.options_type.describe(f"{own.name}.") if own else {}
            raise unknown_key(key, [*describe_options(), *known])
        options_type(owner).parse(settings.options_of(owner), f"{owner}.")


def describe_options() -> dict[str, tuple[Any, str]]:
    """The default and meaning of each built-in method's and rule's own keys."""
    from fedcausal_app.settings.schema import Privacy

    return Privacy.describe("dp.") | {
        key: description
        for name in METHODS | RULES
        for key, description in options_type(name).describe(f"{name}.").items()
    }


def create(settings: Settings) -> FedAvg:
    chosen = load(settings.algorithm)
    check_options(settings, chosen)
    if not settings.is_private:
        return chosen(settings)
    from fedcausal_app.methods.privacy_forms import private_form

    return private_form(chosen, settings)
