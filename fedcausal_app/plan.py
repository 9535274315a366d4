"""What every site must know of a run."""

import json
from dataclasses import asdict, dataclass
from typing import Self

from fedcausal_app.models.frozen import Encoder
from fedcausal_app.preprocessing import Preprocessing
from fedcausal_app.settings import Settings


@dataclass(frozen=True)
class Plan:
    run_id: str  # our own, because Flower's changes when a run is submitted again
    settings: Settings
    preprocessing: Preprocessing
    encoder: Encoder | None = None  # if the backbone is frozen

    def to_json(self) -> str:
        backbone = asdict(self.preprocessing), self.encoder and asdict(self.encoder)
        return json.dumps([self.run_id, self.settings.to_flat(), *backbone])

    @classmethod
    def from_json(cls, text: str) -> Self:
        run_id, settings, preprocessing, encoder = json.loads(text)
        backbone = Preprocessing(**preprocessing), encoder and Encoder.from_dict(encoder)
        return cls(run_id, Settings.from_flat(settings), *backbone)
