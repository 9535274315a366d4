"""The roles that a label file's columns can have, and the names that suggest each."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, islice

from fedcausal_app.common.names import name_key, some_of
from fedcausal_app.datasets.listing.tables import (
    TextTable,
    broken_row,
    is_blank,
)
from fedcausal_app.datasets.records import part_of
from fedcausal_app.errors import InputError

ROLES = ("path", "label", "site", "split", "group", "case")


def _with_endings(*names: str) -> list[str]:
    return [name + end for name in names for end in ("", "id", "name", "no", "number")]


# Where a file has several names for one role, the earliest here is taken.
_NAMES = {
    "path": ["path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img"],
    "label": ["label", "class", "classname", "category"],
    # `site` comes late, because in a hospital's table it is as often a place on the body.
    "site": _with_endings("hospital", "centre", "center", "site", "domain", "client"),
    "split": ["split", "subset", "set", "partition"],
    "group": _with_endings("patient", "subject", "mrn", "group"),
    # Only where the task has cases. A slide's or a series' number starts again for each patient.
    "case": [*_with_endings("case", "bag"), "slide", "slideid", "slidename", "series", "seriesid"],
}
_NAMES["path"] += ["imagename", "imagefile", "imagefilename", "imageindex", "imageid", "isicid"]
_NAMES["label"] += ["labels", "findinglabels", "choice", "dx", "diagnosis", "groundtruth"]

_LIKE = {
    "label": r"^(?!.*(confiden|confirm|score|prob|source|method|date|type$|by$))"
    r".*(label|class|category|target|diagnos|finding|grade|level|pathology|outcome|malignan)",
    "place": r"location|camera|device|machine|vendor|manufacturer",
    "reader": r"^(rad|(annotator|reader|rater|grader|observer|expert|radiologist|label+er))"
    r"(id|name|no)?$",
    "site": r"^(dataset|(data)?source|origin|site|domain|client|lab|scanner)(id|name|code)?$"
    r"|(hospital|clinic|institution|institute|facility|centre|center|provider)(id|name|code)?$",
    "split": r"^k?fold|split|subset|partition(?!label)|^is(train|test|valid)",
}
# For the roles that may be absent: what such a column holds, and the risk of ignoring it.
OPTIONAL = {
    "site": ("a site", "Its sites are then not told apart."),
    "split": ("a split", "Rows that it marks for testing may then train."),
}
MOSTLY = 0.8
_MOST_OPTIONS = 8  # that a refusal offers
_SIDES = dict.fromkeys(("left", "l", "os", "le"), "left") | {"cc": "cc", "frontal": "frontal"}
_SIDES |= dict.fromkeys(("right", "r", "od", "re"), "right") | {"mlo": "mlo", "lateral": "lateral"}
_PAIRS = [{"left", "right"}, {"cc", "mlo"}, {"frontal", "lateral"}]
_MARK = re.compile(rf" \((?:{'|'.join(ROLES)})\)$")


def marked(name: str, role: str) -> str:
    """A column's name with its role, as the copy of a Python dataset has it."""
    return f"{name} ({role})"


def unmarked(name: str) -> str:
    """Undo `marked`."""
    return _MARK.sub("", name)


def key_of(name: str) -> str:
    """A key to compare columns' names by."""
    return name_key(unmarked(name))


def is_known(name: str) -> bool:
    """Whether a column gets a role by its name alone."""
    return any(name_key(name) in names for role, names in _NAMES.items() if role != "case")


def matching(role: str, names: Iterable[str]) -> list[str]:
    """The columns whose name gives them this role, the likeliest first."""
    order = _NAMES[role]
    ranks = {name: order.index(key) for name in names if (key := name_key(name)) in order}
    ranks |= {name: -1 for name in names if name.endswith(marked("", role))}
    return sorted(ranks, key=ranks.__getitem__)


def resembles(role: str, name: str) -> bool:
    """Whether the name suggests this role, though too weakly to take it."""
    return bool(re.search(_LIKE[role], re.sub(r"[\W_]", "", name_key(name))))


class MissingColumnError(InputError):
    """A table lacks a column for the path or the label."""


@dataclass
class ColumnRoles:
    """The column that has each role. The label may be one-hot, and the path one for each side."""

    table: TextTable
    columns: dict[str, list[str]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def ignored(self) -> list[str]:
        """The columns that have no role."""
        used = {name for names in self.columns.values() for name in names}
        return [name for name in self.table.names if name and name not in used]

    def cells(self, name: str | None) -> list[str]:
        """The cells of a column, with nothing for the likes of `NA`. No column gives blanks."""
        cells = self.table.column(name) if name is not None else [""] * len(self.table.rows)
        for (line, _), cell in zip(self.table.rows, cells, strict=True):
            if "\n" in cell:
                raise broken_row(self.table.path, line)
        return ["" if is_blank(cell) else cell for cell in cells]

    def first(self, role: str) -> str | None:
        """The column with this role, if there is one. `reader` is whoever gave a row's label."""
        readers = (name for name in self.ignored if role == "reader" and resembles(role, name))
        return next(chain(self.columns.get(role, ()), readers), None)

    def labels_for(self, side: str | None) -> list[str]:
        """The label's columns for an image of this side. It has none if only the other has one."""
        names = self.columns["label"]
        if len(names) > 1 or not side or side_of(names[0]) in (None, side):
            return names
        twin = other_side(names[0], self.table.names)
        return [twin] if twin and side_of(twin) == side else []

    def by_role(self) -> dict[str, str]:
        """Each role's column, as `columns.*` would name it."""
        return {role: ",".join(map(unmarked, self.columns[role])) for role in self.columns}

    def describe(self) -> str:
        """One line on which columns are used for what, and which are not."""
        used = ", ".join(f"{name!r} as the {role}" for role, name in self.by_role().items())
        ignored = f" Ignored: {some_of(map(repr, self.ignored), 30)}." if self.ignored else ""
        return f"Columns: {used}.{ignored}"

    def looks_like(self, role: str, name: str) -> bool:
        """Whether the column's name, or for a split its cells, suggest this role."""
        cells = set(self.table.sample(name)) - {""} if role == "split" else set()
        return bool(cells and all(map(part_of, cells))) or resembles(role, name)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def side_of(name: str) -> str | None:
    """The eye, breast or view that the name of a column or a file has, if any."""
    return next((_SIDES[word] for word in _words(name) if word in _SIDES), None)


def other_side(name: str, names: Iterable[str]) -> str | None:
    """The column that is called as this one is, but for the other eye, breast or view."""

    def rest(name: str) -> list[str]:
        return [word for word in _words(name) if word not in _SIDES]

    side = side_of(name)
    return next((n for n in names if {side, side_of(n)} in _PAIRS and rest(n) == rest(name)), None)


def offer(table: TextTable, fault: str, options: Iterable[tuple[str, str]]) -> str:
    """A refusal that shows each column's commonest values, after the flag that picks it."""
    lines = [f"{table.path} {fault}. Pick one:"]
    for name, flag in islice(options, _MOST_OPTIONS):
        counts = Counter(cell for cell in table.column(name) if cell).most_common()
        lines.append(f"  {flag}   # {some_of((f'{v[:40]!r} ({n:,})' for v, n in counts), 4)}")
    return "\n".join(lines)


def quoted(names: list[str]) -> str:
    """A header, as a message quotes it."""
    text = ",".join(names)
    return repr(text if len(text) <= 600 else f"{text[:600]}...")
