"""All that the server knows after a round: what a checkpoint stores."""

from dataclasses import dataclass, field
from typing import Any

from fedcausal_app.common.arrays import Arrays
from fedcausal_app.evaluation.metrics import Metrics
from fedcausal_app.evaluation.selection import (
    is_better,
    mean_over_sites,
    selection_score,
    without_recalls,
)
from fedcausal_app.methods.rounds import ServerState

RoundRecord = dict[str, Any]  # a line of rounds.jsonl


@dataclass(frozen=True)
class KeptRound:
    """The best round so far, whose weights become the model."""

    number: int
    validation: Metrics | None  # withheld under differential privacy
    weights: Arrays


@dataclass
class History:
    """The latest state, each round's log, and the best round.

    Sites score a round's weights when they next receive them, so scores lag by a round.
    """

    state: ServerState
    records: list[RoundRecord] = field(default_factory=list)  # the scored rounds
    unscored: RoundRecord | None = None  # the round that made `state`, until it is scored
    kept: KeptRound | None = None
    with_state: set[str] = field(default_factory=set)  # the sites that keep private state

    @property
    def rounds_done(self) -> int:
        """The number of the latest round, scored or not."""
        latest = self.unscored or (self.records[-1] if self.records else {"round": 0})
        return int(latest["round"])

    def last_trained(self, site: str) -> int:
        """The last round whose update from this site the server took, or 0."""
        for records in ([self.unscored] if self.unscored else [], reversed(self.records)):
            for record in records:
                if "train" in record["sites"].get(site, ()):
                    return int(record["round"])
        return 0

    def add_scores(
        self,
        scores: dict[str, Metrics],
        is_pooled: bool = False,
        by: str = "accuracy",
        start_margin: float = 0,
    ) -> None:
        """Complete the unscored round with its validation, if any, and keep it if it is best.

        Pooled scores are copies of the mean, and no site's own. Round 0 must lead by
        `start_margin` to stay.
        """
        if self.unscored is None:
            return
        record, self.unscored = self.unscored, None
        record["validation"] = mean_over_sites(scores.values()) or None
        if scores:
            record["validation"]["count"] = round(record["validation"]["count"])
        if not is_pooled:
            for site, metrics in scores.items():
                record["sites"].setdefault(site, {})["validation"] = without_recalls(metrics)
        if scores and self._beats_kept(scores, by, start_margin):
            # A copy, since a user's method may change its state's arrays in place.
            weights = {name: array.copy() for name, array in self.state.weights.items()}
            self.kept = KeptRound(record["round"], record["validation"], weights)
        self.records.append(record)

    def keep_latest(self) -> None:
        """Keep the latest round, where there are no scores to choose by."""
        self.add_scores({})
        self.kept = KeptRound(self.rounds_done, None, self.state.weights)

    def _beats_kept(self, scores: dict[str, Metrics], by: str, start_margin: float) -> bool:
        """Judged on the sites that scored both, so a hard site's absence wins no round."""
        if not (self.kept and self.kept.validation):
            return True
        logs = next(
            record["sites"] for record in self.records if record["round"] == self.kept.number
        )
        both = [site for site in scores if "validation" in logs.get(site, ())]
        new, best = mean_over_sites(scores.values()), self.kept.validation
        before = {site for site, log in logs.items() if "validation" in log}
        if both and before != scores.keys():
            new = mean_over_sites(without_recalls(scores[site]) for site in both)
            best = mean_over_sites(logs[site]["validation"] for site in both)
        if start_margin and self.kept.number == 0:
            return selection_score(new, by) + start_margin > selection_score(best, by)
        return is_better(new, best, by)
