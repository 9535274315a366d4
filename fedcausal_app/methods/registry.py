"""Find a method by name. Its module, and torch with it, is imported only when needed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from fedcausal_app.errors import InputError, import_named, unknown

if TYPE_CHECKING:
    from fedcausal_app.methods.fedavg import FedAvg
    from fedcausal_app.settings import Settings

# The backbone that a method has by default:
# - trained: one that it trains
# - frozen: a frozen one
# - either: a frozen one, if it has pretrained weights
# - clip: a frozen CLIP, on a card too
Family = Literal["trained", "frozen", "either", "clip"]


class Entry(NamedTuple):
    path: str  # below this package
    family: Family
    summary: str


METHODS = {
    "fedcausal": Entry(
        "fedcausal:FedCausal",
        "either",
        "Start from the closed form; weigh counterfactuals by need.",
    ),
    "feduni": Entry(
        "feduni:FedUni", "trained", "Train on private counterfactuals, and mask inactive features."
    ),
    "caufed-clip": Entry(
        "caufed_clip:CauFedCLIP", "clip", "Infer a concept under prompts, and predict from it."
    ),
    "fedavg": Entry("fedavg:FedAvg", "trained", "Average the sites' weights."),
    "fed3r": Entry("fed3r:Fed3R", "frozen", "Solve the pooled ridge regression, with no training."),
    "zero-shot": Entry("zero_shot:ZeroShot", "clip", "CLIP with the class names, as it comes."),
    "fedclip": Entry("fedclip:FedCLIP", "clip", "Learn a mask over CLIP's image features."),
    "promptfl": Entry("promptfl:PromptFL", "clip", "Learn one prompt through CLIP's text encoder."),
    "faa-clip": Entry("faa_clip:FAACLIP", "clip", "FedCLIP, with sites aligned by an adversary."),
}


def family(name: str) -> Family:
    if name not in METHODS and ":" not in name:
        raise unknown("method", name, METHODS)
    return METHODS[name].family if name in METHODS else "trained"


def load(name: str) -> type[FedAvg]:
    from fedcausal_app.methods.fedavg import FedAvg

    family(name)
    path = f"{__package__}.{METHODS[name].path}" if name in METHODS else name
    found = import_named("method", name, path)
    if not (isinstance(found, type) and issubclass(found, FedAvg)):
        raise InputError(f"{name!r} is not a method. Derive it from {FedAvg.__module__}:FedAvg.")
    return found


def describe_options() -> dict[str, tuple[Any, str]]:
    """The default and meaning of each built-in method's own keys."""
    return {
        key: description
        for name in METHODS
        for key, description in load(name).options_type.describe(f"{name}.").items()
    }


def create(settings: Settings) -> FedAvg:
    """The chosen method. Keys of other methods are checked too, so one file can serve several."""
    from fedcausal_app.settings.schema import unknown_key

    chosen = load(settings.method)
    for key in settings.options:
        owner = key.partition(".")[0]
        if owner == chosen.name:
            continue
        if owner not in METHODS:
            own = chosen.options_type.describe(f"{chosen.name}.")
            raise unknown_key(key, [*describe_options(), *own])
        load(owner).options_type.parse(settings.options_of(owner), f"{owner}.")
    return chosen(settings)
