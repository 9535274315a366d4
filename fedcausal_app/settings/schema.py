"""Every setting that is not one method's own, with its type, range and default."""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    model_validator,
)

from fedcausal_app.errors import InputError
from fedcausal_app.settings import families
from fedcausal_app.settings.listing import Listing, with_listing
from fedcausal_app.settings.options import Options, below
from fedcausal_app.settings.values import (
    AutoSwitch,
    Chances,
    Classes,
    Counts,
    Device,
    FitChoice,
    Names,
    Precision,
    Prompt,
    WindowChoice,
)

LOCAL_ENGINES = ("ray", "inline")
# Kinds of run to measure a federation against. Each trains with `base-method`.
REFERENCE_METHODS = {
    "local": "Each source trains alone: what no federation would give.",
    "pooled": "All sources' images as one site: what sharing them would give.",
}
GROUPS = ("columns", "descriptions", "dp", "labels")  # the prefixes of keys that are no method's
AT_SITES = "at-sites"  # stands for `data` where each site brings its own
# Keys or prefixes that are refused, each with what to do in its place.
REMOVED = {
    "compatibility": "Stored runs need none. To repeat an old result, install that release.",
    "dp.classes": "Give the names as 'classes'.",
    "fedcausal.leave-out": "Leave it out: nothing is chosen on left-out sources.",
    "if-tuned": "Set tune=lora, and give the setting without that prefix.",
}
OWN = "own"  # stands for `backbone` where each site brings its own
# The two keys of a pair answer one question, so only one of them can be set.
RIVALS = [
    ("local-steps", "local-epochs"),
    ("clients", "clients-per-domain"),
    ("dirichlet", "classes-per-client"),
]


def check_not_removed(keys: Iterable[str]) -> None:
    """Refuse a setting that no longer exists, and name what replaces it."""
    for key in keys:
        if advice := REMOVED.get(key) or REMOVED.get(key.partition(".")[0]):
            raise InputError(f"The setting {key!r} has been removed. {advice}")


class Privacy(Options):
    """Differential privacy. Users write its keys as `dp.epsilon`."""

    epsilon: float = Field(gt=0, le=1e4, description="ε of the whole run. Unset: no noise.")
    delta: float = Field(1e-6, gt=0, lt=1, description="δ. Keep it far below 1 / images.")
    unit: Literal["auto", "image", "site"] = Field(
        "auto", description="What is protected. `auto`: each image, where the method allows it."
    )
    clip: float = Field(
        1.0, gt=0, description="Greatest length of a site's update, or of an image's gradient."
    )


class CommonSettings(Options):
    """What every part of a run may depend on."""

    method: str = Field(
        "auto", description="A name or `package.module:Class`. `auto`: the card's, or `fedcausal`."
    )
    base_method: str = Field("auto", description="The method that `local` and `pooled` run.")
    alone: str | None = Field(None, description="Train this source alone, as `local` does each.")
    seed: int = Field(0, ge=0, lt=2**63, description="Every random stream derives from it.")
    # The keys with a dot, such as `feduni.beta` and `dp.epsilon`.
    options: dict[str, Any] = Field({}, exclude=True)

    def options_of(self, prefix: str) -> dict[str, Any]:
        """The values given as `prefix.KEY`, by `KEY`, not yet validated."""
        return below(prefix, self.options)

    @property
    def algorithm(self) -> str:
        """The method that trains: `base-method` for `local` and `pooled`, and else `method`."""
        return self.base_method if self.method in REFERENCE_METHODS else self.method

    @property
    def is_federated(self) -> bool:
        """False if the sources train each alone, or as one pooled site."""
        return not self.alone and self.method not in REFERENCE_METHODS


