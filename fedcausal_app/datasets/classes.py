"""Give the sites' own words the agreed class names, and find classes that do not agree."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from fedcausal_app.common.names import name_key, set_flag, some_of, spellings
from fedcausal_app.datasets.labels.spelling import near_spellings
from fedcausal_app.datasets.records import Record
from fedcausal_app.errors import DataError, InputError, nearest
from fedcausal_app.settings.schema import DataSettings

IGNORE = "ignore"  # in place of a class, in `labels.WORD`
_MOST_FLAGS = 3

ByDomain = Mapping[str, Sequence[Record]]


def with_class_names(records: Iterable[Record], settings: DataSettings) -> list[Record]:
    """The records under the names that `labels.*` and `classes` give them."""
    agreed = spellings(settings.classes)
    mapped = {_word_key(word): name for word, name in settings.labels.items()}
    renamed = []
    for record in records:
        name = mapped.get(_word_key(record.label))
        if name != IGNORE or IGNORE in agreed:
            label = name or record.label
            renamed.append(record._replace(label=agreed.get(name_key(label), label)))
    if not renamed and mapped:
        raise InputError(
            f"'labels' leaves out every image. Map some word to a class, not {IGNORE}."
        )
    return renamed


def _word_key(word: str) -> str:
    return name_key(word.replace("_", "-"))  # as a setting's key is spelt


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
        f"It has {len(words):,} label(s) that are none of the agreed classes. Its profile must "
        "map them, as in `labels: {WORD: CLASS}`, or correct its 'layout'.",
    )


def class_faults(
    sources: ByDomain, targets: ByDomain, agreed: Sequence[str]
) -> Iterator[DataError]:
    """Each way in which the domains' labels would give a model of the wrong classes."""
    classes = agreed or list(spellings(r.label for one in sources.values() for r in one).values())
    if not agreed:
        yield from _sources_that_differ(sources, classes)
    for name, records in ({**sources, **targets} if agreed else targets).items():
        if fault := unknown_labels(repr(name), (one.label for one in records), classes):
            yield fault


def _sources_that_differ(sources: ByDomain, classes: Sequence[str]) -> Iterator[DataError]:
    listed = ",".join(classes) if len(classes) <= 12 else "A,B,..."
    as_they_are = f"If each is a class of its own, say so with {set_flag('classes', listed)}"
    words = {name: spellings(record.label for record in own) for name, own in sources.items()}
    if apart := _without_common_class(words):
        first, other = (some_of(words[name].values()) for name in apart)
        word = min(words[apart[1]].values())
        yield DataError(
            f"{apart[0]!r} ({first}) and {apart[1]!r} ({other}) have no class in common. Map "
            f"their words, as in {set_flag(f'labels.{word}', 'CLASS')}. If those are patients or "
            f"batches, set 'layout'. {as_they_are}"
        )
    if pairs := near_spellings(record for own in sources.values() for record in own):
        flags = " ".join(set_flag(f"labels.{rare}", usual) for rare, usual in pairs[:_MOST_FLAGS])
        alike = "; ".join(f"{rare!r} and {usual!r}" for rare, usual in pairs)
        yield DataError(
            f"Some labels are nearly the same: {alike}. Join them with {flags}. {as_they_are}"
        )


def _without_common_class(classes: Mapping[str, Collection[str]]) -> tuple[str, str] | None:
    """Two domains that no chain of shared classes links, if there are such."""
    homes = defaultdict(list)
    for domain, own in classes.items():
        for name in own:
            homes[name].append(domain)
    linked = list(classes)[:1]
    for domain in linked:  # which grows
        linked += {other for name in classes[domain] for other in homes.pop(name, ())} - {*linked}
    rest = [domain for domain in classes if domain not in linked]
    return (linked[0], rest[0]) if rest else None
