"""Several findings for an image: from a column for each, lists in a cell, or a row for each.

A finding is present, absent or unknown. Nothing is taken as absent that the site does not record.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache

from fedcausal_app.common.names import counted, name_key, some_of, spellings
from fedcausal_app.datasets.listing import tables
from fedcausal_app.datasets.listing.columns import MOSTLY, ColumnRoles, key_of, unmarked
from fedcausal_app.datasets.listing.labels import BLANK, Label, flags_of
from fedcausal_app.datasets.records import IGNORE, Collection, Findings, Record, classes_of
from fedcausal_app.errors import InputError, unknown
from fedcausal_app.settings.listing import Listing
from fedcausal_app.settings.schema import DataSettings
from fedcausal_app.settings.values import split_commas

MOST_FINDINGS = 100  # each has sums of its own, of about 1 MB
NO_FINDING = "no finding"
NONE_KNOWN = f"{BLANK} for any of the findings"
_ANSWERS = {"present", "ispresent", "presence"}
_PERHAPS_ANSWERS = {"answer", "label", "positive", "result", "status", "value"}
_UNSURE = {"skip": None, "positive": True, "negative": False}
VAGUE = {"unknown", "unspecified", "notspecified", "?", "-"}
_BOX = r"^(xmin|x1|bbox|box|xcent)"
_NOTHING = {"nofinding", "nofindings", "none", "nolabel"}  # says that all are absent


def named_findings(settings: Listing) -> tuple[str, ...]:
    """The names in `finding`. There are none for `all`."""
    if not settings.is_multi_label:
        return (settings.finding,) if settings.finding else ()
    return () if settings.finding == "all" else split_commas(settings.finding or "")


def read_findings(roles: ColumnRoles, names: list[str], settings: DataSettings) -> list[Label]:
    """Each row's findings. A list stays as text, until `complete_findings` knows all lists."""
    cells = roles.table.column(names[0])
    unsure = _UNSURE[settings.uncertain]

    @cache
    def label_of(findings: tuple[str, ...], flags: tuple[str, ...]) -> Label:
        answers = (unsure if tables.is_uncertain(flag) else tables.is_one(flag) for flag in flags)
        return _label(
            (finding, answer)
            for finding, flag, answer in zip(findings, flags, answers, strict=True)
            if answer is not None and not (tables.is_blank(flag) or tables.is_blank(finding))
        )

    if len(names) > 1 or all(map(tables.is_flag, set(cells))):
        rows = list(zip(*(flags_of(roles, name) for name in names), strict=True))
        if blanks := sum(n for row, n in Counter(rows).items() for c in row if tables.is_blank(c)):
            roles.table.notes.append(
                f"{counted(blanks, 'blank cell is', 'blank cells are')} unknown."
            )
        findings = tuple(map(unmarked, names))
        return [label_of(findings, row) for row in rows]
    if column := _answers_beside(roles, names[0]):
        roles.table.notes.append(f"{column!r} says whether each row's finding is present.")
        pairs = zip(cells, flags_of(roles, column), strict=True)
        return [label_of((finding,), (flag,)) for finding, flag in pairs]
    silent = {cell for cell in set(cells) if tables.is_blank(cell) or name_key(cell) in VAGUE}
    return [Label("", NONE_KNOWN) if cell in silent else Label(cell) for cell in cells]


def _answers_beside(roles: ColumnRoles, name: str) -> str | None:
    """With a row for each image and finding, the column of 1 and 0 that answers each."""
    table = roles.table
    paths, findings = (table.column(each) for each in (roles.columns["path"][0], name))
    has_boxes = any(re.search(_BOX, key_of(other)) for other in table.names)
    unclear = []
    for other in (other for other in roles.ignored if other != roles.first("reader")):
        cells = table.column(other)
        is_mostly_flags = sum(map(tables.is_flag, cells)) >= MOSTLY * len(cells)
        if all(map(tables.is_one, cells)) or not (is_mostly_flags and any(cells)):
            continue
        differs = len(set(zip(paths, cells, strict=True))) > len(set(paths))
        is_its_number = len(set(zip(findings, cells, strict=True))) == len(set(findings))
        if key_of(other) in _ANSWERS or (differs and key_of(other) in _PERHAPS_ANSWERS):
            return other
        if differs and not (has_boxes or is_its_number):
            unclear.append(other)
    if unclear:
        raise InputError(
            f"In {table.path}, {unclear[0]!r} may say whether each row's finding is present. If it "
            "does, call it 'present'. If not, remove it."
        )
    return None


def _lists_of(labels: Iterable[str]) -> dict[str, list[str]]:
    """Each cell's findings. `Nodule/Mass` is one, unless a part of it also stands alone."""
    lists = tables.findings_of(labels, keeps_slashes=True)
    alone = {name_key(word) for words in lists.values() for word in words}

    def parts(word: str) -> list[str]:
        pieces = [piece.strip() for piece in word.split("/") if piece.strip()]
        return pieces if alone & set(map(name_key, pieces)) else [word]

    return {cell: [part for word in words for part in parts(word)] for cell, words in lists.items()}