class DataSettings(Listing, CommonSettings):
    """Which images there are, and how they are divided among sites."""

    data: str = Field(
        "colored-digits",
        description="A folder, a label file, a card's name or `package.module:dataset`.",
    )
    classes: Classes = Field(
        (), description="The agreed class names. Unset: the federation's, or the data's own."
    )
    target: Names = Field((), description="Domains that only test the kept model.")
    domains: Names = Field((), description="Use only these domains. Unset: all.")
    clients: int | None = Field(
        None, ge=1, le=100_000, description="Training sites in all. Unset: one for each domain."
    )
    clients_per_domain: Counts = Field(
        (), description="One number, or one for each source domain. Replaces `clients`."
    )
    dirichlet: float | None = Field(
        None, ge=1e-3, description="α of the label skew among a domain's clients. Small is uneven."
    )
    classes_per_client: int | None = Field(
        None, ge=1, description="Give each client only this many classes."
    )
    images_per_domain: int | None = Field(
        None, ge=2, description="Use only this many images of each source domain."
    )
    validation_share: float = Field(
        0.2, gt=0, lt=1, description="Share of each site's images that picks the round."
    )
    test_share: float = Field(
        0.0, ge=0, lt=1, description="Share of each source domain that is tested like a target."
    )
    duplicates: Literal["keep", "drop"] = Field(
        "keep", description="`drop` keeps one of each picture at a source. No test counts copies."
    )
    near_duplicates: bool = Field(
        True, description="Count re-saved, resized, mirrored and turned pictures as copies."
    )
    shared_patient_numbers: bool = Field(
        False,
        description="Numbers that most sites' patients share, such as `P007`, mean one patient.",
    )
    fit: FitChoice = Field(
        "auto", description="How a picture becomes square. `auto` squeezes long ones whole."
    )
    window: WindowChoice = Field(
        "auto",
        description="LOW,HIGH of deep images. `auto`: the sources'. `each`: each site's own.",
    )
    microns_per_pixel: float = Field(
        0.5, ge=0, le=100, description="Of a slide's tiles. 0: the slide's own pixels."
    )
    max_unreadable: float = Field(
        0.2, ge=0, le=1, description="Stop if more than this share of a domain cannot be read."
    )
    source_p: Chances = Field(
        (0.85, 1.0),
        description="How often a benchmark's shortcut holds at a source: one, or a range.",
    )
    test_p: Chances = Field(
        tuple(tenth / 10 for tenth in range(11)), description="How often it holds in each test."
    )
    severity: int = Field(5, ge=0, le=5, description="CIFAR-C's corruption level. 0: all five.")

    @property
    def fixed_window(self) -> tuple[float, float] | None:
        """The two numbers of `window`, if it has them."""
        low, _, high = self.window.partition(",")
        return (float(low), float(high)) if high else None


