"""All that the server knows after a round: what a checkpoint stores."""

from dataclasses import dataclass, field
from typing import Any

from fedcausal_app.arrays import Arrays
from fedcausal_app.evaluation.metrics import Metrics
from fedcausal_app.evaluation.selection import is_better, mean_over_sites
from fedcausal_app.methods.rounds import ServerState


@dataclass(frozen=True)
class KeptRound:
    number: int
    validation: Metrics
    weights: Arrays


@dataclass
class History:
    """Sites score a round's weights when they next receive them, so scores lag by a round."""

    state: ServerState
    records: list[dict[str, Any]] = field(default_factory=list)  # the scored rounds
    unscored: dict[str, Any] | None = None  # the round that made `state`, until it is scored
    kept: KeptRound | None = None

    @property
    def rounds_done(self) -> int:
        latest = self.unscored or (self.records[-1] if self.records else {"round": 0})
        return int(latest["round"])

    def add_scores(self, scores: dict[str, Metrics]) -> None:
        """Complete the unscored round with its validation, if any, and keep it if it is best."""
        if self.unscored is None:
            return
        record, self.unscored = self.unscored, None
        record["validation"] = mean_over_sites(scores.values()) or None
        for site, metrics in scores.items():
            record["sites"].setdefault(site, {})["validation"] = metrics
        self.records.append(record)
        if scores and (not self.kept or is_better(record["validation"], self.kept.validation)):
            self.kept = KeptRound(record["round"], record["validation"], self.state.weights)
