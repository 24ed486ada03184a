"""Writing CSV that spreadsheets open safely, and parsing tables that a spreadsheet saved or a person typed."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

# Each row's line number, and its cells by column name.
Records = list[tuple[int, dict[str, str]]]
# Cells with these first characters get an apostrophe in front, so that a spreadsheet reads text and not a formula.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
DELIMITERS = ",;\t|"
TITLE = re.compile(r"[^\d,;|:=\t]+:?")
NUMBER = re.compile(r"([-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d{1,2})?)\s*(%?)")


def write(rows: Iterable[Sequence[Any]]) -> str:
    """The rows as CSV, with formula-like text escaped. A list in a cell is joined with spaces."""

    def cell(value: Any) -> Any:
        value = " ".join(map(str, value)) if isinstance(value, list) else value
        return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([cell(value) for value in row] for row in rows)
    return text.getvalue()


def number(text: str) -> float:
    """Parse a number written as `0.5`, `0,5` or `50%`."""
    match = NUMBER.fullmatch(unicodedata.normalize("NFKC", text).strip())
    if match is None:
        raise ValueError(f"{text[:40]!r} is not a number")
    return float(match[1].replace(",", ".")) / (100 if match[2] else 1)


def read_records(text: str, synonyms: Mapping[str, str], known: Set[str]) -> Records | None:
    """Parse a table with a header, leaving out empty cells. Return None if there is no header.

    The header is the first row with a `known` column name or a synonym of one. The delimiter is the one that yields
    the most known names; a tie goes to one under which no row is longer than the header.
    """
    headers = []
    for delimiter in DELIMITERS:
        for line, cells in _rows(text, delimiter):
            names = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
            names = [synonyms.get(name, name) for name in names]
            if found := len(known & set(names)):
                fits = not any(any(row[len(names) :]) for below, row in _rows(text, delimiter) if below > line)
                headers.append(((found, fits), delimiter, line, names))
                break
    if not headers:
        return None
    _, delimiter, header_line, names = max(headers, key=lambda header: header[0])
    rows = dict(_rows(text, delimiter))
    records = []
    for line, cells in rows.items():
        if line > header_line and cells != rows[header_line]:
            if any(cells[len(names) :]):
                raise ValueError(f"line {line} has more cells than the header; quote a decimal comma")
            records.append((line, {name: cell for name, cell in zip(names, cells, strict=False) if cell}))
    return records


def read_pairs(text: str, name: str, value: str) -> Records:
    """Parse text without a header into the columns `name` and `value`. Lines hold such pairs, or only values."""
    cleaned = (_clean(line.partition("#")[0]).replace('"', "").strip(",;| \t") for line in text.splitlines())
    lines = {number: re.sub(r"\s+%", "%", line) for number, line in enumerate(cleaned, 1) if line}
    if len(lines) > 1 and TITLE.fullmatch(lines[min(lines)]):
        del lines[min(lines)]
    pairs = {number: re.split(r"\s*[,;|:=\s]\s*", line, maxsplit=1) for number, line in lines.items()}
    # Commas separate values, unless every one can be read as the decimal comma of a ratio, as in `0,5`.
    decimal = all(re.fullmatch(r"((0,\d+|[01]|1,0+|\d+(,\d+)?%)([;|\s]+|$))+", line) for line in lines.values())
    only_numbers = all(re.fullmatch(r"[-+.,;|%eE\d\s]+", line) for line in lines.values())
    if only_numbers and (decimal or not _has_numeric_names(pairs)):
        separator = r"[;|\s]+" if decimal else r"\s*,?[;|\s]+|,"
        return [(number, {value: cell}) for number, line in lines.items() for cell in re.split(separator, line)]
    return [(number, dict(zip((name, value), pair, strict=False))) for number, pair in pairs.items()]


def _has_numeric_names(pairs: Mapping[int, list[str]]) -> bool:
    """Whether lines of two numbers are (name, ratio) pairs, as for the numbered layers of an `nn.Sequential`.

    A first number of 2 or more cannot be a ratio, so it must be a name.
    """
    is_paired = all(len(pair) == 2 and NUMBER.fullmatch(pair[1]) for pair in pairs.values())
    return is_paired and any(re.fullmatch(r"([2-9]|[1-9]\d+)(\.\d+)*", pair[0]) for pair in pairs.values())


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [_clean(cell).removeprefix("'") for cell in row]
            if any(cells) and not cells[0].startswith("#"):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(str(error)) from error


def _clean(cell: str) -> str:
    """Strip whitespace, invisible Unicode format characters left by pasting, and the DOS end-of-file mark."""
    return "".join(c for c in cell if unicodedata.category(c) != "Cf" and c != "\x1a").strip()
