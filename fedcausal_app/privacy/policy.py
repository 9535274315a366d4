"""What may leave a site in each privacy mode. Sites enforce `TABLE`, and the server reads it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Self, TypeVar

from fedcausal_app.protocol import replies
from fedcausal_app.protocol.replies import Reply, SiteInfo
from fedcausal_app.settings.schema import Privacy, PrivacySettings

R = TypeVar("R", bound=Reply)

LEAST_IMAGES = 5  # that a sum may describe, in a deployment


class Rule(Enum):
    """How one field of a reply leaves a site."""

    OPEN = "as it is"
    SUMMED = "only in a secure sum"
    NOISED = "bounded and with noise"
    WITHHELD = "not at all"


OPEN, SUMMED, NOISED, WITHHELD = Rule
_ALWAYS_OPEN = (OPEN, OPEN)

# reply: field: (its rule under secure aggregation, its rule under differential privacy)
# With neither mode, every field is open. With both, both rules hold. A field that is missing here
# is withheld in each, and a reply of which all is withheld is refused.
TABLE: dict[type[Reply], dict[str, tuple[Rule, Rule]]] = {
    replies.RollCallReply: {"sites": _ALWAYS_OPEN, "partitions": _ALWAYS_OPEN},
    SiteInfo: {
        **dict.fromkeys(
            ("name", "role", "domain", "task", "features", "case_depth", "fingerprint"),
            _ALWAYS_OPEN,
        ),
        **dict.fromkeys(("device", "precision", "threads"), _ALWAYS_OPEN),
        "counts": (WITHHELD, WITHHELD),  # but see `PrivacyPolicy.describe`
        "examples": (WITHHELD, WITHHELD),
        "skipped": (OPEN, WITHHELD),
        "warnings": (OPEN, WITHHELD),
        "notes": (WITHHELD, WITHHELD),
        "scale": (OPEN, WITHHELD),  # a deployed site rounds it
        "window": _ALWAYS_OPEN,
    },
    # A site's own network may have learnt from its images.
    replies.InitialWeights: {"weights": (WITHHELD, WITHHELD), "frozen": _ALWAYS_OPEN},
    replies.FrozenWeightsReply: {"is_held": _ALWAYS_OPEN},
    replies.ClassCounts: {"sums": (SUMMED, WITHHELD)},
    replies.SurveySums: {"sums": (SUMMED, WITHHELD)},
    replies.Answer: {"sums": (SUMMED, NOISED)},
    replies.AnalysisSums: {"sums": (SUMMED, WITHHELD), "mixed_up": (OPEN, WITHHELD)},
    replies.ValidationReply: {"validation": (SUMMED, WITHHELD)},
    replies.TrainReply: {
        "weights": (SUMMED, NOISED),
        "extras": (SUMMED, NOISED),
        "validation": (SUMMED, WITHHELD),
        "losses": (SUMMED, WITHHELD),
        "weight": (SUMMED, WITHHELD),
        "seconds": (WITHHELD, WITHHELD),
        "has_private_state": _ALWAYS_OPEN,
    },
    # A target's scores are the run's result, so neither mode protects them.
    replies.TestReply: {
        "tests": _ALWAYS_OPEN,
        "details": _ALWAYS_OPEN,
        "prediction_sums": _ALWAYS_OPEN,
        "mixed_up": _ALWAYS_OPEN,
        "feature_sums": (WITHHELD, WITHHELD),
    },
    # `evaluate --engine` has no privacy mode, and a site that requires one declines it.
    replies.EvaluationReply: dict.fromkeys(
        replies.EvaluationReply.model_fields, (WITHHELD, WITHHELD)
    ),
    replies.Receipt: {"weights_sha256": _ALWAYS_OPEN},
    replies.StatusReply: {
        **dict.fromkeys(("activity", "lacks_cpu", "lacks_memory"), _ALWAYS_OPEN),
        **dict.fromkeys(("done", "total"), (WITHHELD, WITHHELD)),
    },
    # It only carries another reply, to which that reply's row has been applied.
    replies.MaskedReply: dict.fromkeys(
        ("stage", "scheme", "masked", "layouts", "dtypes", "public"), _ALWAYS_OPEN
    ),
}


@dataclass(frozen=True)
class PrivacyPolicy:
    """`TABLE`, as it holds in one run."""

    is_secure: bool = False  # secure aggregation
    dp: Privacy | None = None

    @classmethod
    def of(cls, settings: PrivacySettings) -> Self:
        """The policy that a run's settings ask for."""
        return cls(bool(settings.secure_aggregation), settings.dp)

    def rules(self, reply: type[Reply], field: str) -> set[Rule]:
        """What happens to a field. Only SUMMED and NOISED can hold together."""
        if_secure, if_dp = TABLE.get(reply, {}).get(field, (WITHHELD, WITHHELD))
        rules = {if_secure if self.is_secure else OPEN, if_dp if self.dp else OPEN}
        return {WITHHELD} if WITHHELD in rules else rules - {OPEN} or {OPEN}

    def fields(self, reply: type[Reply], rule: Rule) -> list[str]:
        """The fields of a reply to which the rule applies."""
        return [name for name in reply.model_fields if rule in self.rules(reply, name)]

    def reveals(self, reply: type[Reply], field: str) -> bool:
        """Whether the server sees each site's own value of the field."""
        return self.rules(reply, field) == {OPEN}

    def allows(self, reply: type[Reply]) -> bool:
        """Whether any part of such a reply may leave a site."""
        return len(self.fields(reply, WITHHELD)) < len(reply.model_fields)

    def withhold(self, reply: R) -> R:
        """The reply with its default in each field that is withheld."""
        hidden = self.fields(type(reply), WITHHELD)
        return type(reply)(**{name: value for name, value in reply if name not in hidden})

    def describe(self, site: SiteInfo, agreed: Sequence[str] = ()) -> SiteInfo:
        """`withhold`, but a target keeps its counts, and a source names the `agreed` classes."""
        counts = site.counts
        if site.role == "source" and not self.reveals(SiteInfo, "counts"):
            names = agreed or sorted(site.classes)
            counts = {"train": dict.fromkeys(names, 0)}
        return self.withhold(site).replace(counts=counts)
