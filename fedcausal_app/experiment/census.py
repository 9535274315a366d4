"""Count a deployment's images before any training, as far as the privacy mode allows."""

import uuid
from collections import Counter
from typing import Any

from flwr.serverapp import Grid

from fedcausal_app.common.names import name_key, spellings
from fedcausal_app.datasets.checks.classes import describe_confounding, find_confounding
from fedcausal_app.planning.plan import Plan
from fedcausal_app.protocol.replies import ClassCounts
from fedcausal_app.server.federation import Federation, Origin
from fedcausal_app.server.survey import count_classes
from fedcausal_app.settings import Settings
from fedcausal_app.stored.files import FORMAT


def take_census(settings: Settings, grid: Grid) -> dict[str, Any]:
    """Call the roll, and return what `fedcausal inspect --engine --json` prints."""

    def call_roll(is_secure: bool) -> Federation:
        changed = settings.model_copy(update={"secure_aggregation": is_secure})
        return Federation(grid, Plan(changed, uuid.uuid4().hex, is_draft=True), Origin())

    federation = call_roll(settings.secure_aggregation is not False)
    if settings.secure_aggregation is None and len(federation.sources) == 1:  # no sum can hide it
        federation = call_roll(False)
    count_classes(grid, federation, Origin())
    is_private = federation.plan.settings.is_private
    spelt = spellings(name for site in federation.sites.values() for name in site.classes)
    domains: dict[str, Counter[str]] = {}
    for name, site in federation.sites.items():
        counts: Counter[str] = Counter()
        for by_class in site.counts.values():
            counts.update({spelt[name_key(label)]: count for label, count in by_class.items()})
        if counts.total():
            domains[name] = +counts
    notes = []
    confounding = (
        find_confounding(domains) if len(domains) > 1 and not federation.is_multi_label else None
    )
    if is_private and federation.policy.allows(ClassCounts):
        domains["all sources"] = Counter(
            dict(zip(federation.classes, federation.class_counts, strict=True))
        )
        notes.append("Under secure aggregation, only the sum of the training images is known.")
    elif is_private:
        notes.append("Under differential privacy, the sources' counts are withheld.")
    warnings = [text for site in federation.sites.values() for text in site.warnings]
    return {
        "format": FORMAT,
        "classes": list(spelt.values()),
        "domains": {name: dict(counts) for name, counts in domains.items()},
        "sites": sorted(federation.sites),
        "declined": federation.declined,
        "confounding": confounding,
        "warnings": warnings + ([describe_confounding(confounding)] if confounding else []),
        "notes": notes,
    }
