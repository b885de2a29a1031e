"""Tables for the terminal and for spreadsheets."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

# What a spreadsheet would read as a formula, a number, a date or a truth value. In some countries
# it also starts a cell at each semicolon.
_NOT_TEXT = re.compile(
    r"^(?=[^a-z\[]|(true|false)$|(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]*\W*\d)"
    r"|(?<=;)(?=[\s\"]*[-+=@])",
    re.IGNORECASE,
)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Left-aligned columns. A control character in a cell is spelt out, so a row stays a line."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def csv_bytes(rows: Iterable[Iterable[str | float | None]]) -> bytes:
    """An apostrophe marks text that would not stay text. Excel needs the byte-order mark."""
    csv.writer(text := io.StringIO()).writerows(
        [_NOT_TEXT.sub("'", printable(cell)) if isinstance(cell, str) else cell for cell in row]
        for row in rows
    )
    return text.getvalue().encode("utf-8-sig")


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
