"""What every command shares: flags from dataclasses, and one line with exit status 2 for bad input."""

import argparse
import errno
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import MISSING, fields
from functools import partial
from typing import Any, NoReturn, TypeVar

from amc_env.errors import InputError, NearChanceWarning, NotPromisedWarning
from models.errors import LoadError, SkippedImageWarning

BAD_INPUT = 2
INTERRUPTED = 130
Options = TypeVar("Options")


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, *option_classes: Any) -> None:
        # An abbreviation that works today would break when a later flag shares its prefix.
        super().__init__(prog=f"amc {command}", description=description, allow_abbrev=False)
        for option_class in option_classes:
            for field in fields(option_class):
                self._add_field(field.name, field.default, dict(field.metadata))

    def _add_field(self, name: str, default: Any, flag: dict[str, Any]) -> None:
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
        self.add_argument(_flag(name), default=argparse.SUPPRESS, **flag)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}: see '{self.prog} --help'")

    def given(self, arguments: Sequence[str] | None) -> dict[str, Any]:
        """The flags that were typed, by field name."""
        return vars(self.parse_args(arguments))


def command(name: str, description: str | None, *option_classes: Any) -> Callable[[Sequence[str] | None], None]:
    """The command's `main`. Its job, and PyTorch with it, is imported only once the flags have been read."""

    def main(arguments: Sequence[str] | None = None) -> None:
        given = Parser(name, description, *option_classes).given(arguments)
        importlib.import_module(f"experiments.jobs.{name}").run(given)

    return main


def as_flags(settings: dict[str, Any]) -> list[str]:
    """Stored settings go through the parser, so that they are checked as typed ones are."""
    flags = []
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        if name in ("mean", "std", "input_size"):
            flags += [
                flag,
                *(map(str, value) if isinstance(value, list) else str(value).replace(",", ".").split()),
            ]
        else:
            flags.append(f"{flag}={value}")
    return flags


def own_flags(option_class: Any, given: dict[str, Any]) -> dict[str, Any]:
    return {field.name: given[field.name] for field in fields(option_class) if given.get(field.name) is not None}


def fill(option_class: Callable[..., Options], given: dict[str, Any]) -> Options:
    """The dataclass, from those of the `given` flags that are its own."""
    for field in fields(option_class):  # type: ignore[arg-type]
        if field.default is MISSING and field.name not in given:
            raise InputError(f"{_flag(field.name)} is required: {field.metadata['help']}")
    return option_class(**own_flags(option_class, given))


def run_command(main: Callable[[Sequence[str] | None], None], arguments: Sequence[str] | None = None) -> int:
    """Run a command's `main` and return the exit status."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = partial(_show_warning, warnings.showwarning, set())
            main(arguments)
    except (InputError, LoadError) as error:
        return _fail(str(error))
    except NearChanceWarning as warning:
        return _fail(f"{warning}; --allow-chance goes on regardless")
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return _fail(f"{error}: free some space; a search or a fine-tuning then goes on with --resume RUN")
        return _fail(f"{error}: check the path and its permissions")
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        return INTERRUPTED
    return 0


def _show_warning(
    usual: Callable[..., None], shown: set[str], message: Any, category: type[Warning], *place: Any
) -> None:
    """Ours in one line, and once."""
    if category not in (NotPromisedWarning, SkippedImageWarning):
        usual(message, category, *place)
    elif str(message) not in shown:
        shown.add(str(message))
        print("warning:", message, file=sys.stderr)


def _fail(message: str) -> int:
    print("error:", " ".join(message.splitlines()), file=sys.stderr)
    return BAD_INPUT


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