class ModelSettings(CommonSettings):
    """The backbone, and how it predicts."""

    backbone: str = Field(
        "auto", description="`auto`: DINOv2 for `fedcausal` and tuning; else SigLIP or a ResNet-18."
    )
    frozen: bool | None = Field(
        None, description="Keep the backbone fixed, and cache its features. Unset: by the method."
    )
    tune: Literal["auto", "head", "lora", "last-blocks"] = Field(
        "auto", description="What trains over frozen pretrained weights. `auto`: by the method."
    )
    lora_rank: int = Field(16, ge=1, le=256, description="The rank under `tune=lora`.")
    tuned_blocks: int = Field(2, ge=1, description="The blocks under `tune=last-blocks`.")
    depths: bool = Field(
        False, description="Read a frozen or tuned encoder at three depths. On for `fedcausal`."
    )
    pretrained: bool = Field(True, description="Give a library's backbone its published weights.")
    image_size: int | None = Field(
        None, ge=4, le=2048, description="Side in pixels. Unset: the backbone's own."
    )
    augment: Literal["auto", "none", "standard", "jitter", "interventions"] = Field(
        "auto", description="`auto`: any `interventions`; else from 64 px up, crops and mirrors."
    )
    interventions: Annotated[Names, AfterValidator(families.checked_interventions)] = Field(
        (), description="Families, as `stain,zoom:0.5`, or `none` or `recolour`. Unset: vetted."
    )
    preserve: Annotated[Names, AfterValidator(families.checked_preserve)] = Field(
        (), description="What carries the label and must not change, such as `colour,orientation`."
    )

    prompt: Prompt = Field(
        "a photo of a {}.", description="The sentence for a text tower. The class goes in its {}."
    )
    descriptions: dict[str, Annotated[str, Field(pattern=r"\S")]] = Field(
        {}, description="Words for classes in the prompt: a YAML file, or `descriptions.CLASS`."
    )

    predict_views: int = Field(
        0, ge=0, le=64, description="Predict from N counterfactuals of an image. `fedcausal` only."
    )
    average_views: int | None = Field(
        None, ge=0, le=64, description="Predict from an image and N views of it."
    )
    adapt: bool = Field(False, description="A new site adapts to its own unlabelled images.")

    @property
    def is_pretrained(self) -> bool:
        """Whether the backbone starts with published weights. Only a library's can."""
        return self.pretrained and ":" in self.backbone

    @property
    def has_words(self) -> bool:
        """Whether `prompt` or `descriptions` is set, which only a text tower can use."""
        return bool(self.descriptions) or "prompt" in self.model_fields_set

    @property
    def is_tuned(self) -> bool:
        """Whether a few weights train inside the frozen pretrained ones. `frozen` is then false."""
        return self.tune in ("lora", "last-blocks")

    @property
    def fine_tunes(self) -> bool:
        """Whether a pretrained backbone trains, in part or as a whole."""
        return self.is_pretrained and not self.frozen

    @property
    def trained_part(self) -> str:
        """What trains, once `frozen` is filled in: `head`, `lora`, `last-blocks` or `all`."""
        return self.tune if self.is_tuned else "head" if self.frozen else "all"

    @property
    def strengths(self) -> dict[str, float]:
        """The strength of each family that `interventions` names."""
        is_special = {families.NONE, families.RECOLOUR} & {*self.interventions}
        return {} if is_special else families.read_strengths(self.interventions)

    def preserves(self, family: str) -> bool:
        """Whether `preserve` rules out this family of interventions."""
        return bool({family, families.ASPECTS[family]} & {*self.preserve})

    @property
    def may_recolour(self) -> bool:
        """Whether `preserve` allows FedUni's generator, which changes colours and textures."""
        return not {"colour", "stain", "texture", "brightness"} & {*self.preserve}


class TrainingSettings(ModelSettings):
    """The rounds, and a site's steps within them."""

    rounds: int = Field(50, ge=0, description="Rounds of training. 0 tests the method's start.")
    start_from: str | None = Field(
        None, description="A run or a model whose weights to begin with."
    )
    continuation: bool = Field(
        False, description="Keep the choices of `start-from`, and train briefly: `update --add`."
    )
    fraction_train: float = Field(
        1.0, gt=0, le=1, description="Share of the sites that train in a round. All validate."
    )
    validate_every: int = Field(
        1, ge=1, description="Score only every Nth round and the last. No other can be kept."
    )
    select_by: Literal["auto", "balanced", "accuracy", "auc", "minority"] = Field(
        "auto", description="The score that picks rounds and settings. `auto`: `balanced`."
    )
    server_rule: str = Field(
        "auto", description="Joins the updates: see `fedcausal list rules`. `auto`: by the method."
    )
    weighting: Literal["auto", "examples", "equal"] = Field(
        "auto", description="A site's weight in the average. `auto`: as in the method's paper."
    )
    balance: Literal["none", "cells"] = Field(
        "none", description="`cells` gives each class at each site about the same weight."
    )
    clip_norm: float | None = Field(
        None, gt=0, description="Shorten each site's change of the weights to this length."
    )
    local_steps: int | None = Field(
        None, ge=1, description="Batches for each site and round. Replaces `local-epochs`."
    )
    local_epochs: int | None = Field(
        None, ge=1, description="Passes over a site's images in a round. Neither set: one pass."
    )
    batch_size: int = Field(32, ge=1, description="Images in a training batch.")
    optimizer: Literal["adam", "sgd"] = Field("adam", description="A new one in each round.")
    lr: float = Field(5e-4, gt=0, description="Learning rate.")
    lr_schedule: Literal["constant", "cosine"] = Field(
        "constant", description="`cosine` lowers the rate from round to round, toward zero."
    )
    momentum: float = Field(0.9, ge=0, lt=1, description="SGD's momentum, or Adam's first beta.")
    adam_beta2: float = Field(0.999, ge=0, lt=1, description="Adam's second beta.")
    weight_decay: float = Field(0.0, ge=0, description="L2 penalty, added to the gradient.")
    batch_norm: Literal["batch", "fixed"] = Field(
        "batch", description="`fixed` trains with a pretrained backbone's own statistics."
    )


