"""Find the file that a row means: by its path, its name, its id, or a path of another machine."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from unicodedata import normalize
from urllib.parse import unquote

from fedcausal_app.common.names import counted, with_example
from fedcausal_app.datasets.images.reader import SUFFIXES
from fedcausal_app.datasets.listing.folders import find_images, is_mask_folder
from fedcausal_app.errors import InputError
from fedcausal_app.stored.files import cache_folder, user_path

_Parts = tuple[str, ...]


class Locator:
    """Finds the images of the label file `table`, beside it or else in the given `folders`."""

    def __init__(self, table: Path, folders: Sequence[str]) -> None:
        self._table = table
        # The paths in the cache's copy of a Python dataset must be right as they stand.
        self._searches = bool(folders) or not table.is_relative_to(cache_folder().absolute())
        self._folders = [user_path(folder) for folder in folders]
        self._roots = self._folders or [table.parent]
        for folder in self._folders:
            if not folder.is_dir():
                raise InputError(f"There is no folder {folder}. Correct 'images'.")
        self._listing, self._endings = cache(_list_folder), cache(self._list_endings)

    def locate(self, texts: Sequence[str], notes: list[str]) -> dict[str, Path]:
        """Each text's file. For one that is not found, the path at which it was expected."""
        paths, lost = {}, []
        for text in dict.fromkeys(filter(None, texts)):
            places = [self._as_typed(root, text) for root in self._roots]
            if len(files := list(dict.fromkeys(filter(os.path.isfile, places)))) > 1:
                raise self._ambiguous(text, files)
            paths[text] = files[0] if files else places[0]
            if not files and self._searches:
                lost.append(text)
        by_name = self._search(lost, {paths[text] for text in paths.keys() - set(lost)})
        if example := next(iter(by_name), None):
            note = f"{counted(len(by_name), 'file was', 'files were')} found by name."
            notes.append(with_example(note, f"{example} is {by_name[example]}"))
        return paths | by_name

    def _search(self, lost: list[str], taken: set[Path]) -> dict[str, Path]:
        """Match by the ends of paths. A file that is simply missing must not get its namesake."""
        matches = {text: match for text in lost if (match := self._match(text))}
        starts = {dropped for _, dropped in matches.values()} | ({()} if taken else set())
        paths = {}
        for text, (files, dropped) in matches.items():
            if dropped and self._is_missing(text, dropped, starts):
                continue
            if len(files) > 1:
                raise self._ambiguous(text, files)
            if files[0] not in taken or not dropped:
                paths[text] = files[0]
        return paths

    def _is_missing(self, text: str, dropped: _Parts, starts: set[_Parts]) -> bool:
        """If other rows match more of their path, as `dog/1.png` does, `cat/1.png` is missing."""
        if any(dropped[:end] in starts for end in range(1, len(dropped))):
            return True
        here = self._as_typed(self._table.parent, text)
        is_absolute = re.match(r"[/\\]|\w+:[/\\]", text)
        is_foreign = is_absolute and not text.startswith(f"{self._table.parent}/")
        return (() in starts and not is_foreign) or (not self._folders and here.parent.is_dir())

    def _match(self, text: str) -> tuple[list[Path], _Parts] | None:
        """The files whose path ends most like the text, and the text's folders that they lack."""
        for parts in _spellings(text):
            endings = self._endings(parts[-1]) if parts[-1] in self._by_name else {}
            for start in range(len(parts)):
                if files := endings.get(parts[start:-1]):
                    pictures = [file for file in files if not is_mask_folder(file.parent.name)]
                    return pictures or files, parts[:start]
        return None

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        """The images below the folders, by their name and by their name without its suffix."""
        files = defaultdict(list)
        for file in dict.fromkeys(file for root in self._roots for file in find_images(root)):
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
        path = Path(wanted.anchor)
        for name in wanted.relative_to(path).parts:
            matches = self._listing(path).get(_folded(name), [])
            path /= matches[0] if len(matches) == 1 else name
        return path

    def _ambiguous(self, text: str, files: list[Path]) -> InputError:
        return InputError(
            f"{self._table}: {text!r} matches both {files[0]} and {files[1]}. Write more of its "
            "path, or set 'images' to the folders that are meant."
        )


def _spellings(text: str) -> Iterator[_Parts]:
    """The text's folders and name, and then as they were before Label Studio renamed the file."""
    plain = re.sub(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)", "", unquote(text).replace("?d=", ""))
    for spelling in dict.fromkeys((text, unquote(text), plain)):
        names = re.split(r"[/\\]", _folded(spelling))
        if parts := tuple(name for name in names if name.strip(".")):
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
