"""What came back from the sites that were asked: the good replies, and who gave none."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from fedcausal_app.errors import RunError
from fedcausal_app.protocol.replies import Reply
from fedcausal_app.server import checks

R = TypeVar("R", bound=Reply, covariant=True)
_MOST_NAMED = 4
TOO_FEW = "too few were left for a secure sum"


@dataclass
class Replies(Generic[R]):
    """Each site that was asked is in one of `good`, `absent` and `rejected`."""

    good: dict[str, R] = field(default_factory=dict)  # in order of site
    absent: dict[str, str] = field(default_factory=dict)  # site: why
    rejected: dict[str, str] = field(default_factory=dict)
    details: dict[str, str] = field(default_factory=dict)  # a simulated site's traceback

    def reject_odd(self, layouts: Mapping[str, Hashable], usual: Hashable) -> None:
        """Reject the replies whose arrays are not shaped as the majority's are."""
        for site in checks.odd_ones_out({s: layouts[s] for s in self.good if s in layouts}, usual):
            self.rejected[site] = "its arrays are unlike the others'"
            del self.good[site]

    def require(self, needed: int, sites: list[str], what: str) -> None:
        """Stop the run unless `needed` of these sites gave a good reply."""
        lost = [site for site in sites if site not in self.good]
        if len(sites) - len(lost) >= needed:
            return
        why = self.absent | self.rejected
        lost.sort(key=lambda site: TOO_FEW in why[site])  # the causes before their effects
        named = " ".join(f"Site {site!r}: {why[site].rstrip('.')}." for site in lost[:_MOST_NAMED])
        if any(checks.NOT_FINITE in why[site] for site in lost):
            named += " Training diverged. Lower 'lr', or set precision=fp32."
        raise RunError(
            f"{what} needs {needed} of {len(sites)} sites, and has {len(sites) - len(lost)}. "
            + named,
            next((self.details[site] for site in lost if site in self.details), ""),
        )
