"""Find which images belong together, by their paths and by a label file's unused columns.

A needless group costs a little validation data, and a missed one inflates every score. So whatever
ties a few images together counts, unless it is plainly a class or a measurement.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from fedcausal_app.common.names import counted, name_key, some_of, with_example
from fedcausal_app.datasets.groups import FOUND, LOCAL, is_given, joined
from fedcausal_app.datasets.listing.columns import resembles
from fedcausal_app.datasets.listing.tables import is_flag, is_fraction
from fedcausal_app.datasets.records import Case, Collection, Record, files_of
from fedcausal_app.errors import InputError
from fedcausal_app.settings.schema import DataSettings
from fedcausal_app.stored.files import cache_folder

_PERSON = "patient|subject|participant|person|donor|animal|mouse|case|sub|pat|pt"
_OWNER = rf"{_PERSON}|study|exam|lesion|slide|specimen|series|video|scan|volume"
PERSON_NAME = re.compile(rf"(?:{_OWNER}|id)[ _#-]*\d+", re.IGNORECASE)  # such as `Patient 7`
_NAMED = [
    re.compile(rf"(?<![a-z])(?:{words})[ _#-]*(?:id[ _#-]*)?\d+", re.IGNORECASE)
    for words in (_PERSON, _OWNER)
]
_OWNER_COLUMN = re.compile(
    rf"(^(pid|mrn)|(^|(?!out)[a-z]{{3}})({_OWNER}|accession|group|seq(uence)?)(instance)?)"
    r"(id|uid|no|nr|num|number|code|key|name)?$"
)
_MEASUREMENT = re.compile(
    r"(^|[^a-z])(age|years?|width|height|weight|size|area|spacing|thickness|bmi|score|count|"
    r"index|slice|frame|fold|[xyzwh]\d?|[xy](min|max))($|[^a-z])|position|coord|bbox"
)
_SIDE = re.compile(r"left|right|l|r|od|os|cc|mlo|[lr](cc|mlo)|front(al)?|side|lat(eral)?|ap|pa")
# Words and numbers. A letter or a word after a number, as in `12a`, is a token of its own.
_TOKEN = re.compile(r"[0-9a-f]{12,}|[^\W_]*?\d(?=[a-z]{1,2}(?![^\W_])|[a-z]{4})|[^\W_]+")
_MOST_TOKENS = 6
_LEAST_TIES = 3
_LEAST_GROUPS, _LEAST_OF_A_CLASS = 6, 3
_MANY_GROUPS, _FEW_IMAGES = 20, 10  # without either, only groups of one class each are patients
_LARGEST_SHARE = 1 / 3
_LONG_ID = re.compile(r"\d{5}|[0-9a-f]{8}")  # too long to be a count that starts again


@dataclass(frozen=True)
class _Candidate:
    source: str  # as a message names it
    keys: list[str]  # for each record, or blank
    is_person: bool = False  # by its words, so that even a few large groups count


def add_groups(collection: Collection, settings: DataSettings) -> None:
    """Give the records their groups, and say in a note where those come from."""
    if not settings.has_groups:
        collection.records = [record._replace(group="") for record in collection.records]
    elif settings.group_pattern == "given":
        return
    elif settings.group_pattern:
        _by_pattern(collection, settings.group_pattern)
    elif not (settings.columns.group or "group" in (settings.layout or "")):
        _by_evidence(collection)


def _by_pattern(collection: Collection, pattern: str) -> None:
    paths = [(files_of(r.image) or [Path(str(r.image))])[0].as_posix() for r in collection.records]
    start = len(_shared_folder(paths))  # a folder above the data may match by chance
    matches = [re.search(pattern, path[start:]) for path in paths]
    matches = matches if any(matches) else [re.search(pattern, path) for path in paths]
    if missed := [path for path, match in zip(paths, matches, strict=True) if not match]:
        if len(missed) == len(paths):
            text = f"'group-pattern' {pattern!r} matches no image's path. Correct it."
            raise InputError(with_example(text, missed[0]))
        text = f"'group-pattern' misses {counted(len(missed), 'image')}, which stay ungrouped."
        collection.warnings.append(with_example(text, missed[0]))
    collection.records = [
        record._replace(group=match[1] or "") if match else record
        for record, match in zip(collection.records, matches, strict=True)
    ]
    count = counted(len({record.group for record in collection.records} - {""}), "group")
    collection.notes.append(f"'group-pattern' gives {count}.")


def _by_evidence(collection: Collection) -> None:
    by_domain = defaultdict(list)
    for row, record in enumerate(collection.records):
        if not is_given(record):
            by_domain[name_key(record.domain)].append(row)
    sources: list[str] = []
    examples, count = [], 0
    for rows in by_domain.values():
        records = [collection.records[row] for row in rows]
        columns = {
            name: [cells.get(record.image, "") for record in records]
            for name, cells in collection.unused_cells.items()
        }
        groups, used = find_groups(records, columns)
        for row, record, group in zip(rows, records, groups, strict=True):
            collection.records[row] = record._replace(group=group)
        if used:
            sizes = Counter(filter(None, groups))
            largest = sizes.most_common(1)[0][0]
            examples.append(
                [str(r.image) for r, g in zip(records, groups, strict=True) if g == largest]
            )
            sources, count = sources + used, count + len(sizes)
    if sources:
        text = (
            f"Images stay together in {counted(count, 'group')}, by "
            f"{some_of(dict.fromkeys(sources))}. 'group-pattern' sets others, or none."
        )
        collection.notes.append(with_example(text, " and ".join(examples[0][:2])))


def find_groups(
    records: Sequence[Record], columns: Mapping[str, list[str]]
) -> tuple[list[str], list[str]]:
    """Each of one site's records' group, and what those were found by.

    Args:
        records: A group that one of them has already is kept, and may grow.
        columns: The cells of a label file's unused columns, with one for each record.
    """
    groups = [record.group for record in records]
    used = ["the label file's rows"] if any(groups) else []
    paths = _own_parts(records)
    has_persons = False
    for candidate in _named_owners(paths, columns):
        keys = [key and FOUND + name_key(key) for key in candidate.keys]
        both = joined(keys, groups)
        is_sound = len({*both} - {""}) > 1 if candidate.is_person else _is_plausible(both, records)
        if is_sound and _adds(both, groups):
            groups, used = both, [*used, candidate.source]
            has_persons |= candidate.is_person
    candidates = chain(_other_columns(columns), _parts_of_paths(paths, records))
    for candidate in () if has_persons else candidates:
        # A train and a test folder may each number their images from 1.
        pairs = zip(candidate.keys, records, strict=True)
        keys = [k and f"{LOCAL}{'' if _LONG_ID.search(k) else r.part}/{k}" for k, r in pairs]
        both = joined(groups, keys) if _is_plausible(keys, records) else groups
        if _adds(both, groups) and _is_plausible(both, records) and (_are_even(both) or not used):
            groups, used = both, [*used, candidate.source]
    return groups, used


def _are_even(keys: Sequence[str]) -> bool:
    """Whether there are enough groups of like sizes to replace some that are already known."""
    sizes = sorted(Counter(filter(None, keys)).values())
    return len(sizes) >= _MANY_GROUPS / 2 and sizes[-1] <= _FEW_IMAGES * sizes[len(sizes) // 2]


def _ties(keys: Sequence[str]) -> int:
    """How many of the keys are shared by several images."""
    return sum(count > 1 for key, count in Counter(keys).items() if key)


def _adds(after: Sequence[str], before: Sequence[str]) -> bool:
    def units(keys: Sequence[str]) -> int:
        return len(set(keys) - {""}) + keys.count("")

    return units(after) < units(before)


def _is_plausible(keys: Sequence[str], records: Sequence[Record]) -> bool:
    """Whether the keys tie a few images at a time, and leave most classes enough to be split."""
    sizes = Counter(filter(None, keys))
    if _ties(keys) < _LEAST_TIES or max(sizes.values()) > _LARGEST_SHARE * len(keys):
        return False
    if _ties(keys) < _LEAST_GROUPS and max(sizes.values()) > _FEW_IMAGES:  # kinds of a class
        return False
    units = [key or row for row, key in enumerate(keys)]
    cells = set(zip((record.label for record in records), units, strict=True))
    units_of_class = Counter(label for label, _ in cells)
    classes_of_unit = Counter(unit for _, unit in cells)
    count = len(classes_of_unit)
    splittable = sum(units_of_class[record.label] >= _LEAST_OF_A_CLASS for record in records)
    are_pure = 2 * sum(classes == 1 for classes in classes_of_unit.values()) > count
    are_small = count >= _MANY_GROUPS or len(keys) <= _FEW_IMAGES * count
    return count >= _LEAST_GROUPS and 2 * splittable > len(records) and (are_pure or are_small)


def _shared_folder(paths: Sequence[str]) -> str:
    """The start that the paths share, up to its last slash."""
    first, last = min(paths), max(paths)
    differing = (n for n, (a, b) in enumerate(zip(first, last, strict=False)) if a != b)
    return first[: first.rfind("/", 0, next(differing, len(first))) + 1]


def _place_of(record: Record) -> str:
    """An image's path, or the folder or file that holds all of a case."""
    if isinstance(case := record.image, Case):
        return os.path.commonpath([file.absolute() for file in case.files]).removesuffix(".gz")
    return str(record.image)


