"""CSV files as spreadsheets and Windows save them."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from fedcausal_app.errors import InputError
from fedcausal_app.names import name_key
from fedcausal_app.storage import decode_text

_LAST_HEADER_LINE = 50

Row = tuple[int, dict[str, str]]  # its line, and its cells by column


def read_table(
    path: Path, columns: Mapping[str, Iterable[str]], required: Iterable[str]
) -> Iterator[Row]:
    """Yield the line number and the cells of each row below the header.

    `columns` maps each column to the names that it may have. The header is the first line that has
    all the `required` columns.
    """
    try:
        raw = path.read_bytes()
        if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InputError(f"{path} is a workbook or an archive. Save it as CSV, or unpack it.")
        lines = list(io.StringIO(decode_text(raw), newline=""))
        header, delimiter, places = _find_header(path, lines, columns, list(required))
        reader = csv.reader(lines[header + 1 :], delimiter=delimiter, skipinitialspace=True)
        names = _cells(lines[header], delimiter)
        for cells in reader:
            line = header + 1 + reader.line_num
            cells = [cell.strip() for cell in cells]
            padded = cells + [""] * len(names)
            row = {column: padded[place] for column, place in places.items()}
            if any(cells[len(names) :]) or any("\n" in cell for cell in row.values()):
                raise InputError(
                    f"{path}, line {line}: its cells do not match the header. Close each quote, "
                    f"and put quotes around a cell that holds {delimiter!r}."
                )
            if any(cells) and cells != names:  # joined files repeat their header
                yield line, row
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (UnicodeError, csv.Error) as error:
        raise InputError(f"{path} is not a CSV file ({error}). Save it as CSV in UTF-8.") from None


def _cells(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in row]


def _find_header(
    path: Path, lines: list[str], columns: Mapping[str, Iterable[str]], required: list[str]
) -> tuple[int, str, dict[str, int]]:
    """The header's index among the lines, the delimiter, and each column's position."""
    for number, line in enumerate(lines[:_LAST_HEADER_LINE]):
        for delimiter in ",;\t|":
            keys = [name_key(cell) for cell in _cells(line, delimiter)]
            found = {
                column: name
                for column, names in columns.items()
                if (name := next((name for name in names if name in keys), None))
            }
            if found.keys() >= set(required):
                if twice := [name for name in found.values() if keys.count(name) > 1]:
                    raise InputError(f"{path} has two columns called {twice[0]!r}. Remove one.")
                return number, delimiter, {col: keys.index(name) for col, name in found.items()}
    raise InputError(f"{path} has no header row with the columns {', '.join(required)}. Add one.")