class EngineSettings(Options):
    """Where the sites run, and how long the server waits for them."""

    engine: str = Field(
        "ray",
        description="`ray` simulates; `inline` stays in one process; or a deployment's connection.",
    )
    cluster: str | None = Field(None, description="Address of a Ray cluster to simulate on.")
    sites: Names = Field((), description="Deployed sites that take part. Unset: all registered.")
    quorum: float | None = Field(
        None,
        gt=0,
        description="A share or number of sites that a round needs. Unset: half; all if secure.",
    )
    round_timeout: float | None = Field(
        None, gt=0, description="Seconds to wait for a reply. Unset: an hour if deployed, else all."
    )
    connect_timeout: float = Field(
        300, ge=0, description="Seconds to wait for sites that are not connected."
    )

    def quorum_of(self, asked: int) -> int:
        """How many of the sites that were asked must answer."""
        quorum = self.quorum or 0.5
        wanted = int(quorum) if quorum > 1 else math.ceil(quorum * asked - 1e-9)
        return min(max(wanted, 1), asked)


class HardwareSettings(Options):
    """What a site computes on."""

    device: Device = Field("auto", description="`auto` takes CUDA, then MPS, then the CPU.")
    precision: Precision = Field(
        "auto", description="The backbone's number format. `auto`: half where that is quicker."
    )
    threads: int | None = Field(
        None, ge=1, le=1024, description="CPU threads for each site. Unset: a share of the cores."
    )
    micro_batch: int | None = Field(
        None, ge=1, description="Most images in memory at once. A batch's gradients are summed."
    )
    deterministic: bool = Field(False, description="Make CUDA repeat exactly. It can be slower.")


class PrivacySettings(CommonSettings):
    """The privacy modes."""

    secure_aggregation: AutoSwitch = Field(
        None,
        description="The server sees only sums. `auto`: on in a deployment of two or more sources.",
    )

    @property
    def dp(self) -> Privacy | None:
        """The `dp.*` settings, or `None` without differential privacy.

        Their `unit` may be `auto`, except in the `settings` of a method from `registry.create`.
        """
        if not (given := self.options_of("dp")):
            return None
        if "epsilon" not in given and given.keys() <= Privacy.model_fields.keys():
            raise InputError(f"'dp.{min(given)}' does nothing without a budget. Set 'dp.epsilon'.")
        return Privacy.parse({"epsilon": 1} | given, "dp.")  # so that a misspelt key is told first

    @property
    def is_private(self) -> bool:
        """Whether secure aggregation or differential privacy is on."""
        return bool(self.secure_aggregation or self.dp)