def _own_parts(records: Sequence[Record]) -> list[list[str]]:
    """Each path's folders and stem, less the shared ones and its class's, site's and split's."""
    paths = [os.path.splitext(_place_of(r))[0].replace(os.sep, "/").lower() for r in records]
    start, parts = len(_shared_folder(paths)), []
    cache = f"{cache_folder().absolute().as_posix().lower()}/"
    for record, path in zip(records, paths, strict=True):
        # The copy of a Python dataset is named by hashes, which tie nothing together.
        *folders, name = [""] if path.startswith(cache) else path[start:].split("/")
        roles = {name_key(record.label), name_key(record.domain), name_key(record.part)}
        parts.append([*(folder for folder in folders if name_key(folder) not in roles), name])
    return parts


def _named_owners(paths: list[list[str]], columns: Mapping[str, list[str]]) -> Iterator[_Candidate]:
    """Columns and parts of paths whose words say whose an image is."""
    for name, cells in columns.items():
        match = _OWNER_COLUMN.search(re.sub(r"[\W_]", "", name_key(name)))
        if match and not all(map(is_flag, set(cells))):
            is_person = bool(re.search(f"{_PERSON}|pid|mrn", match[0]))
            yield _Candidate(f"the column {name!r}", cells, is_person)
    texts = ["/".join(parts) for parts in paths]
    for pattern, is_person in zip(_NAMED, (True, False), strict=True):
        matches = [pattern.search(text) for text in texts]
        # `study1` recurs under each patient, so it counts with all that stands before it.
        keys = [(m[0] if is_person else m.string[: m.end()]) if m else "" for m in matches]
        # Equal names show only that each class's folder counts from 1.
        if _ties([key for key, _ in set(zip(keys, texts, strict=True))]):
            yield _Candidate("their names", keys, is_person)
            return


