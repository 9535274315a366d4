"""What every site must know of a run."""

import json
from dataclasses import asdict, dataclass
from typing import Self

from fedcausal_app.preprocessing import Preprocessing
from fedcausal_app.settings import Settings


@dataclass(frozen=True)
class Plan:
    run_id: str  # our own, because Flower's changes when a run is submitted again
    settings: Settings
    preprocessing: Preprocessing

    def to_json(self) -> str:
        return json.dumps([self.run_id, self.settings.to_flat(), asdict(self.preprocessing)])

    @classmethod
    def from_json(cls, text: str) -> Self:
        run_id, settings, preprocessing = json.loads(text)
        return cls(run_id, Settings.from_flat(settings), Preprocessing(**preprocessing))
