"""What came back from the sites that were asked: the good parcels, and who gave none."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fedcausal_app.errors import RunError
from fedcausal_app.server import checks
from fedcausal_app.wire import Parcel

FindFault = Callable[[str, Parcel], str | None]
_MOST_NAMED = 4


@dataclass
class Replies:
    parcels: dict[str, Parcel] = field(default_factory=dict)  # in order of site
    absent: dict[str, str] = field(default_factory=dict)  # site: why
    rejected: dict[str, str] = field(default_factory=dict)
    details: dict[str, str] = field(default_factory=dict)  # a simulated site's traceback

    def in_order(self, sites: list[str]) -> "Replies":
        def ordered(values: Any) -> Any:
            return {site: values[site] for site in sites if site in values}

        return Replies(*map(ordered, (self.parcels, self.absent, self.rejected, self.details)))

    def reject_odd(self, layouts: Mapping[str, Hashable], usual: Hashable) -> None:
        """Where the server cannot know the right shapes, the majority decides."""
        for site in checks.odd_ones_out(
            {s: layouts[s] for s in self.parcels if s in layouts}, usual
        ):
            self.rejected[site] = "its arrays are unlike the others'"
            del self.parcels[site]

    def require(self, needed: int, sites: list[str], what: str) -> None:
        """Stop the run unless `needed` of these sites gave a good reply."""
        lost = [site for site in sites if site not in self.parcels]
        if len(sites) - len(lost) >= needed:
            return
        why = self.absent | self.rejected
        named = " ".join(f"Site {site!r}: {why[site].rstrip('.')}." for site in lost[:_MOST_NAMED])
        if any(checks.NOT_FINITE in why[site] for site in lost):
            named += " Training diverged. Lower 'lr', or set precision=fp32."
        raise RunError(
            f"{what} needs {needed} of {len(sites)} sites, and has {len(sites) - len(lost)}. "
            + named,
            next((self.details[site] for site in lost if site in self.details), ""),
        )
