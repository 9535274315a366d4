"""Count a deployment's images before any training, as far as the privacy mode allows."""

from collections import Counter
from typing import Any

from flwr.serverapp import Grid

from fedcausal_app.common.names import name_key, spellings
from fedcausal_app.datasets.checks.classes import describe_confounding, find_confounding
from fedcausal_app.protocol.replies import ClassCounts
from fedcausal_app.settings import Settings
from fedcausal_app.stored.files import FORMAT
from fedcausal_app.strategies import SiteStrategy

# The least that a roll call can ask of a site: no download, and next to no memory.
CHEAPEST = {"method": "fedavg", "backbone": "mlp", "image-size": 8, "rounds": 1}


def take_census(settings: Settings, grid: Grid) -> dict[str, Any]:
    """Call the roll, and return what `fedcausal inspect --engine --json` prints."""
    strategy = SiteStrategy(settings)
    strategy.connect(grid)
    federation = strategy.federation
    spelt = spellings(name for site in federation.sites.values() for name in site.classes)
    domains: dict[str, Counter[str]] = {}
    for name, site in federation.sites.items():
        counts: Counter[str] = Counter()
        for own in site.counts.values():
            counts.update({spelt[name_key(label)]: count for label, count in own.items()})
        if counts.total():
            domains[name] = +counts
    notes, confounding = [], find_confounding(domains) if len(domains) > 1 else None
    if settings.is_private and federation.policy.allows(ClassCounts):
        domains["all sources"] = Counter(
            dict(zip(federation.classes, federation.class_counts, strict=True))
        )
        notes.append("Under secure aggregation, only the sum of the training images is known.")
    elif settings.is_private:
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
