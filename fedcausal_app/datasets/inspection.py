"""Summarise a dataset for `fedcausal inspect`."""

from collections import Counter, defaultdict
from typing import Any

from fedcausal_app.datasets.confounding import find_confounding
from fedcausal_app.datasets.decoded import decode_domain
from fedcausal_app.datasets.records import Collection, describe
from fedcausal_app.names import name_key, spellings
from fedcausal_app.preprocessing import Preprocessing
from fedcausal_app.storage import FORMAT

_SMALLEST = Preprocessing(1, interpolation="nearest")  # only the hashes matter here


def inspect_collection(collection: Collection) -> dict[str, Any]:
    """Count a dataset's classes, skipped files and duplicates. `docs/data.md` lists the keys."""
    by_domain = collection.by_domain()
    decoded = {name: decode_domain(name, records, _SMALLEST) for name, records in by_domain.items()}
    classes = spellings(name for one in decoded.values() for name in one.classes)
    skipped = dict(collection.skipped)
    domains: defaultdict[str, Counter[str]] = defaultdict(Counter)
    pictures: defaultdict[str, Counter[bytes]] = defaultdict(Counter)  # by domain or split
    labelled: defaultdict[bytes, dict[str, str]] = defaultdict(dict)
    for domain, one in decoded.items():
        skipped |= one.skipped
        parts = spellings(record.part for record in one.records)
        hashes = one.pictures.tolist()
        for row, (record, picture) in enumerate(zip(one.records, hashes, strict=True)):
            part, label = parts[name_key(record.part)], classes[name_key(record.label)]
            if len(decoded) == 1:  # one domain is counted by split
                group = name = part or domain
            else:
                group, name = domain, f"{domain}/{part}" if part else domain
            domains[group][label] += 1
            pictures[name][picture] += 1
            labelled[picture].setdefault(label, describe(record, row))

    repeats = {name: counts.total() - len(counts) for name, counts in pictures.items()}
    return {
        "format": FORMAT,
        "classes": list(classes.values()),
        "domains": {name: dict(counts) for name, counts in domains.items()},
        "splits": {name: counts.total() for name, counts in pictures.items()},
        "missing": {
            name: absent
            for name, counts in domains.items()
            if (absent := [label for label in classes.values() if label not in counts])
        },
        "imbalance": {name: max(c.values()) / min(c.values()) for name, c in domains.items()},
        "confounding": find_confounding(domains) if len(decoded) > 1 else None,
        "skipped": [{"path": path, "reason": reason} for path, reason in skipped.items()],
        "duplicates": {
            "repeats": {name: count for name, count in repeats.items() if count},
            "shared": _shared(pictures),
            "conflicts": [labels for labels in labelled.values() if len(labels) > 1],
        },
        "warnings": collection.warnings,
    }


def _shared(pictures: dict[str, Counter[bytes]]) -> list[dict[str, Any]]:
    """For each pair of splits, how many images of the first are also in the second."""
    homes: defaultdict[bytes, list[str]] = defaultdict(list)
    for name, counts in pictures.items():
        for picture in counts:
            homes[picture].append(name)
    pairs: Counter[tuple[str, str]] = Counter()
    for picture, names in homes.items():
        pairs.update({(a, b): pictures[a][picture] for a in names for b in names if a != b})
    return [
        {"images_of": name, "also_in": other, "count": count, "total": pictures[name].total()}
        for (name, other), count in sorted(pairs.items())
    ]
