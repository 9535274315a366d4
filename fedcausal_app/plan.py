"""What every site must know of a run."""

import json
from dataclasses import asdict, dataclass
from typing import Self

from fedcausal_app.models import is_published
from fedcausal_app.models.backbones import Backbone, build_backbone
from fedcausal_app.models.frozen import CachedBackbone, Encoder, describe_encoder
from fedcausal_app.models.libraries import find_network
from fedcausal_app.models.seeding import seeded
from fedcausal_app.preprocessing import Preprocessing
from fedcausal_app.seeds import derive_seed
from fedcausal_app.settings import Settings
from fedcausal_app.settings.schema import OWN

_HEAVY_SIZE = 96


@dataclass(frozen=True)
class Plan:
    run_id: str  # our own, because Flower's changes when a run is submitted again
    settings: Settings
    preprocessing: Preprocessing
    encoder: Encoder | None = None  # if the backbone is frozen
    weights_sha256: str = ""  # by which a deployed site finds its own copy of the backbone

    @property
    def is_heavy(self) -> bool:
        """Whether the backbone's arithmetic outweighs all else in a step."""
        return is_published(self.settings.backbone) and self.preprocessing.size >= _HEAVY_SIZE

    def to_json(self) -> str:
        backbone = asdict(self.preprocessing), self.encoder and asdict(self.encoder)
        return json.dumps([self.run_id, self.settings.to_flat(), *backbone, self.weights_sha256])

    @classmethod
    def from_json(cls, text: str) -> Self:
        run_id, settings, preprocessing, encoder, weights = json.loads(text)
        backbone = Preprocessing(**preprocessing), encoder and Encoder.from_dict(encoder)
        return cls(run_id, Settings.from_flat(settings), *backbone, weights)


def make_plan(run_id: str, settings: Settings, is_remote: bool) -> tuple[Plan, Backbone | None]:
    """The plan, and the backbone that the run starts from: a stand-in, if it is frozen."""
    if settings.backbone == OWN:
        return Plan(run_id, settings, Preprocessing(settings.image_size or 1)), None
    chosen = settings.backbone, settings.image_size, settings.pretrained, settings.compatibility
    encoder = describe_encoder(*chosen) if settings.frozen else None
    with seeded(derive_seed(settings.seed, "backbone")):
        backbone = CachedBackbone(encoder) if encoder else build_backbone(*chosen)
    has_files = "local-dir:" in settings.backbone or settings.pretrained
    is_pinned = has_files and is_published(settings.backbone)
    pin = find_network(settings.backbone).identify()[0] if is_pinned and is_remote else ""
    return Plan(run_id, settings, backbone.preprocessing, encoder, pin), backbone