def _are_dates(cells: list[str]) -> bool:
    return bool(re.match(r"\d{1,4}[-./]\d\d?[-./]\d{2,4}", next(filter(None, cells), "")))


def _other_columns(columns: Mapping[str, list[str]]) -> Iterator[_Candidate]:
    """Columns that may hold ids: those with the most values first, and dates last."""
    ranks = {name: (_are_dates(cells), -len(set(cells))) for name, cells in columns.items()}
    for name in sorted(columns, key=ranks.__getitem__):
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
        is_measured = _MEASUREMENT.search(words) or any(map(is_fraction, set(columns[name])))
        if not (is_measured or resembles("label", name)):
            yield _Candidate(f"the column {name!r}", columns[name])


def _parts_of_paths(paths: list[list[str]], records: Sequence[Record]) -> Iterator[_Candidate]:
    """The paths' folders, ever longer starts of their names, and then long ids within those."""
    for depth in range(1, max(map(len, paths))):
        keys = ["/".join(parts[:depth]) if depth < len(parts) else "" for parts in paths]
        yield _Candidate("their folders", keys)
    labels = {r.label: set(re.findall(r"[^\W\d_]{2,}", r.label.lower())) for r in records}
    names, tokens = [], []
    for (*folders, stem), record in zip(paths, records, strict=True):
        words = [word for word in _TOKEN.findall(stem) if word not in labels[record.label]]
        names.append(" ".join([*filter(_SIDE.fullmatch, folders), *words]))
        tokens.append([word for word in words if not _SIDE.fullmatch(word)])
    counts = range(1, min(max(map(len, tokens)), _MOST_TOKENS) + 1)
    starts = ([" ".join(words[:count]) for words in tokens] for count in counts)
    ids = (["".join(filter(_LONG_ID.search, words[n : n + 1])) for words in tokens] for n in counts)
    for keys in chain(starts, ids):
        # Equal names in several folders, such as `1.png`, show only that each counts from 1.
        variants = Counter(key for key, _ in set(zip(keys, names, strict=True)))
        yield _Candidate("their names", [key if variants[key] > 1 else "" for key in keys])
