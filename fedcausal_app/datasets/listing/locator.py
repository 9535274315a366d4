"""Find the file that a row means: by its path, its name, its id, or a path of another machine."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from unicodedata import normalize
from urllib.parse import unquote

from fedcausal_app.common.names import counted, with_example
from fedcausal_app.datasets.images.reader import SUFFIXES
from fedcausal_app.datasets.images.stacks import CASE_SUFFIXES
from fedcausal_app.datasets.listing.cases import find_images_or_cases
from fedcausal_app.datasets.listing.folders import (
    is_mask_folder,
    without_masks,
)
from fedcausal_app.errors import InputError
from fedcausal_app.settings.listing import Listing
from fedcausal_app.stored.files import cache_folder, user_path

_Parts = tuple[str, ...]
_LONGEST_PATH = 4096


class Locator:
    """Finds the images of the label file `table`, beside it or else in the folders of `images`."""

    def __init__(self, table: Path, settings: Listing) -> None:
        self._table, self._settings, folders = table, settings, settings.images
        # The paths in the cache's copy of a Python dataset must be right as they stand.
        self._searches = bool(folders) or not table.is_relative_to(cache_folder().absolute())
        self._folders = [user_path(folder) for folder in folders]
        self._roots = self._folders or [table.parent]
        for folder in self._folders:
            if not folder.is_dir():
                raise InputError(f"There is no folder {folder}. Correct 'images'.")
        self._listing, self._endings = cache(_list_folder), cache(self._list_endings)

    def locate(self, texts: Sequence[str], notes: list[str]) -> dict[str, list[Path]]:
        """Each text's file, or its folder's. For a missing one, the path where it was expected."""
        paths, folders, lost = {}, {}, []
        for text in dict.fromkeys(filter(None, texts)):
            places = [self._as_typed(root, text) for root in self._roots]
            if len(files := list(dict.fromkeys(filter(os.path.isfile, places)))) > 1:
                raise self._ambiguous(text, files)
            paths[text] = files[0] if files else places[0]
            if not files and self._searches:
                lost.append(text)
        by_name = self._search(lost, {paths[text] for text in paths.keys() - set(lost)})
        if not by_name and len(lost) == len(paths):  # an id may be only the start of a name
            started = {
                text: self._started_by(text) for text in lost if not self._folders_named(text)
            }
            by_name = {text: self._only(text, files) for text, files in started.items() if files}
        if example := next(iter(by_name), None):
            note = f"{counted(len(by_name), 'file was', 'files were')} found by name."
            notes.append(with_example(note, f"{example} is {by_name[example]}"))
        for text in (text for text in lost if text not in by_name):
            if matches := self._folders_named(text):
                folders[text] = without_masks(self._files_in(self._only(text, matches)))
        if folders:
            notes.append(f"{counted(len(folders), 'row names', 'rows name')} a folder of images.")
        return {text: [path] for text, path in (paths | by_name).items()} | folders

    def first_match(self, text: str) -> Path | None:
        """A file or a folder that the text could mean, if there is one."""
        if not 0 < len(text.strip("./\\")) < _LONGEST_PATH:
            return None
        places = [*filter(os.path.isfile, (self._as_typed(root, text) for root in self._roots))]
        if not places and self._searches:
            places = match[0] if (match := self._match(text)) else self._folders_named(text)
            places = places or self._started_by(text)
        return next(iter(places), None)

    def others_beside(self, listed: Collection[Path]) -> list[Path]:
        """The images that lie among the listed ones, but are none of them."""
        parents = (
            {*filter(os.path.isdir, {path.parent for path in listed})} if self._searches else ()
        )
        others = []
        for root in self._roots:
            if below := [parent for parent in parents if parent.is_relative_to(root)]:
                with suppress(InputError):  # a folder that cannot be opened holds none of ours
                    around = Path(os.path.commonpath(below))
                    around = around if around == root else around.parent  # and its like
                    others += without_masks(self._files_in(around))
        others = [path for path in dict.fromkeys(others) if path not in listed]
        # A listed path may lead to one of them by another way, as through `..` or a link.
        real = {os.path.realpath(parent) for parent in parents}
        if others and real != set(map(str, parents)):
            listed_really = set(map(os.path.realpath, filter(os.path.exists, listed)))
            others = [path for path in others if os.path.realpath(path) not in listed_really]
        return others

    def _files_in(self, folder: Path) -> list[Path]:
        return find_images_or_cases(folder, {}, self._settings)

    def _started_by(self, text: str) -> list[Path]:
        """The files whose names go on after this id, as `20586908_MG_R.dcm` does."""
        return without_masks(self._by_name.get(f"{_folded(text)}/", []))

    def _only(self, text: str, files: list[Path]) -> Path:
        if len(files) > 1:
            raise self._ambiguous(text, files)
        return files[0]

    def _folders_named(self, text: str) -> list[Path]:
        for parts in _spellings(text):
            folders = self._folders_by_name.get(parts[-1], [])
            ends = {folder: tuple(map(_folded, folder.parts[-len(parts) :])) for folder in folders}
            if matches := [
                folder for folder in folders if ends[folder] == parts or len(parts) == 1
            ]:
                exact = {self._as_typed(root, text) for root in self._roots}
                return [folder for folder in matches if folder in exact] or matches
        return []

    @cached_property
    def _folders_by_name(self) -> dict[str, list[Path]]:
        """The folders below the roots that hold images, at any depth."""
        parents = {file.parent for files in self._by_name.values() for file in files}
        folders = defaultdict(list)
        for folder in sorted({above for parent in parents for above in (parent, *parent.parents)}):
            if any(root in folder.parents for root in self._roots):
                for key in {_folded(folder.name), _without_zeros(folder.name)} - {""}:
                    folders[key].append(folder)
        return folders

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
        for file in dict.fromkeys(file for root in self._roots for file in self._files_in(root)):
            stem, suffix = os.path.splitext((name := _folded(file.name)).removesuffix(".gz"))
            has_suffix = suffix in SUFFIXES or suffix in CASE_SUFFIXES
            keys = (name, stem, _without_zeros(stem)) if has_suffix else (name,)
            start = re.match(r"([^\W_]{5,})[_ -]", stem)
            for key in filter(None, [*keys, start and f"{start[1]}/"]):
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
    if number := _without_zeros(text):
        yield (number,)


def _without_zeros(name: str) -> str:
    """A key for an id of digits, whose leading zeros a spreadsheet drops. Others have none."""
    match = re.fullmatch(r"0*([0-9]+)(\.0+)?", name)
    return f"\0{match[1]}" if match else ""


def _list_folder(folder: Path) -> dict[str, list[str]]:
    """The names in a folder, grouped by their case-folded form."""
    names: dict[str, list[str]] = {}
    if os.path.isdir(folder) and os.access(folder, os.R_OK):
        for name in os.listdir(folder):
            names.setdefault(_folded(name), []).append(name)
    return names


def _folded(name: str) -> str:
    return normalize("NFC", name).casefold()
