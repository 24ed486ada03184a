"""Finding a table's text and label columns, and reading the labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from models.data.text_files import Table, column_key, read_table
from models.errors import LoadError

# The usual names of the text columns, as `column_key` writes them. The first entry that a table has is used.
TEXT_COLUMNS = (
    *((f"{name}1", f"{name}2") for name in ("sentence", "question", "text")),
    *((f"{name}a", f"{name}b") for name in ("sentence", "text")),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    ("question", "context"),
    ("text", "textpair"),
    *((name,) for name in ("text", "sentence", "review", "content", "document", "comment", "tweet")),
)
# For a model with an encoder and a decoder, these come first.
SOURCE_AND_TARGET = (
    ("source", "target"),
    ("input", "output"),
    ("input", "target"),
    ("article", "highlights"),
    *((name, "summary") for name in ("text", "article", "document", "dialogue")),
)
LABEL_COLUMNS = ("label", "labels", "goldlabel", "class", "target", "sentiment", "category", "y")
# Data sets mark a sample without a label in these ways.
NO_LABEL = ("", "-", "-1")
NAMES_SHOWN = 12


@dataclass(frozen=True)
class TextRows:
    """`texts` has one or two texts for each sample. `skipped` counts the rows that lack a text or a label."""

    texts: list[tuple[str, ...]]
    labels: list[int] | None
    text_columns: list[str]
    label_column: str | None
    skipped: int


def read_rows(
    path: Path, text_columns: Sequence[str], label_column: str | None, classes: Mapping[int, str], has_decoder: bool
) -> TextRows:
    """`classes` has the names of a classifier's classes. For any other model it is empty, and no labels are read."""
    usual = (*SOURCE_AND_TARGET * has_decoder, *TEXT_COLUMNS)
    known = {*(name for names in usual for name in names), *LABEL_COLUMNS}
    table = read_table(path, known | {column_key(name) for name in (*text_columns, label_column or "") if name})
    given = [_index(table, name, "--text-column") for name in text_columns]
    label = _index(table, label_column, "--label-column") if label_column else _find_label(table, classes, given)
    indices = given or _find_texts(table, usual, label, classes)
    if label in given:
        raise LoadError(f"the column {label_column!r} is given for both the text and the labels: give two columns")
    rows = [(number, cells) for number, cells in table.rows if cells[indices[0]].strip()]
    if nested := [name for index, name in enumerate(table.columns) if index in indices and name in table.nested]:
        raise LoadError(
            f"the column {nested[0]!r} of {path} holds lists or objects: give a column with one text in each row"
        )
    if not classes or label is None or all(cells[label].strip() in NO_LABEL for _, cells in rows):
        label = labels = None
    else:
        rows, labels = _labelled(rows, label, classes, path)
    if not rows:
        raise LoadError(f"the column {table.columns[indices[0]]!r} of {path} is empty: give another --text-column")
    return TextRows(
        [tuple(cells[index] for index in indices) for _, cells in rows],
        labels,
        [table.columns[index] for index in indices],
        None if label is None else table.columns[label],
        len(table.rows) - len(rows),
    )


def _index(table: Table, name: str, flag: str) -> int:
    found = [index for index, column in enumerate(table.columns) if column == name]
    found = found or [index for index, column in enumerate(table.columns) if column_key(column) == column_key(name)]
    if len(found) != 1:
        count = "several columns" if found else "no column"
        raise LoadError(f"{table.path} has {count} named {name!r}: give {flag} one of {_listed(table.columns)}")
    return found[0]


def _find_label(table: Table, classes: Mapping[int, str], texts: Sequence[int]) -> int | None:
    """A column with a usual name or, failing that, the only one that holds nothing but the names of `classes`."""
    keys = {column_key(name): name for index, name in enumerate(table.columns) if index not in texts}
    if name := next((keys[key] for key in LABEL_COLUMNS if key in keys), None):
        return _index(table, name, "--label-column")
    names = {name.casefold() for name in classes.values()}
    others = [index for index in range(len(table.columns)) if index not in texts]
    found = [index for index in others if all(cell.strip().casefold() in names for cell in table.cells(index))]
    return found[0] if len(found) == 1 else None


def _find_texts(
    table: Table, usual: Sequence[Sequence[str]], label: int | None, classes: Mapping[int, str]
) -> list[int]:
    """Columns with usual names or, failing that, the only one that holds words."""
    keys = {column_key(name): name for name in table.columns}
    if names := next((names for names in usual if set(names) <= set(keys)), None):
        return [_index(table, keys[name], "--text-column") for name in names]
    class_names = {name.casefold() for name in classes.values()}
    if any(_number(name) is not None or name.casefold() in class_names for name in table.columns):
        raise LoadError(
            f"{table.path} seems to have no header, as it starts with {_listed(table.columns)}: "
            "add a first line that names the columns, such as text and label"
        )
    others = [index for index in range(len(table.columns)) if index != label]
    worded = [index for index in others if any(cell and _number(cell) is None for cell in table.cells(index))]
    if len(worded) != 1:
        raise LoadError(
            f"it is not plain which column of {table.path} holds the text: "
            f"give --text-column one of {_listed(table.columns)}"
        )
    return worded


def _labelled(
    rows: list[tuple[int, list[str]]], column: int, classes: Mapping[int, str], path: Path
) -> tuple[list[tuple[int, list[str]]], list[int]]:
    """The rows that have a label, and their class indices."""
    by_name = {name.strip().casefold(): index for index, name in classes.items()}
    values = {cells[column].strip().casefold() for _, cells in rows}
    # Classes may be named by numbers, such as 1 to 5 stars. If some labels are no such name, all numbers are indices.
    if not values <= {*by_name, *NO_LABEL}:
        numbers = {value: _number(value) for value in values}
        by_name = {name: index for name, index in by_name.items() if _number(name) is None}
        by_name |= {value: int(number) for value, number in numbers.items() if number is not None and number in classes}
    used = {by_name[value] for value in values if value in by_name}
    if "-1" in values - by_name.keys() and len(used) == len(classes) - 1:
        raise LoadError(
            f"{path} has the label -1 and lacks one of the model's classes, so -1 may be a class or a missing label: "
            f"number the classes from 0 to {max(classes)}, and leave a missing label empty"
        )
    kept, labels = [], []
    for line, cells in rows:
        if (value := cells[column].strip().casefold()) in by_name:
            kept.append((line, cells))
            labels.append(by_name[value])
        elif value not in NO_LABEL:
            raise LoadError(
                f"{path}, line {line} has the label {cells[column][:40]!r}: give a number from 0 to {max(classes)}, "
                f"or one of the model's classes ({_listed(list(classes.values()))})"
            )
    return kept, labels


def _number(cell: str) -> float | None:
    try:
        return float(cell)
    except ValueError:
        return None


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(repr(name[:40]) for name in names[:NAMES_SHOWN]) + more