class Settings(PrivacySettings, HardwareSettings, EngineSettings, TrainingSettings, DataSettings):
    """What a run was asked for. `given` has the keys that were set; the rest show defaults.

    A function that needs only one group of them names that group's class in its signature.
    """

    report: bool = Field(True, description="Write `report.html` when the run ends.")
    report_images: bool = Field(False, description="Let the report show some of the images.")
    tensorboard: bool = Field(False, description="Log each round to `tensorboard/` in the folder.")
    mlflow: bool = Field(False, description="Log the run to MLflow.")
    preset: str | None = Field(
        None, description="A named set of settings: `cpu`, `paper` or `joined`."
    )
    profile: str | None = Field(None, description="A named kind of site: `cpu` or `gpu`.")
    out: str = Field("", description="The run's folder. Unset: a new one under `runs/`.")

    _defaulted: frozenset[str] = frozenset()  # keys with a dot that hold a default

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for pair in RIVALS:
            if all(getattr(self, key.replace("-", "_")) for key in pair):
                raise ValueError(f"Set either {pair[0]!r} or {pair[1]!r}, not both")
        if self.validation_share + self.test_share >= 1:
            raise ValueError("'validation-share' and 'test-share' leave nothing to train on")
        if self.frozen and self.augment in ("standard", "jitter", "interventions"):
            raise ValueError("A frozen backbone sees each image once. Unset 'augment' or 'frozen'")
        if self.frozen is False and self.tune == "head":
            raise ValueError("tune=head keeps the backbone frozen. Unset 'frozen' or 'tune'")
        if self.augment == "jitter" and not self.may_recolour:
            raise ValueError("augment=jitter changes what 'preserve' names. Set augment=standard")
        ruled_out = [family for family in self.strengths if self.preserves(family)]
        if self.interventions == (families.RECOLOUR,) and not self.may_recolour:
            ruled_out = [families.RECOLOUR]
        if ruled_out:
            raise ValueError(f"'preserve' rules out {ruled_out[0]}. Take it out of 'interventions'")
        if self.predict_views and self.average_views:
            raise ValueError("Set either 'predict-views' or 'average-views', not both")
        if self.quorum and self.quorum > 1 and self.quorum % 1:
            raise ValueError("'quorum' must be a share up to 1, or a whole number of sites")
        if self.continuation and not self.start_from:
            raise ValueError("'continuation' needs 'start-from'. Name a run, or unset it")
        if self.cluster and self.engine != "ray":
            raise ValueError("'cluster' is for the engine 'ray'. Unset one of the two")
        if self.alone and self.method in REFERENCE_METHODS:
            raise ValueError(f"{self.method} chooses its own sites. Unset 'alone'")
        if {self.method, self.base_method.partition("+")[0]} <= REFERENCE_METHODS.keys():
            raise ValueError(f"'base-method' cannot be {self.base_method}. Name one that trains")
        is_private = self.secure_aggregation or self.options_of("dp")
        if is_private and self.method in REFERENCE_METHODS:
            raise ValueError(
                f"{self.method} has no federation to protect. Unset 'secure-aggregation' and 'dp.*'"
            )
        return self

    def to_flat(self) -> dict[str, Any]:
        """The settings as users write them."""
        flat = self.model_dump(mode="json", by_alias=True, exclude={"descriptions", "labels"})
        texts = {f"descriptions.{name}": text for name, text in self.descriptions.items()}
        columns = {f"columns.{role}": name for role, name in self.columns if name}
        labels = {f"labels.{word}": name for word, name in self.labels.items()}
        return flat | columns | labels | texts | self.options

    def given(self) -> dict[str, Any]:
        """The part of `to_flat` that was set. Defaults for the rest may follow from the plan."""
        keys = {Settings.model_fields[name].alias for name in self.model_fields_set}
        return {
            key: value
            for key, value in self.to_flat().items()
            if ("." in key or key in keys) and key not in self._defaulted
            if value not in (None, "", [])
        }

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """A validated copy with these flat settings set."""
        copy = self.from_flat(self.to_flat() | dict(changes))
        return copy.with_given([*self.given(), *changes])

    def with_given(self, keys: Iterable[str]) -> Self:
        """The same values, of which only these keys count as set."""
        keys = set(keys)
        fields = {key.replace("-", "_") for key in keys if "." not in key}
        copy = self.model_construct(fields, **dict(self))
        copy._defaulted = frozenset(self.options.keys() - keys)
        return copy

    @classmethod
    def from_flat(cls, values: Mapping[str, Any]) -> Self:
        """Validate settings as users write them. Unlike `resolve`, it applies no presets."""
        check_not_removed(values)
        values = with_listing(values)
        common = {key: value for key, value in values.items() if "." not in key}
        descriptions = below("descriptions", values)
        dotted = [key for key in values if "." in key and not key.startswith("descriptions.")]
        options = {key: values[key] for key in dotted}
        settings = cls.parse({"descriptions": descriptions, **common, "options": options})
        _ = settings.dp  # checks its keys
        return settings
