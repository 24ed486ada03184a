"""Tables as text, to and from spreadsheets and people."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

Records = list[tuple[int, dict[str, str]]]
# A spreadsheet runs a cell that starts with one of these, unless an apostrophe comes first.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
DELIMITERS = ",;\t|"
TITLE = re.compile(r"[^\d,;|:=\t]+:?")
NUMBER = re.compile(r"([-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d{1,2})?)\s*(%?)")


def write(rows: Iterable[Sequence[Any]]) -> str:
    """CSV in which text stays text. A list becomes its items with spaces between."""

    def cell(value: Any) -> Any:
        value = " ".join(map(str, value)) if isinstance(value, list) else value
        return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([cell(value) for value in row] for row in rows)
    return text.getvalue()


def number(text: str) -> float:
    """0.5, 0,5 or 50%."""
    match = NUMBER.fullmatch(unicodedata.normalize("NFKC", text).strip())
    if match is None:
        raise ValueError(f"{text[:40]!r} is not a number")
    return float(match[1].replace(",", ".")) / (100 if match[2] else 1)


def read_records(text: str, synonyms: Mapping[str, str], known: Set[str]) -> Records | None:
    """The numbered rows below the first that has a `known` column name, without their empty cells.

    None where there is no such header.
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
    """Text with no header: a name and a value on each line, or values alone."""
    cleaned = (_clean(line.partition("#")[0]).replace('"', "").strip(",;| \t") for line in text.splitlines())
    lines = {number: re.sub(r"\s+%", "%", line) for number, line in enumerate(cleaned, 1) if line}
    if len(lines) > 1 and TITLE.fullmatch(lines[min(lines)]):
        del lines[min(lines)]
    pairs = {number: re.split(r"\s*[,;|:=\s]\s*", line, maxsplit=1) for number, line in lines.items()}
    # Commas separate values, unless each stands where a ratio's decimal mark would.
    decimal = all(re.fullmatch(r"((0,\d+|[01]|1,0+|\d+(,\d+)?%)([;|\s]+|$))+", line) for line in lines.values())
    if all(re.fullmatch(r"[-+.,;|%eE\d\s]+", line) for line in lines.values()) and (decimal or not _is_named(pairs)):
        separator = r"[;|\s]+" if decimal else r"\s*,?[;|\s]+|,"
        return [(number, {value: cell}) for number, line in lines.items() for cell in re.split(separator, line)]
    return [(number, dict(zip((name, value), pair, strict=False))) for number, pair in pairs.items()]


def _is_named(pairs: Mapping[int, list[str]]) -> bool:
    """The layers of an `nn.Sequential` have numbers for names, and one above 1 is no ratio."""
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
    """Without the invisible characters that pasting leaves, and the end-of-file mark of old editors."""
    return "".join(c for c in cell if unicodedata.category(c) != "Cf" and c != "\x1a").strip()
