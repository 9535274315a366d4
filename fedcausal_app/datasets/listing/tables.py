"""Tables as people save them (CSV, JSON and workbooks), and what their cells mean."""

import csv
import io
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from fedcausal_app.common.names import name_key
from fedcausal_app.datasets.listing.exports import read_objects
from fedcausal_app.errors import InputError, as_input_error
from fedcausal_app.stored.files import decode_text

_WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xls", ".ods"}
_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
TABLE_SUFFIXES = {".csv", ".tsv", *_WORKBOOK_SUFFIXES, *_JSON_SUFFIXES}
MOST_BYTES, MOST_COLUMNS = 2**29, 30_000
_LAST_HEADER_LINE = 50
_SAMPLE_ROWS = 2000
_WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_BLANKS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null"}
_WORDS = {"true": 1.0, "yes": 1.0, "y": 1.0, "false": 0.0, "no": 0.0, "n": 0.0}
_WORDS |= {"present": 1.0, "absent": 0.0, "uncertain": -1.0}
_SEPARATORS = r"[|;,+&\n\t\uff0c\uff1b\u3001]| and "

_Row = tuple[int, Sequence[str]]  # its line, and a cell for each column
_Line = TypeVar("_Line", tuple[int, str, list[str]], tuple[str, int, list[str]])
HeaderScore = Callable[[list[str]], int]  # how many of the path and the label a header would name


