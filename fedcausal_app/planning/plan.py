"""What a run has decided, and what every site must know of it."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.common.seeds import derive_seed
from fedcausal_app.models import is_published, reads_feature_files
from fedcausal_app.models.attention import CaseBackbone
from fedcausal_app.models.backbones import Backbone, build_backbone
from fedcausal_app.models.frozen import CachedBackbone, Encoder, describe_encoder
from fedcausal_app.models.libraries import find_network
from fedcausal_app.models.seeding import seeded
from fedcausal_app.models.tuning import TunedBackbone
from fedcausal_app.settings import Settings
from fedcausal_app.settings.schema import OWN

_HEAVY_SIZE = 96
_SMALLEST = Preprocessing(8)  # enough to count images, until the backbone is described


@dataclass(frozen=True)
class Plan:
    """The settings with every decision made, and the description of their backbone."""

    settings: Settings
    run_id: str = ""  # our own, because Flower's changes when a run is submitted again
    preprocessing: Preprocessing = _SMALLEST
    encoder: Encoder | None = None  # if the backbone is frozen or tuned
    image_tower_only: bool = False  # see `find_network`
    weights_sha256: str = ""  # by which a deployed site finds its own copy of the backbone
    scales: tuple[tuple[float, ...], ...] = ()  # of the sources' deep images, for deployed targets
    # What a site's owner approves: the flat settings, with `auto` for those that the plan fills in.
    asked: dict[str, Any] = field(default_factory=dict, compare=False)
    reasons: tuple[str, ...] = field(default=(), compare=False)  # a sentence for each decision
    evaluates: str = ""  # the hash of a finished model's weights, if sites only score that
    is_draft: bool = False  # it awaits the survey, which is all that sites answer under it
    vets_interventions: bool = False  # the survey tries each family on the pretrained encoder

    @property
    def is_heavy(self) -> bool:
        """Whether the backbone's arithmetic outweighs all else in a step."""
        return is_published(self.settings.backbone) and self.preprocessing.size >= _HEAVY_SIZE

    def fits(self, task: str, features: str) -> bool:
        """Whether it is made for such data. Before the first roll call, it may not be."""
        backbone = self.settings.backbone
        expected = backbone if reads_feature_files(backbone) else ""
        return (task, features) == (self.settings.task_name, expected)

    def to_json(self) -> str:
        """The plan as every request holds it."""
        return json.dumps(asdict(self) | {"settings": self.settings.to_flat(), "reasons": ()})

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Undo `to_json`."""
        fields = json.loads(text)
        fields["settings"] = Settings.from_flat(fields["settings"])
        fields["preprocessing"] = Preprocessing(**fields["preprocessing"])
        fields["encoder"] = fields["encoder"] and Encoder.from_dict(fields["encoder"])
        fields["scales"] = tuple(map(tuple, fields["scales"]))
        return cls(**fields)


def with_backbone(plan: Plan, is_remote: bool = False) -> tuple[Plan, Backbone | None]:
    """The plan with its backbone described, and the backbone that the run starts from.

    That is a stand-in if it is frozen, and `None` if the sites bring their own.
    """
    settings = plan.settings
    if settings.backbone == OWN:
        return replace(plan, preprocessing=Preprocessing(settings.image_size or 1)), None
    is_known = plan.preprocessing != _SMALLEST
    size = replace(plan.preprocessing, fit="own") if is_known else settings.image_size
    named = settings.backbone, size, settings.pretrained
    alone = plan.image_tower_only
    has_encoder = settings.frozen or settings.is_tuned or plan.vets_interventions
    encoder = None
    if has_encoder:
        encoder = describe_encoder(*named, image_tower_only=alone, depths=settings.depths)
    with seeded(derive_seed(settings.seed, "backbone")):
        if encoder:
            backbone = backbone_over(encoder, settings)
        else:
            backbone = build_backbone(*named, image_tower_only=alone)
    pin = hash_of_files(settings.backbone, settings.pretrained) if is_remote else ""
    fit = plan.preprocessing.fit if is_known else settings.fit
    preprocessing = replace(backbone.preprocessing, fit=fit)
    described = replace(plan, preprocessing=preprocessing, encoder=encoder, weights_sha256=pin)
    return described, backbone


def hash_of_files(backbone: str, pretrained: bool) -> str:
    """`Plan.weights_sha256`. It is empty if the backbone is built without any file."""
    has_files = is_published(backbone) and (pretrained or "local-dir:" in backbone)
    return find_network(backbone).identify()[0] if has_files else ""


def backbone_over(encoder: Encoder, settings: Settings) -> Backbone:
    """The model's backbone where the pretrained weights stay frozen. It holds none of them."""
    if not settings.is_tuned:
        return (CaseBackbone if settings.has_cases else CachedBackbone)(encoder)
    return TunedBackbone(encoder.load(), settings.tune, settings.lora_rank, settings.tuned_blocks)
