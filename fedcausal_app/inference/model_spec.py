"""`ModelSpec`: what `model.json` holds, and the network that it describes."""

import math
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from PIL.Image import Resampling
from pydantic import AfterValidator, BaseModel, Field, model_validator

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.common.names import spellings
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.common.windows import Scale, Window
from fedcausal_app.datasets.images.picture import CT_WINDOW
from fedcausal_app.datasets.images.reader import Reader
from fedcausal_app.inference.site_fit import SiteSummary
from fedcausal_app.methods import registry
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.models import reads_feature_files
from fedcausal_app.models.attention import CaseBackbone
from fedcausal_app.models.backbones import Backbone, build_backbone
from fedcausal_app.models.classifier import Classifier
from fedcausal_app.models.frozen import CachedBackbone, Encoder
from fedcausal_app.models.heads import HEADS
from fedcausal_app.models.interventions import FAMILIES
from fedcausal_app.models.refit import Decision
from fedcausal_app.models.tuning import TunedBackbone
from fedcausal_app.models.views import Views
from fedcausal_app.settings.schema import Settings, TrainingSettings
from fedcausal_app.tasks import MultiLabel, SingleLabel

TrainedPart = Literal["head", "lora", "last-blocks", "all"]
NumberFormat = Literal["fp32", "bf16", "fp16", "int8"]
# What a user's hooks may read while its model is loaded. None of them names code or a path.
RUN_SETTINGS = TrainingSettings.describe().keys() - {
    *("method", "base-method", "alone", "backbone", "descriptions", "start-from", "continuation"),
    *("frozen", "tune", "predict-views", "average-views"),  # which other fields give
}


def _checked_preprocessing(value: Preprocessing) -> Preprocessing:
    if not (1 <= value.size <= 4096 and 0 < value.crop <= 1):
        raise ValueError("its size must be from 1 to 4096, and its crop above 0 and at most 1")
    if not (len(value.mean) == len(value.std) == 3 and min(value.std) > 0):
        raise ValueError("it needs a mean and a positive std for each of three channels")
    if value.interpolation not in map(str.lower, Resampling.__members__):
        raise ValueError(f"{value.interpolation!r} is no interpolation")
    return value


def _checked_views(views: Views) -> Views:
    strengths = views.mix.strengths if views.mix else ()
    if not (0 <= views.predict <= 64 and all(n in FAMILIES and 0 < s <= 1 for n, s in strengths)):
        raise ValueError("it needs at most 64 views, of known interventions")
    return views


class HeadSpec(BaseModel, frozen=True):
    """A built-in classifier: its name in `HEADS`, and its arguments."""

    kind: str
    arguments: dict[str, bool | int | None]


class ReaderSpec(BaseModel, frozen=True, allow_inf_nan=False):
    """How files become 8-bit images. `Reader` explains each field."""

    window: Window | None = None
    scales: tuple[Scale, ...] = ()
    pinned: Scale | None = None
    ct_window: Window | None = CT_WINDOW
    microns_per_pixel: float = Field(default=0.5, ge=0)
    case_depth: int = Field(default=0, ge=-1)  # as the setting
    follows_presentation_shape: bool = True
    per_image_window: bool = False
    eight_bit_colour: bool = False

    @classmethod
    def of(cls, reader: Reader) -> Self:
        """The inverse of `build`."""
        return cls.model_validate(vars(reader) | {"scales": reader.known})

    def build(self) -> Reader:
        """The reader that reads each new image by itself, as the model's run read its own."""
        return Reader(
            self.window,
            self.scales,
            self.pinned,
            measures=False,
            ct_window=self.ct_window,
            microns_per_pixel=self.microns_per_pixel,
            follows_presentation_shape=self.follows_presentation_shape,
            per_image_window=self.per_image_window,
            eight_bit_colour=self.eight_bit_colour,
        )