@dataclass
class TextTable:
    """A header and its rows, all as text."""

    path: Path
    names: list[str]
    rows: list[_Row]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def column(self, name: str) -> list[str]:
        """The cells of the first column with this name."""
        place = self.names.index(name)
        return [cells[place] for _, cells in self.rows]

    def without_header(self) -> "TextTable":
        """The table with its header as the first row, and with numbered columns."""
        names = [f"column {number}" for number in range(1, len(self.names) + 1)]
        first = (self.rows[0][0] - 1 if self.rows else 1), self.names
        return replace(self, names=names, rows=[first, *self.rows])

    def sample(self, name: str) -> list[str]:
        """Evenly spaced cells of that column, enough to tell what it holds."""
        place = self.names.index(name)
        return [cells[place] for _, cells in self.rows[:: len(self.rows) // _SAMPLE_ROWS + 1]]


def read_table(path: Path, score: HeaderScore) -> TextTable:
    """Read a table. Its header is the line with the best `score`, so a title may stand above."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"{path} has over {MOST_BYTES:,} bytes. Give a smaller label file.")
        raw = path.read_bytes()
        if raw.startswith(_WORKBOOK_MARKS):
            return _from_workbook(path, raw, score)
        text = decode_text(raw)
        is_json = path.suffix.lower() in _JSON_SUFFIXES
        return _from_json(path, text) if is_json else _from_csv(path, text, score)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (UnicodeError, csv.Error) as error:
        raise InputError(f"{path} is not a CSV file ({error}). Save it as CSV in UTF-8.") from None


def _as_cell(value: Any) -> str:
    """A value as text. A list of findings is joined by `|`."""
    if isinstance(value, list | tuple):
        return "|".join(map(_as_cell, value))
    if isinstance(value, float) and value.is_integer():  # a workbook has no whole numbers
        value = int(value)
    return "" if value is None else sys.intern(str(value).strip())


def _header_among(lines: list[_Line], score: HeaderScore) -> _Line:
    """The likeliest header, which lies below no image's row. A line's cells are its last part."""
    rows = (
        n for n, (*_, cells) in enumerate(lines) if len(cells) > 1 and any(map(is_file_name, cells))
    )
    return max(lines[: next(rows, len(lines)) + 1], key=lambda line: _header_rank(line[2], score))


def _header_rank(names: list[str], score: HeaderScore) -> tuple[int, int]:
    """Of lines that name both columns, the first is the header. Of others, the widest."""
    named = score(names)
    return named, 0 if named > 1 else sum(map(bool, names[1:])) + any(names)  # pandas's index


def _from_csv(path: Path, text: str, score: HeaderScore) -> TextTable:
    lines = list(io.StringIO(text, newline="")) or [""]

    def rows(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        return ((reader.line_num, list(map(_as_cell, cells))) for cells in reader)

    headers = [
        (number, delimiter, next(rows([line], delimiter), (0, []))[1])
        for number, line in enumerate(lines[:_LAST_HEADER_LINE], 1)
        for delimiter in ",;\t|"
    ]
    if all(len(names) < 2 for *_, names in headers) and path.suffix.lower() == ".txt":
        return _from_words(path, lines)
    start, delimiter, names = _header_among(headers, score)
    numbered = ((start + line, cells) for line, cells in rows(lines[start:], delimiter))
    table = TextTable(path, names, list(_below(names, numbered)))
    for line, cells in table.rows:
        if any(cells[len(names) :]):
            raise broken_row(path, line, delimiter)
    return table


def _from_words(path: Path, lines: list[str]) -> TextTable:
    """Columns between spaces. The last has the rest of its line, as in `a.png no tumour`."""
    filled = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    width = min((len(line.split()) for _, line in filled), default=1)
    rows = [(number, line.split(maxsplit=max(width - 1, 1))) for number, line in filled]
    names = rows[0][1] if rows else []
    return TextTable(path, names, list(_below(names, rows[1:])))


def broken_row(path: Path, line: int, delimiter: str = ",") -> InputError:
    """The error for a row that a stray quote or delimiter has broken."""
    return InputError(
        f"{path}, line {line}: its cells do not match the header. Close each quote, and put "
        f"quotes around a cell that holds {delimiter!r}."
    )


def _below(names: list[str], rows: Iterable[tuple[int, list[str]]]) -> Iterator[_Row]:
    for line, cells in rows:
        if any(cells) and cells != names:  # joined files repeat their header
            yield line, (*cells, *[""] * (len(names) - len(cells)))


def _from_workbook(path: Path, raw: bytes, score: HeaderScore) -> TextTable:
    from python_calamine import CalamineWorkbook

    with as_input_error(
        lambda _: f"Cannot read {path} as a workbook. Save it as CSV, or unpack it."
    ):
        book = CalamineWorkbook.from_filelike(io.BytesIO(raw))
        grids = {name: _grid(book.get_sheet_by_name(name)) for name in book.sheet_names}
    headers = [
        _header_among([(name, n, row) for n, row in enumerate(grid[:_LAST_HEADER_LINE], 1)], score)
        for name, grid in grids.items()
        if grid
    ]
    if not headers:
        return TextTable(path, [], [])
    sheet, start, names = max(headers, key=lambda header: _header_rank(header[2], score))
    rows = list(_below(names, enumerate(grids[sheet][start:], start + 1)))
    others = ", ".join(repr(name) for name, grid in grids.items() if name != sheet and grid)
    note = f"Of {path.name}, the sheet {sheet!r} is read, and not {others}."
    if any(name != sheet and cells == names for name, _, cells in headers):
        return TextTable(path, names, rows, warnings=[f"{note} Join the sheets that have labels."])
    return TextTable(path, names, rows, [note] if others else [])


def _grid(sheet: Any) -> list[list[str]]:
    """A sheet's cells. One that is merged down its column counts for each of its rows."""
    grid = [list(map(_as_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in grid[top + 1 : bottom + 1]:
            row[left : left + 1] = grid[top][left : left + 1]
    return grid


def _from_json(path: Path, text: str) -> TextTable:
    objects = read_objects(path, text)
    names = list(dict.fromkeys(key for _, item in objects for key in item))
    if len(names) > MOST_COLUMNS:
        raise InputError(f"{path} has over {MOST_COLUMNS:,} keys. Write one object for each image.")
    cells = ((line, [_as_cell(item.get(name)) for name in names]) for line, item in objects)
    return TextTable(path, list(map(_as_cell, names)), list(_below(names, cells)))


def is_file_name(cell: str) -> bool:
    """Whether it ends as an image's name does."""
    return bool(
        re.search(
            r"\.(jpe?g|png|tiff?|bmp|dcm|webp|heic|gif|nii|gz|svs|ndpi|h5)$", cell, re.IGNORECASE
        )
    )


def is_blank(cell: str) -> bool:
    """Whether the cell is empty, or holds what programs write for an empty one."""
    return cell.lower() in _BLANKS


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return _WORDS.get(cell.lower())


def is_fraction(cell: str) -> bool:
    """Whether the cell holds a number that is not whole, as a measurement does."""
    return bool(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", cell))


def is_one(cell: str) -> bool:
    """Whether the cell says that a finding is there."""
    return _number(cell) == 1


def is_uncertain(cell: str) -> bool:
    """Whether the cell holds -1, which tables of findings use for "perhaps"."""
    return _number(cell) == -1


def is_flag(cell: str) -> bool:
    """Whether the cell is one of 1, 0, -1 and blank, however it is spelt."""
    return is_blank(cell) or _number(cell) in (1, 0, -1)


def findings_of(labels: Iterable[str], keeps_slashes: bool = False) -> dict[str, list[str]]:
    """Each distinct label's parts: those of `a|b`, of `a, b`, or of a list as Python writes it.

    Spaces part a label only where all words recur in other labels, unlike those of `no tumour`.
    """
    parts = {label: parts_of(label, keeps_slashes) for label in sorted(set(labels))}
    if any(len(findings) > 1 for findings in parts.values()):
        return parts
    words = {label: label.split() for label in parts}
    uses = Counter(word for each in words.values() for word in set(each))
    lists = [each for each in words.values() if len(each) > 1]
    recurring = sum(all(uses[word] > 1 for word in each) for each in lists)
    are_uneven = len(set(map(len, words.values()))) > 1
    return words if are_uneven and 2 * recurring > len(lists) else parts


def parts_of(cell: str, keeps_slashes: bool = False) -> list[str]:
    """The names in one cell."""
    inner = re.sub(r'^(\{"choices": *)?\[(.*)\]\}?$', r"\2", cell)
    parts = (
        inner.split("|")
        if "|" in inner
        else re.split(_SEPARATORS + ("" if keeps_slashes else "|/"), inner)
    )
    return [name for part in parts if (name := part.strip(" '\""))]


def combined_labels(labels: Iterable[str]) -> dict[str, list[str]]:
    """The labels that list several findings, with those. `cat, domestic` alone lists none."""
    parts = findings_of(labels)
    uses = Counter(key for findings in parts.values() for key in set(map(name_key, findings)))
    return {
        label: findings
        for label, findings in parts.items()
        if len(set(findings)) > 1
        and ("|" in label or "[" in label or all(uses[name_key(part)] > 1 for part in findings))
    }
