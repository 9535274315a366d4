"""Find the file that a row means: by its path, its name, its id, or a path of another machine."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize
from urllib.parse import unquote

from fedcausal_app.common.names import with_example
from fedcausal_app.datasets.images import SUFFIXES
from fedcausal_app.datasets.masks import is_mask_folder
from fedcausal_app.datasets.walk import find_images
from fedcausal_app.errors import InputError
from fedcausal_app.stored.files import user_path

_Parts = tuple[str, ...]


class _Match(NamedTuple):
    files: list[Path]
    dropped: _Parts  # the row's leading folders that these files' paths lack


class Locator:
    """Finds a label file's images. `searches` is false where a path must be right as it stands."""

    def __init__(self, table: Path, folders: Sequence[str], searches: bool) -> None:
        self._table, self._searches = table, searches or bool(folders)
        self._folders = [user_path(folder) for folder in folders]
        for folder in self._folders:
            if not folder.is_dir():
                raise InputError(f"There is no folder {folder}. Correct 'images'.")
        self._listing, self._endings = cache(_list_folder), cache(self._list_endings)
        self.notes: list[str] = []

    def locate(self, texts: Sequence[str]) -> dict[str, Path]:
        """Each text's file. For one that is not found, the path at which it was expected."""
        found, lost = {}, []
        for text in dict.fromkeys(texts):
            places = [self._as_typed(root, text) for root in self._folders or [self._table.parent]]
            if len(files := list(dict.fromkeys(filter(os.path.isfile, places)))) > 1:
                raise self._ambiguous(text, files)
            found[text] = files[0] if files else places[0]
            if not files and self._searches:
                lost.append(text)
        return found | self._search(lost, {found[text] for text in found.keys() - set(lost)})

    def _search(self, lost: list[str], taken: set[Path]) -> dict[str, Path]:
        """Match by the ends of paths. A file that is simply missing must not get its namesake."""
        matches = {text: match for text in lost if (match := self._match(text))}
        starts = {match.dropped for match in matches.values()} | ({()} if taken else set())
        found = {}
        for text, (files, dropped) in matches.items():
            if dropped and self._is_missing(text, dropped, starts):
                continue
            if len(files) > 1:
                raise self._ambiguous(text, files)
            if files[0] not in taken or not dropped:
                found[text] = files[0]
        if found:
            text, file = next(iter(found.items()))
            note = f"{len(found):,} file(s) were found by name."
            self.notes.append(with_example(note, f"{text} is {file}"))
        return found

    def _is_missing(self, text: str, dropped: _Parts, starts: set[_Parts]) -> bool:
        """If other rows match more of their path, as `dog/1.png` does, `cat/1.png` is missing."""
        if any(dropped[:end] in starts for end in range(1, len(dropped))):
            return True
        here = self._as_typed(self._table.parent, text)
        is_foreign = re.match(r"[/\\]|\w+:[/\\]", text) and not text.startswith(
            f"{self._table.parent}/"
        )
        return (() in starts and not is_foreign) or (not self._folders and here.parent.is_dir())

    def _match(self, text: str) -> _Match | None:
        """The files whose path ends most like the text."""
        for parts in _spellings(text):
            endings = self._endings(parts[-1]) if parts[-1] in self._by_name else {}
            for start in range(len(parts)):
                if files := endings.get(parts[start:-1]):
                    pictures = [file for file in files if not is_mask_folder(file.parent.name)]
                    return _Match(pictures or files, parts[:start])
        return None

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        """The images below the folders, by their name and by their name without its suffix."""
        files = defaultdict(list)
        roots = self._folders or [self._table.parent]
        for file in dict.fromkeys(file for root in roots for file in find_images(root)):
            stem, suffix = os.path.splitext(name := _folded(file.name))
            for key in (name, stem) if suffix in SUFFIXES else (name,):
                files[key].append(file)
        return files

    def _list_endings(self, name: str) -> dict[_Parts, list[Path]]:
        """The files of one name, by each run of folders that their paths end in."""
        endings = defaultdict(list)
        for file in self._by_name[name]:
            folders = tuple(map(_folded, file.parent.parts))
            for start in range(len(folders) + 1):
                endings[folders[start:]].append(file)
        return endings

    def _as_typed(self, root: Path, text: str) -> Path:
        """Find a file as Windows would: with either slash, and in any letter case."""
        exact = root / user_path(text)
        if os.path.lexists(exact):
            return exact
        wanted = root / text.replace("\\", "/")
        found = Path(wanted.anchor)
        for name in wanted.relative_to(found).parts:
            matches = self._listing(found).get(_folded(name), [])
            found /= matches[0] if len(matches) == 1 else name
        return found

    def _ambiguous(self, text: str, files: list[Path]) -> InputError:
        return InputError(
            f"{self._table}: {text!r} matches both {files[0]} and {files[1]}. Write more of its "
            "path, or set 'images' to the folders that are meant."
        )


def _spellings(text: str) -> Iterator[_Parts]:
    """The text's folders and name, and then as they were before Label Studio renamed the file."""
    plain = re.sub(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)", "", unquote(text).replace("?d=", ""))
    for spelling in dict.fromkeys((text, unquote(text), plain)):
        if parts := tuple(
            part for part in re.split(r"[/\\]", _folded(spelling)) if part.strip(".")
        ):
            yield parts


def _list_folder(folder: Path) -> dict[str, list[str]]:
    """The names in a folder, grouped by their case-folded form."""
    names: dict[str, list[str]] = {}
    if os.path.isdir(folder) and os.access(folder, os.R_OK):
        for name in os.listdir(folder):
            names.setdefault(_folded(name), []).append(name)
    return names


def _folded(name: str) -> str:
    return normalize("NFC", name).casefold()
