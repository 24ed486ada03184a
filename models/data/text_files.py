"""Reading text files: tables (`.tsv`, `.csv`), JSON lines, and plain text."""

import csv
import io
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from models.data.split_names import SPLIT_NAMES
from models.errors import LoadError

SUFFIXES = (".tsv", ".csv", ".jsonl", ".txt")
DELIMITERS = "\t,;|"
MAX_BYTES = 2**30
# The header is looked for among this many lines, since a title may stand above it.
HEADER_LINES = 8
# Each row's line number, and its cells.
Rows = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class Table:
    """Every row has a cell for each of `columns`. Those in `nested` hold JSON lists or objects."""

    path: Path
    columns: list[str]
    rows: Rows
    nested: frozenset[str] = frozenset()

    def cells(self, index: int) -> list[str]:
        return [cells[index] for _, cells in self.rows]


def column_key(name: str) -> str:
    """Column names are compared without regard to letter case, spaces and punctuation."""
    return "".join(filter(str.isalnum, name.casefold()))


def find_text_files(path: Path) -> tuple[Path, Path | None, Path | None] | None:
    """The training, validation and test files, or None if `path` is neither a text file nor a folder of them."""
    if not path.is_dir():
        return (path, None, None) if path.suffix.lower() in SUFFIXES else None
    files = sorted(file for file in path.iterdir() if file.suffix.lower() in SUFFIXES)
    train, validation, test = splits = [[f for f in files if f.stem.lower() in names] for names in SPLIT_NAMES.values()]
    if twice := next((found for found in splits if len(found) > 1), None):
        raise LoadError(f"{path} has both {twice[0].name} and {twice[1].name}: keep one file for each split")
    return (train[0], next(iter(validation), None), next(iter(test), None)) if train else None


def read_text(path: Path) -> str:
    if not path.is_file():
        raise LoadError(f"{path} does not exist: give --data a {', '.join(SUFFIXES)} file, or a folder of them")
    if path.stat().st_size > MAX_BYTES:
        raise LoadError(f"{path} is larger than {MAX_BYTES >> 30} GiB: give a part of it, since a few MB are enough")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise LoadError(f"{path} is not UTF-8 (at byte {error.start:,}): save it with the encoding UTF-8") from error
    if not text.strip():
        raise LoadError(f"{path} is empty: give a file with text in it")
    return text


def read_table(path: Path, known: Collection[str] = ()) -> Table:
    """`known` has the `column_key`s of likely columns, which help to find the header. Plain text has one column."""
    text, suffix = read_text(path), path.suffix.lower()
    if suffix == ".txt":
        return Table(path, ["text"], [(number, [line.strip()]) for number, line in _lines(text)])
    table = _from_json_lines(text, path) if suffix == ".jsonl" else _from_delimited(text, path, known)
    if not table.rows:
        raise LoadError(f"{path} has no rows below its header: give a file with a row for each sample")
    return table


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # `splitlines` would also split at characters such as U+2028, which occur inside sentences.
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _from_json_lines(text: str, path: Path) -> Table:
    records = []
    for number, line in _lines(text):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise LoadError(f'{path}, line {number} is not a JSON object: write one on each line, as {{"text": "..."}}')
        records.append((number, record))
    columns = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [(number, ["" if row.get(key) is None else str(row[key]) for key in columns]) for number, row in records]
    nested = {key for _, record in records for key, value in record.items() if isinstance(value, list | dict)}
    return Table(path, columns, rows, frozenset(nested))


def _from_delimited(text: str, path: Path, known: Collection[str]) -> Table:
    csv.field_size_limit(MAX_BYTES)
    start, delimiter, columns = _find_header(text, path, known)
    body = "\n" * start + "\n".join(text.split("\n")[start:])  # keeps the line numbers
    rows = [(number, [cell.strip() for cell in cells]) for number, cells in _split(body, delimiter, len(columns), path)]
    rows = [(number, cells) for number, cells in rows if any(cells) and cells != columns]
    width = max((index + 1 for index, name in enumerate(columns) if name), default=1)
    for number, cells in rows:
        if len(cells) < width or any(cells[len(columns) :]):
            raise LoadError(
                f"{path}, line {number} has {len(cells)} cell(s) and the header has {len(columns)}: "
                f"fill in the row, or put double quotes around text that contains {delimiter!r} or a line break"
            )
    return Table(path, columns[:width], [(number, cells[:width]) for number, cells in rows])


def _find_header(text: str, path: Path, known: Collection[str]) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and names. It is the first line with a `known` name, or else the first."""
    delimiters = sorted(DELIMITERS, key=lambda each: each != ("\t" if path.suffix.lower() == ".tsv" else ","))
    candidates = []
    for number, line in islice(_lines(text), HEADER_LINES):
        readings = [(each, [name.strip() for name in next(_reader(line, each))]) for each in delimiters]
        delimiter, names = max(readings, key=lambda each: (_count_known(each[1], known), len(each[1])))
        if any(names):
            candidates.append((number, delimiter, names))
    if not candidates:
        raise LoadError(f"{path} is empty: give a file with text in it")
    first = candidates[0]
    # In a table of one column, a later line is a sample, even if it reads "text".
    later = (each for each in candidates if _count_known(each[2], known) >= (1 if each is first else 2))
    return next(later, first)


def _count_known(names: list[str], known: Collection[str]) -> int:
    return sum(column_key(name) in known for name in names)


def _reader(text: str, delimiter: str, strict: bool = False) -> "csv.Reader":  # type: ignore[name-defined]
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _split(text: str, delimiter: str, width: int, path: Path) -> Rows:
    """Quotes enclose cells, as in a spreadsheet's file. But in files such as GLUE's they are plain characters.

    There, a quote at the start of a cell would join all rows up to the next quote. So if each of those lines is a
    whole row, quotes are taken as plain. Commas also occur in text, so with them it takes three such lines.
    """
    lines = [(number, line.split(delimiter)) for number, line in _lines(text)]
    lines_fit = all(len(cells) == width for _, cells in lines)
    reader, rows, last = _reader(text, delimiter, strict=True), Rows(), 0
    try:
        for cells in reader:
            breaks = reader.line_num - last - 1
            if (
                (breaks and width > 1 and _holds_rows(cells, width))
                if delimiter == "\t"
                else (breaks > 1 and lines_fit)
            ):
                return lines
            rows.append((last + 1, cells))
            last = reader.line_num
    except csv.Error as error:
        if lines_fit:
            return lines
        raise LoadError(
            f"{path}, line {last + 1} has a quote that does not enclose its whole cell: "
            'put the cell in double quotes, and write each quote inside it twice, as ""'
        ) from error
    has_joined_cells = any(len(cells) < width and "".join(cells).strip() for _, cells in rows)
    return lines if delimiter == "\t" and lines_fit and has_joined_cells else rows


def _holds_rows(cells: list[str], width: int) -> bool:
    """Whether a record that spans several lines has the tabs of a whole row on each."""
    return all(line.count("\t") == width - 1 for _, line in _lines("\t".join(cells)))
