"""Faults in the sites' classes: unknown or misspelt labels, and classes confounded with sites."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, combinations, islice
from typing import Any

import numpy as np

from fedcausal_app.common.names import counted, name_key, set_flag, some_of, spellings
from fedcausal_app.datasets.records import IGNORE, Record, classes_of
from fedcausal_app.errors import DataError, nearest

_MOST_FLAGS = 3
_SHORTEST_WORD, _LONGEST_LABEL, _MOST_PAIRS = 4, 100, 10
_RARE = 0.25  # of the other spelling's images
_CONFOUNDED = 0.25  # of the way from guessing to always being right
_MOST_OF_A_CLASS = 0.5

ByDomain = Mapping[str, Sequence[Record]]


def unknown_labels(owner: str, labels: Iterable[str], classes: Collection[str]) -> DataError | None:
    """The error for labels that are none of the `classes`, if there are any."""
    known = set(map(name_key, classes))
    if not (words := [word for key, word in spellings(labels).items() if key not in known]):
        return None
    flags = (
        set_flag(f"labels.{word}", nearest(word, classes) or "CLASS")
        for word in words[:_MOST_FLAGS]
    )
    return DataError(
        f"{owner} has labels that are none of the classes ({some_of(classes)}): "
        f"{some_of(map(repr, words))}. Map each to its class, as in {' '.join(flags)}, or to "
        f"{IGNORE!r} to leave its images out. If they are patients or batches, set 'layout'.",
        f"It has {counted(len(words), 'label')} outside the agreed classes. Its profile must "
        "map them, as in `labels: {WORD: CLASS}`, or correct its 'layout'.",
    )


def class_faults(
    sources: ByDomain, targets: ByDomain, agreed: Sequence[str]
) -> Iterator[DataError]:
    """Each way in which the domains' labels would give a model of the wrong classes."""
    classes = agreed or list(spellings(r.label for r in chain(*sources.values())).values())
    if not agreed:
        yield from _sources_that_differ(sources, classes)
    for name, records in ({**sources, **targets} if agreed else targets).items():
        if fault := unknown_labels(repr(name), (r.label for r in records), classes):
            yield fault


def finding_faults(sources: ByDomain) -> Iterator[DataError]:
    """An error for each finding that the sources never have, or never lack."""
    records = list(chain(*sources.values()))
    answers = {(name_key(name), answer) for record in records for name, answer in record.findings}
    for key, name in classes_of(records).items():
        leave_out = f"or leave it out with {set_flag(f'labels.{name}', IGNORE)}"
        if (key, True) not in answers:
            yield DataError(f"No source has an image with {name!r}. Add some, {leave_out}.")
        elif (key, False) not in answers:
            yield DataError(
                f"No source has an image without {name!r}, and a blank cell means unknown. Write 0 "
                f"where it is absent, {leave_out}."
            )


def _sources_that_differ(sources: ByDomain, classes: Sequence[str]) -> Iterator[DataError]:
    listed = ",".join(classes) if len(classes) <= 12 else "A,B,..."
    as_they_are = f"If each is a class of its own, say so with {set_flag('classes', listed)}"
    words = {name: spellings(record.label for record in sources[name]) for name in sources}
    if apart := _without_common_class(words):
        first, other = (some_of(words[name].values()) for name in apart)
        word = min(words[apart[1]].values())
        yield DataError(
            f"{apart[0]!r} ({first}) and {apart[1]!r} ({other}) have no class in common. Map "
            f"their words, as in {set_flag(f'labels.{word}', 'CLASS')}. If those are patients or "
            f"batches, set 'layout', as in layout=class/group. {as_they_are}"
        )
    if pairs := _near_spellings(chain(*sources.values())):
        flags = " ".join(set_flag(f"labels.{rare}", usual) for rare, usual in pairs[:_MOST_FLAGS])
        alike = "; ".join(f"{rare!r} and {usual!r}" for rare, usual in pairs)
        yield DataError(
            f"Some labels are nearly the same: {alike}. Join them with {flags}. {as_they_are}"
        )


