"""Compare and print the names of classes, domains and sites, however they were typed."""

import hashlib
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

# A separator beside a letter. Between digits or at an end it has meaning, as in 1-2, -1 and A-.
_SEPARATOR = re.compile(r"(?<=[^\W_])[ _-](?=[^\W\d_])|(?<=[^\W\d_])[ _-](?=\d)")
_EXAMPLE = " For example: "
FEATURE_FILES = "features"  # starts the backbone's name where files hold features, and no images


@lru_cache(maxsize=2**16)
def name_key(name: str) -> str:
    """A key to compare names by: equal for `No Tumor` and `no_tumor`, or for `01` and `1.0`."""
    key = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return re.sub(r"^0*(\d+?)(\.0+)?$", r"\1", _SEPARATOR.sub("", key))


def spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each `name_key` among `names` to its commonest spelling, sorted by key."""
    tidy: Counter[str] = Counter()
    for name, count in Counter(names).items():
        tidy[unicodedata.normalize("NFC", name).strip()] += count
    ranked = sorted(tidy, key=lambda name: (tidy[name], name))
    return dict(sorted({name_key(name): name for name in ranked}.items()))


def folder_name(name: str) -> str:
    """A name that is safe on any file system, and distinct for distinct names."""
    if re.fullmatch(r"[a-z0-9_-]{1,64}", name):
        return name
    readable = re.sub(r"[^A-Za-z0-9_-]", "-", name)[:40]
    return f"{readable}.{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


def counted(count: int, noun: str, plural: str = "") -> str:
    """Such as "1 site" or "1,200 images". `plural` is for nouns that take more than an s."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def some_of(names: Iterable[str], most: int = 8) -> str:
    """The first `most` names in sorted order, for a message: "a, b and 3 more"."""
    listed = sorted(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def printable(text: str) -> str:
    """Spell out control characters and undecodable bytes, which a file's name may hold."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def with_example(text: str, example: str) -> str:
    """A message and an example that names a file or a patient, which only the console shows."""
    return f"{text}{_EXAMPLE}{example}"


def without_example(text: str) -> str:
    """The message as it may stand in a file that is shared."""
    return text.partition(_EXAMPLE)[0]


def set_flag(key: str, value: str) -> str:
    """The flag that gives a setting this value, as it is typed in a shell."""
    return f"--set {shlex.quote(f'{key}={value}')}"


def unit_of(task: str) -> str:
    """What a task counts: `case` or `image`."""
    return "case" if task.endswith("cases") else "image"
