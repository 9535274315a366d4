"""What people call the columns of a label file."""

import re
from collections.abc import Iterable

from fedcausal_app.common.names import name_key

ROLES = ("path", "label", "site", "split", "group")


def _with_endings(*names: str) -> list[str]:
    return [name + end for name in names for end in ("", "id", "name", "no", "number")]


# Where a file has several names for one role, the earliest here is taken.
_NAMES = {
    "path": ["path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img"],
    "label": ["label", "class", "classname", "category"],
    "site": _with_endings("site", "domain", "hospital", "centre", "center", "client"),
    "split": ["split", "subset", "set", "partition"],
    "group": _with_endings("group", "patient", "subject"),
}
_NAMES["path"] += ["imagename", "imagefile", "imagefilename", "imageindex", "imageid", "isicid"]
_NAMES["label"] += ["labels", "findinglabels", "choice", "dx", "diagnosis"]
# In a hospital's table, `site` is as often a place on the body.
_NAMES["site"][:0] = _with_endings("hospital", "centre", "center")

_LIKE = {
    "path": r"path|file|im(a?g|age)|photo|pic|scan|slide",
    "label": r"label|class|target|diagnos|finding|grade|level|pathology|type|outcome|^y$",
    "group": r"^((pat|pt)(id|no)|pid|mrn|patient|subject|lesion|case|study|person|group)$"
    r"|(patient|subject|lesion|case|study|person|participant|exam|slide|series|video|accession"
    r"|specimen|donor|group)(instance)?(id|uid|no|nr|num|number|code|key)$",
    "site": r"^(dataset|(data)?source|origin|site|domain|client|lab|scanner)(id|name|code)?$"
    r"|(hospital|clinic|institution|institute|facility|centre|center|provider)(id|name|code)?$",
    "split": r"^k?fold|split|subset|partition|^is(train|test|valid)",
}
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
    return any(name_key(name) in names for names in _NAMES.values())


def matching(role: str, names: Iterable[str]) -> list[str]:
    """The columns whose name gives them this role, the likeliest first."""
    order = _NAMES[role]
    ranks = {name: order.index(key) for name in names if (key := name_key(name)) in order}
    ranks |= {name: -1 for name in names if name.endswith(marked("", role))}
    return sorted(ranks, key=ranks.__getitem__)


def resembles(role: str, name: str) -> bool:
    """Whether the name suggests this role, though too weakly to take it."""
    return bool(re.search(_LIKE[role], re.sub(r"[\W_]", "", name_key(name))))
