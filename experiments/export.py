"""Write a run's best distinct action lists, or its network."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agents.run.folder import PROGRAM
from agents.run.reading import read_run
from amc_env.deploy.files import write_whole
from amc_env.errors import InputError, check_choice, check_whole_number
from amc_env.options import option
from experiments.action_lists import as_csv, as_json
from experiments.command import Parser, fill, run_command
from experiments.summary import command

WRITERS = {"json": as_json, "csv": as_csv}
FORMATS = (*WRITERS, "pt2")


@dataclass(frozen=True)
class Export:
    run: Path = option("a run folder", positional=True, type=Path)
    format: str | None = option(f"{', '.join(FORMATS)} (default: the suffix of --out, or json)", None)
    top: int = option("how many action lists; the first is the delivered one", 1, metavar="K")
    out: Path | None = option("the file to write (default: standard output)", None, type=Path, metavar="FILE")


def main(arguments: Sequence[str] | None = None) -> None:
    export = fill(Export, Parser("export", __doc__, Export).given(arguments))
    suffix = export.out.suffix[1:].lower() if export.out else None
    kind = export.format or (suffix if suffix in FORMATS else "json")
    check_choice("format", kind, FORMATS)
    check_whole_number("--top", export.top, 1)
    run = read_run(export.run)
    if export.out and export.out.exists():
        raise InputError(f"{export.out} exists and is never overwritten: remove it, or give another --out")

    content: str | bytes
    if kind == "pt2":
        if not run.finalists:
            raise InputError(f"{export.run} has delivered no network: export its action lists, and apply one")
        if export.out is None:
            raise InputError(f"a network cannot be printed: give --out, or use {export.run / PROGRAM} itself")
        content, done = (export.run / PROGRAM).read_bytes(), ""
    else:
        episodes = run.ranking()[: export.top]
        if not episodes:
            raise InputError(f"{export.run} has no episodes yet: wait for the first, or search again")
        content = WRITERS[kind](run.config, episodes)
        done = f"; prune with it by: {command('apply')} --actions {shlex.quote(str(export.out))}"
    if export.out is None:
        print(content, end="", flush=True)
    else:
        export.out.parent.mkdir(parents=True, exist_ok=True)
        write_whole(export.out, content)
        print(f"wrote {export.out}{done}")


if __name__ == "__main__":
    sys.exit(run_command(main))
