"""Results as HTML, which a notebook shows as tables."""

from collections.abc import Iterable, Sequence
from html import escape

from fedcausal_app.common.names import printable


def html_table(grid: Sequence[Sequence[str]], title: str = "") -> str:
    """A header and its rows. All text is escaped."""
    header, *rows = grid
    lines = [_row("th", header), *(_row("td", row) for row in rows)]
    return f"<table><caption>{_text(title)}</caption>{''.join(lines)}</table>"


def html_sentences(sentences: Iterable[str]) -> str:
    """A paragraph for each sentence."""
    return "".join(f"<p>{_text(one)}</p>" for one in sentences)


def _row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{_text(cell)}</{tag}>' for cell in cells)}</tr>"


def _text(text: str) -> str:
    return escape(printable(text))