def _label(findings: Iterable[tuple[str, bool]]) -> Label:
    if not (known := tuple(findings)):
        return Label("", NONE_KNOWN)
    present = "|".join(sorted((name for name, answer in known if answer), key=name_key))
    return Label(present or NO_FINDING, "", known)


def agreed_findings(labels: Sequence[Label], readers: Sequence[str]) -> tuple[Label, bool]:
    """What an image's rows say together, and whether they differ. A tie is unknown."""
    votes: defaultdict[str, list[bool]] = defaultdict(list)
    for name, answer in (pair for label in labels for pair in label.findings):
        votes[name].append(answer)
    if not (is_by_column := bool(votes)):
        named = {
            (reader, name)
            for reader, label in zip(readers, labels, strict=True)
            for name in tables.parts_of(label.name, keeps_slashes=True)
        }
        votes |= {name: [(r, name) in named for r in set(readers)] for _, name in sorted(named)}
    agreed = [(name, 2 * sum(v) > len(v)) for name, v in votes.items() if 2 * sum(v) != len(v)]
    differ = any(len(set(answers)) > 1 for answers in votes.values())
    if is_by_column:
        return _label(agreed), differ
    if any(2 * sum(v) == len(v) and name_key(n) not in _NOTHING for n, v in votes.items()):
        return Label("", NONE_KNOWN), differ  # a list cannot say that one finding is unknown
    return Label("|".join(name for name, answer in agreed if answer) or NO_FINDING), differ


def complete_findings(collection: Collection, settings: DataSettings) -> None:
    """Give every record its `findings`: the wanted ones, under the names that `labels.*` give."""
    lists = _lists_of(r.label for r in collection.records if not r.findings)
    recorded: defaultdict[str, set[str]] = defaultdict(set)  # the findings in each site's lists
    for site, listed in {(r.domain, r.label) for r in collection.records if not r.findings}:
        recorded[name_key(site)].update(word.rstrip("? ") for word in lists[listed])
    words = {*classes_of(r for r in collection.records if r.findings).values()}
    name_of = _names(words.union(*recorded.values()), settings, collection)

    @cache
    def label_of(findings: Findings, listed: str, site: str) -> Label:
        said = {
            name_key(word.rstrip("? ")): _UNSURE[settings.uncertain] if word[-1] == "?" else True
            for word in lists.get(listed, ())
        }
        answers: dict[str, bool] = {}
        for word, answer in findings or [(w, said.get(name_key(w), False)) for w in recorded[site]]:
            if answer is not None and (name := name_of.get(name_key(word))):
                answers[name] = answer or answers.get(name, False)
        return _label(sorted(answers.items()))

    records: list[Record] = []
    for record in collection.records:
        label = label_of(record.findings, record.label, name_key(record.domain))
        if label.findings:
            records.append(record._replace(label=label.name, findings=label.findings))
        else:
            collection.ignored[str(record.image)] = NONE_KNOWN
    collection.records = records
    findings = classes_of(records).values()
    if not 1 + (not settings.classes) <= len(findings) <= MOST_FINDINGS:
        raise InputError(
            f"A multi-label task takes 2 to {MOST_FINDINGS} findings, and the data has "
            f"{len(findings)}. Name them, as in finding=Effusion,Mass, or their column in "
            "'columns.label'."
        )
    collection.notes.append(f"The findings are {some_of(findings, 20)}.")
    if count := sum(why == NONE_KNOWN for why in collection.ignored.values()):
        collection.notes.append(f"Left out: {counted(count, 'image')} with no finding known.")


def _names(words: set[str], settings: DataSettings, collection: Collection) -> dict[str, str]:
    """For the key of each word that is wanted, its finding's name."""
    mapped = {name_key(word.replace("_", "-")): name for word, name in settings.labels.items()}
    agreed, wanted = spellings(settings.classes), spellings(named_findings(settings))
    names = {
        key: mapped.get(name_key(word.replace("_", "-")), word)
        for key, word in spellings(words).items()
    }
    keys = {*names, *map(name_key, names.values())}
    if not agreed and (strays := wanted.keys() - keys):  # one site of many may lack some
        raise unknown("finding", wanted[min(strays)], sorted(words)[:200])
    names = {
        key: name
        for key, name in names.items()
        if name != IGNORE
        if wanted.keys() & {key, name_key(name)} or not (wanted or key in _NOTHING)
    }
    if agreed and (others := {n for n in names.values() if name_key(n) not in agreed}):
        collection.warnings.append(
            f"Left out, as none of the classes: {some_of(others)}. If one is another word for a "
            "class, map it with labels.WORD=CLASS."
        )
    spelt = agreed or spellings(names.values())
    return {key: spelt[name_key(name)] for key, name in names.items() if name_key(name) in spelt}
