"""One definition of a setting serves its Python keyword, its flag, `--help` and `config.json`."""

from collections.abc import Mapping
from dataclasses import MISSING, field
from typing import Any

from amc_env.errors import InputError

# By the name under which a setting is stored, its name for any kind of data. Both are keywords and flags.
ALIASES = {f"{use}_images": f"{use}_samples" for use in ("calibration", "validation", "episode")}


def option(help: str, default: Any = MISSING, **flag: Any) -> Any:
    """A dataclass field that carries its help text. `flag` holds further arguments for `argparse`."""
    return field(default=default, metadata={"help": help, **flag})


def with_stored_names(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """`keywords` with each alias replaced by the setting's stored name."""
    renamed = dict(keywords)
    for name, alias in ALIASES.items():
        if alias in renamed and renamed.setdefault(name, value := renamed.pop(alias)) != value:
            raise InputError(f"{alias} is {value} but {name}, its other name, is {renamed[name]}: give only one")
    return renamed