class ModelSpec(BaseModel, frozen=True, allow_inf_nan=False):
    """All that loading a model needs, beside the files of arrays that its hashes pin."""

    classes: list[str] = Field(min_length=2)
    task: SingleLabel | MultiLabel = Field(default=SingleLabel(), discriminator="kind")
    method: str  # a built-in method's name, or a user's `module:Class`
    options: dict[Annotated[str, Field(pattern=r"\.")], Any]  # that method's, as `NAME.KEY`
    run_settings: dict[str, Any] = {}  # those of `RUN_SETTINGS`, for a user's method
    head: HeadSpec | None  # None for a user's method, whose `build_model` gives it

    backbone: str
    image_tower_only: bool = False  # see `find_network`
    encoder: Encoder | None  # the pretrained weights, unless all of them trained
    trains: TrainedPart
    lora_rank: int = Field(ge=1, le=256)
    tuned_blocks: int = Field(ge=1)
    precision: NumberFormat = "fp32"  # in which it was tested

    reader: ReaderSpec
    preprocessing: Annotated[Preprocessing, AfterValidator(_checked_preprocessing)]
    interventions: tuple[str, ...]  # that it trained under, as the setting names them
    views: Annotated[Views, AfterValidator(_checked_views)]  # its test-time augmentation
    adapt: bool

    weights_sha256: str
    temperature: float = Field(1.0, gt=0)  # fitted at the sources
    prevalence: list[Annotated[float, Field(gt=0, lt=1)]] = []  # of each finding, at the sources
    familiar_sha256: str | None = None
    site: SiteSummary | None = None  # what `calibrate` added
    site_sha256: str | None = None
    skipped: list[str] = []  # what its run could not fit, in sentences
    trained_on: list[str] = []  # whose data is in it. Empty if that was not recorded

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.classes != list(spellings(self.classes).values()):
            raise ValueError("its classes are not in the order of the model's outputs")
        if (self.encoder is None) != (self.trains == "all"):
            raise ValueError("it needs an encoder unless all weights trained, and only then")
        if self.encoder and self.encoder.preprocessing != replace(self.preprocessing, fit="own"):
            raise ValueError("its preprocessing is not its encoder's")
        if self.task.has_cases and self.trains != "head":
            raise ValueError("a model of cases needs a frozen encoder")
        findings = self.classes if self.task.is_multi_label else []
        if self.prevalence and len(self.prevalence) != len(findings):
            raise ValueError("it needs a prevalence for each finding, or none")
        if not self.is_users and not (self.head and self.head.kind in HEADS):
            raise ValueError(f"its head is none of {', '.join(HEADS)}")
        return self

    @property
    def is_users(self) -> bool:
        """Whether a user's own method trained it, whose code it then needs."""
        return ":" in self.method

    @property
    def decision(self) -> Decision:
        """The rule that gives labels and sets.

        Until a site sets its own, a finding's threshold is its prevalence. That gives the best
        balanced accuracy, if its probabilities are right.
        """
        if self.site:
            return self.site.decision(self.classes)
        if not self.task.is_multi_label:
            return Decision()
        shares = self.prevalence or [0.5] * len(self.classes)
        return Decision(thresholds=tuple(map(math.log, shares)))

    def build(self, weights: Arrays) -> tuple[Classifier, Views]:
        """The network with these weights, ready to predict, and the views that it averages."""
        encoder = self.encoder and replace(self.encoder, name=self.backbone)
        backbone, views = self._backbone(encoder), self.views
        if self.head and not self.is_users:
            network = HEADS[self.head.kind](backbone, len(self.classes), **self.head.arguments)
        else:
            method = self._users_method()
            network, views = method.build_model(backbone, self.classes), method.views
        network.task = self.task
        network.set_weights(weights)
        if isinstance(backbone, TunedBackbone):
            backbone.merge()
        elif encoder and not self.task.has_cases:
            network.backbone = encoder.load()
        elif encoder and not reads_feature_files(encoder.name):
            backbone.network = encoder.load()
        return network, views

    def _backbone(self, encoder: Encoder | None) -> Backbone:
        """As it was in training, so that the stored weights have the same names."""
        if not encoder:
            return build_backbone(
                self.backbone, self.preprocessing, image_tower_only=self.image_tower_only
            )
        if self.trains == "head":
            return (CaseBackbone if self.task.has_cases else CachedBackbone)(encoder)
        return TunedBackbone(encoder.load(), self.trains, self.lora_rank, self.tuned_blocks)

    def _users_method(self) -> FedAvg:
        """With the settings of its run's model and training."""
        stored = {key: value for key, value in self.run_settings.items() if key in RUN_SETTINGS}
        views = "average-views" if self.views.with_image else "predict-views"
        flat = {
            "method": self.method,
            "task": self.task.name,
            "backbone": self.backbone,
            "frozen": self.trains == "head",
            "tune": "auto" if self.trains == "all" else self.trains,
            "lora-rank": self.lora_rank,
            "tuned-blocks": self.tuned_blocks,
            "interventions": self.interventions,
            views: self.views.predict,
        }
        return registry.create(Settings.from_flat(stored | flat | self.options))
