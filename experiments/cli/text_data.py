"""Loading the text files of `--data` for a Hugging Face model."""

import random
from dataclasses import dataclass, fields
from pathlib import Path

from amc_env.data.call_format import CallFormat
from amc_env.data.reading import Reader
from amc_env.errors import InputError
from experiments.cli.flags import BLOCK_LENGTH, Source, Text
from models.data.columns import read_rows
from models.data.text_files import SUFFIXES, find_text_files, read_text
from models.data.tokens import TextEncoder, Tokens
from models.loading.hugging_face import Pretrained, quiet_transformers

Files = tuple[Path, Path | None, Path | None]
TEXT_FORMS = f"a {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]} file, or a folder with train, val and test files of those"
# Of a larger training or validation file, only this many samples are tokenised, unless the caller needs more.
MAX_TOKENISED = 2**16
# The length of a sample if neither the config nor the tokenizer states a limit.
NO_LIMIT = 512


@dataclass(frozen=True)
class TextData:
    train: Reader
    validation: Reader | None
    test: Reader | None
    max_length: int
    notices: list[tuple[str, str]]


def text_files_for(source: Source, pretrained: Pretrained | None, path: Path) -> Files | None:
    """The files of each split, or None if the data is not text. Flags that do not fit the data are refused."""
    takes_text = pretrained is not None and pretrained.takes_text
    files = find_text_files(path) if takes_text or not path.is_dir() else None
    if files and not takes_text:
        raise InputError(f"{path} is text, and {source.model} has no tokenizer: give --model hf:NAME of a text model")
    if takes_text and not files and path.suffix != ".npz" and not (path / "train.npz").exists():
        cause = "does not exist" if not path.exists() else "has no train file" if path.is_dir() else "is no text file"
        raise InputError(f"{path} {cause}: give --data {TEXT_FORMS}")
    others = ("mean", "std", "input_size") if files else [field.name for field in fields(Text)]
    if flag := next((name for name in others if getattr(source, name)), None):
        raise InputError(f"--{flag.replace('_', '-')} does not apply to {'text' if files else path}: omit it")
    return files


def load_text(source: Source, pretrained: Pretrained, files: Files, max_samples: int, seed: int) -> TextData:
    """A language model reads a `.txt` file as running text. For any other model, each line is a sample."""
    if source.label_column and not pretrained.classes:
        raise InputError(f"{source.model} does not give each text one of several classes: omit --label-column")
    is_running = [file is not None and file.suffix.lower() == ".txt" and pretrained.is_language_model for file in files]
    length = _max_length(source, pretrained, is_running[0])
    encoder = TextEncoder(pretrained.tokenizer, pretrained.inputs, length, pretrained.decoder_start)
    splits, notices = list[Reader | None](), list[tuple[str, str]]()
    limit = max(max_samples, MAX_TOKENISED)
    for file, as_blocks, most in zip(files, is_running, (limit, limit, None), strict=True):
        if file is None:
            splits.append(None)
            continue
        with quiet_transformers():
            load_split = _blocks if as_blocks else _rows
            tokens, notice = load_split(source, pretrained, encoder, file, most, seed)
        is_useless = file == files[2] and bool(pretrained.classes) and tokens.targets is None
        keywords = CallFormat("keywords", keys=tuple(name for name in pretrained.inputs if name in tokens.inputs))
        splits.append(None if is_useless else Reader(tokens, "samples", keywords, tokens.targets is not None))
        notices.append(("Text", f"{file.name}: {notice}" + ", so it is not used" * is_useless))
    train, validation, test = splits
    assert train is not None
    return TextData(train, validation, test, length, notices)


def _max_length(source: Source, pretrained: Pretrained, is_running: bool) -> int:
    limit, special = pretrained.max_length, pretrained.tokenizer.num_special_tokens_to_add(pair=True)
    if source.max_length is None:
        return min(BLOCK_LENGTH, limit or BLOCK_LENGTH) if is_running else limit or NO_LIMIT
    if limit and source.max_length > limit:
        raise InputError(f"--max-length is {source.max_length} and {source.model} takes {limit} tokens: give fewer")
    if source.max_length < special + 2:
        raise InputError(f"--max-length {source.max_length} leaves no room for text: give {special + 2} or more")
    return source.max_length


def _blocks(
    source: Source, pretrained: Pretrained, encoder: TextEncoder, file: Path, most: int | None, seed: int
) -> tuple[Tokens, str]:
    tokens = encoder.blocks(read_text(file), most, seed)
    if not len(tokens):
        raise InputError(f"{file} has fewer than {encoder.max_length} tokens: give more text, or a lower --max-length")
    return tokens, f"{len(tokens):,} blocks of {encoder.max_length} tokens"


def _rows(
    source: Source, pretrained: Pretrained, encoder: TextEncoder, file: Path, most: int | None, seed: int
) -> tuple[Tokens, str]:
    is_plain = file.suffix.lower() == ".txt"
    columns = ((), None) if is_plain else (source.text_column, source.label_column)
    rows = read_rows(file, *columns, pretrained.classes, encoder.decoder_start is not None)
    chosen = sorted(random.Random(seed).sample(range(len(rows.texts)), min(most or len(rows.texts), len(rows.texts))))
    tokens = encoder.rows([rows.texts[i] for i in chosen], rows.labels and [rows.labels[i] for i in chosen])
    count = f"{len(tokens):,}" + f" of {len(rows.texts):,}" * (len(tokens) < len(rows.texts))
    parts = [f"{count} lines" if is_plain else f"{count} rows of {' and '.join(map(repr, rows.text_columns))}"]
    if rows.skipped:
        parts.append(f"{rows.skipped:,} skipped for a missing text or label")
    if tokens.cut:
        parts.append(f"{tokens.cut:,} cut to {encoder.max_length} tokens")
    if pretrained.classes:
        parts.append(f"labels in {rows.label_column!r}" if rows.labels else "no labels")
    return tokens, ", ".join(parts)
