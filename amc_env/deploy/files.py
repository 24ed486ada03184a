"""What all stored files share: a format version, and writes that are whole or absent."""

import os
from pathlib import Path
from typing import Any

from amc_env.errors import InputError

FORMAT = 1


def write_whole(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def check_format(version: Any, path: Path) -> None:
    if not isinstance(version, int) or not 1 <= version <= FORMAT:
        raise InputError(f"{path} has format {version!r} and this amc-prune reads {FORMAT}: upgrade amc-prune")
