"""Building a command's flags from dataclasses, and reporting bad input as one line with exit status 2."""

import argparse
import contextlib
import errno
import importlib
import json
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, fields
from functools import partial
from typing import Any, NoReturn, TypeVar

from amc_env.base.options import ALIASES, with_stored_names
from amc_env.base.telemetry import turn_telemetry_off_
from amc_env.errors import MEMORY_REMEDY, InputError, NearChanceWarning, is_out_of_memory
from models.errors import LoadError

BAD_INPUT = 2
INTERRUPTED = 130
Options = TypeVar("Options")


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, *option_classes: Any) -> None:
        # An abbreviation that works today would break when a later flag shares its prefix.
        super().__init__(prog=f"amc {command}", description=description, allow_abbrev=False)
        for option_class in option_classes:
            for field in sorted(fields(option_class), key=lambda field: bool(field.kw_only)):
                self._add_field(field.name, field.default, field.metadata)

    def _add_field(self, name: str, default: Any, metadata: Mapping[str, Any]) -> None:
        flag = dict(metadata)
        if flag.pop("positional", False):
            self.add_argument(name, **flag)
            return
        if default is False:
            flag["action"] = "store_true"
        elif default not in (MISSING, None, ()):
            flag.setdefault("type", type(default))
            flag["help"] += f" (default: {default})"
        flag["help"] = flag["help"].replace("%", "%%")
        flag["help"] += " (required)" * (default is MISSING)
        if name in ALIASES:
            flag["metavar"] = "N"
            self.add_argument(_flag(ALIASES[name]), default=argparse.SUPPRESS, **flag)
            flag["help"] = f"the same as {_flag(ALIASES[name])}"
        self.add_argument(_flag(name), default=argparse.SUPPRESS, **flag)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}: see '{self.prog} --help'")

    def given(self, arguments: Sequence[str] | None) -> dict[str, Any]:
        """The flags that appear in `arguments`, by field name. Defaults are left out."""
        return with_stored_names(vars(self.parse_args(arguments)))


def command(name: str, description: str | None, *option_classes: Any) -> Callable[[Sequence[str] | None], None]:
    """Build a command's `main`. It parses the flags before importing `experiments.jobs.NAME`, which loads PyTorch."""

    def main(arguments: Sequence[str] | None = None) -> None:
        given = Parser(name, description, *option_classes).given(arguments)
        importlib.import_module(f"experiments.jobs.{name}").run(given)

    return main


def as_flags(settings: dict[str, Any]) -> list[str]:
    """Convert stored settings to command-line arguments, so that the parser validates them like typed flags."""
    flags = []
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        if name in ("mean", "std", "input_size"):
            flags += [
                flag,
                *(map(str, value) if isinstance(value, list) else str(value).replace(",", ".").split()),
            ]
        elif name == "submodule":
            flags += [f"{flag}={part}" for part in (value if isinstance(value, list) else str(value).split())]
        elif name in ("stock_config", "no_transform_input"):
            flags += [flag] * (str(value).lower() not in ("false", "0"))
        elif name == "text_column":  # in a CSV cell, several names are written as JSON, because they may hold spaces
            flags += [f"{flag}={column}" for column in _as_names(value)]
        else:
            flags.append(f"{flag}={value}")
    return flags


def _as_names(value: Any) -> list[Any]:
    with contextlib.suppress(ValueError, TypeError):
        value = json.loads(value) if str(value).startswith("[") else value
    return value if isinstance(value, list) else [value]


def flags_for(option_class: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The `given` flags that are fields of `option_class`, and are not None."""
    return {field.name: given[field.name] for field in fields(option_class) if given.get(field.name) is not None}


def fill(option_class: Callable[..., Options], given: dict[str, Any]) -> Options:
    """Build `option_class` from the `given` flags, ignoring those that are not its fields."""
    for field in fields(option_class):  # type: ignore[arg-type]
        if field.default is MISSING and field.name not in given:
            raise InputError(f"{_flag(field.name)} is required: {field.metadata['help']}")
    return option_class(**flags_for(option_class, given))


def run_command(main: Callable[[Sequence[str] | None], None], arguments: Sequence[str] | None = None) -> int:
    """Run a command's `main` and return the exit status."""
    turn_telemetry_off_()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = partial(_show_warning_, warnings.showwarning, set())
            main(arguments)
    except (InputError, LoadError) as error:
        return _fail(str(error))
    except NearChanceWarning as warning:
        return _fail(f"{warning}; use --allow-chance to continue anyway")
    except BrokenPipeError:  # a pipe's reader, such as `head`, has exited, which is not an error
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return _fail(f"{error}: free some space, then continue a search or a fine-tuning with --resume RUN")
        return _fail(f"{error}: check the path and its permissions")
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return _fail(f"there is not enough memory: {MEMORY_REMEDY}; a search or a fine-tuning can go on with --resume")
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        return INTERRUPTED
    return 0


def _show_warning_(
    default_handler: Callable[..., None], shown: set[str], message: Any, category: type[Warning], *location: Any
) -> None:
    """Print each of this project's warnings once, and add it to `shown`. Pass any other to `default_handler`."""
    if category.__module__ not in (InputError.__module__, LoadError.__module__):
        default_handler(message, category, *location)
    elif str(message) not in shown:
        shown.add(str(message))
        print("warning:", message, file=sys.stderr)


def _fail(message: str) -> int:
    print("error:", " ".join(message.splitlines()), file=sys.stderr)
    return BAD_INPUT


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
