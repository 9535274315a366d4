"""What every site must know of a run."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.common.seeds import derive_seed
from fedcausal_app.models import is_published
from fedcausal_app.models.backbones import Backbone, build_backbone
from fedcausal_app.models.frozen import CachedBackbone, Encoder, describe_encoder
from fedcausal_app.models.libraries import find_network
from fedcausal_app.models.seeding import seeded
from fedcausal_app.models.tuning import TunedBackbone
from fedcausal_app.settings import Settings
from fedcausal_app.settings.schema import OWN

_HEAVY_SIZE = 96


@dataclass(frozen=True)
class Plan:
    """The settings, and what the server has found out about their backbone."""

    run_id: str  # our own, because Flower's changes when a run is submitted again
    settings: Settings
    preprocessing: Preprocessing
    encoder: Encoder | None = None  # if the backbone is frozen or tuned
    weights_sha256: str = ""  # by which a deployed site finds its own copy of the backbone
    scales: tuple[tuple[float, ...], ...] = ()  # of the sources' deep images, for deployed targets
    # The run's settings before it chose anything, on which a site's owner decides.
    asked: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def is_heavy(self) -> bool:
        """Whether the backbone's arithmetic outweighs all else in a step."""
        return is_published(self.settings.backbone) and self.preprocessing.size >= _HEAVY_SIZE

    def to_json(self) -> str:
        """The plan as every request holds it."""
        return json.dumps(asdict(self) | {"settings": self.settings.to_flat()})

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Undo `to_json`."""
        found = json.loads(text)
        found["settings"] = Settings.from_flat(found["settings"])
        found["preprocessing"] = Preprocessing(**found["preprocessing"])
        found["encoder"] = found["encoder"] and Encoder.from_dict(found["encoder"])
        found["scales"] = tuple(map(tuple, found["scales"]))
        return cls(**found)


def make_plan(run_id: str, settings: Settings, is_remote: bool) -> tuple[Plan, Backbone | None]:
    """The plan, and the backbone that the run starts from: a stand-in, if it is frozen."""
    if settings.backbone == OWN:
        return Plan(run_id, settings, Preprocessing(settings.image_size or 1)), None
    chosen = settings.backbone, settings.image_size, settings.pretrained, settings.compatibility
    encoder = describe_encoder(*chosen) if settings.frozen or settings.is_tuned else None
    with seeded(derive_seed(settings.seed, "backbone")):
        backbone = backbone_over(encoder, settings) if encoder else build_backbone(*chosen)
    has_files = "local-dir:" in settings.backbone or settings.pretrained
    is_pinned = has_files and is_published(settings.backbone)
    pin = find_network(settings.backbone).identify()[0] if is_pinned and is_remote else ""
    preprocessing = replace(backbone.preprocessing, fit=settings.fitting)
    return Plan(run_id, settings, preprocessing, encoder, pin), backbone


def backbone_over(encoder: Encoder, settings: Settings) -> Backbone:
    """The model's backbone where the pretrained weights stay frozen. It holds none of them."""
    return TunedBackbone(encoder.load(), settings) if settings.is_tuned else CachedBackbone(encoder)