def _without_common_class(classes: Mapping[str, Collection[str]]) -> tuple[str, str] | None:
    """Two domains that no chain of shared classes links, if there are such."""
    homes = defaultdict(list)
    for domain, names in classes.items():
        for name in names:
            homes[name].append(domain)
    linked = list(classes)[:1]
    for domain in linked:  # which grows
        linked += {other for name in classes[domain] for other in homes.pop(name, ())} - {*linked}
    rest = [domain for domain in classes if domain not in linked]
    return (linked[0], rest[0]) if rest else None


def _near_spellings(records: Iterable[Record]) -> list[tuple[str, str]]:
    """Pairs of labels that differ by a stray character or by one letter, the rarer one first."""
    cells = Counter((record.label, record.domain) for record in records)
    spelt = spellings(label for label, _ in cells)
    counts: Counter[str] = Counter()
    homes = defaultdict(set)
    for (label, domain), count in cells.items():
        counts[spelt[name_key(label)]] += count
        homes[spelt[name_key(label)]].add(name_key(domain))

    def is_suspect(a: str, b: str) -> bool:
        """`horse` and `house` are two classes if both are common, and at one site."""
        is_rare = min(counts[a], counts[b]) <= _RARE * max(counts[a], counts[b])
        return _bare(a) == _bare(b) or is_rare or not homes[a] & homes[b]

    alike = defaultdict(list)
    for label in sorted(counts):
        for variant in {*_variants(label)}:
            alike[variant].append(label)
    pairs = {pair for labels in alike.values() for pair in combinations(labels[:20], 2)}
    suspects = islice((pair for pair in sorted(pairs) if is_suspect(*pair)), _MOST_PAIRS)
    return [(a, b) if counts[a] < counts[b] else (b, a) for a, b in suspects]


def _bare(label: str) -> str:
    """Without punctuation. A sign or a decimal point has meaning, as in `HER2+` and `1.5`."""
    return name_key(re.sub(r"(?!(?<=\d)[.,](?=\d))[^\w\s+<>=-]", "", label)) or label


def _variants(label: str) -> Iterator[str]:
    """Two labels that are one slip of the hand apart have one of these in common."""
    yield _bare(label)
    for word in re.finditer(rf"[^\W\d_]{{{_SHORTEST_WORD},}}", label[:_LONGEST_LABEL]):
        for place in range(*word.span()):
            yield _bare(label[:place] + label[place + 1 :])


def find_confounding(counts: Mapping[str, Mapping[str, int]]) -> dict[str, Any] | None:
    """How well the site alone predicts the class, or `None` if it does not to speak of.

    `counts` are each site's images by class. `homes` names the site that has most of a class.
    """
    sites = [site for site, by_class in counts.items() if any(by_class.values())]
    classes = sorted({name for site in sites for name, count in counts[site].items() if count})
    if len(sites) < 2 or len(classes) < 2:
        return None
    table = np.array([[counts[site].get(name, 0) for name in classes] for site in sites])
    shares = table / table.sum(axis=0)
    chance, accuracy = 1 / len(classes), float(shares.max(axis=1).sum() / len(classes))
    if accuracy - chance < _CONFOUNDED * (1 - chance):
        return None
    from scipy.stats import chi2_contingency  # slow to import

    if chi2_contingency(table).pvalue > 0.01:  # small sites differ by chance
        return None
    homes = {
        name: sites[column.argmax()]
        for name, column in zip(classes, shares.T, strict=True)
        if column.max() > _MOST_OF_A_CLASS
    }
    return {"balanced_accuracy": accuracy, "chance": chance, "homes": homes}


def describe_confounding(confounding: Mapping[str, Any]) -> str:
    """What `find_confounding` returned, in sentences."""
    text = (
        "Site and class are confounded: the site alone predicts the class with "
        f"{confounding['balanced_accuracy']:.0%} balanced accuracy; chance is "
        f"{confounding['chance']:.0%}."
    )
    if homes := [f"{name} at {site}" for name, site in confounding["homes"].items()]:
        text += f" One site has most of a class: {some_of(homes, 4)}."
    return f"{text} A model may learn the site, and validate better than it does at a new one."
