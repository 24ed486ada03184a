"""One definition of a setting serves its Python keyword, its flag, `--help` and `config.json`."""

from dataclasses import MISSING, field
from typing import Any


def option(help: str, default: Any = MISSING, **flag: Any) -> Any:
    """A dataclass field that carries its help text. `flag` holds further arguments for `argparse`."""
    return field(default=default, metadata={"help": help, **flag})
