"""`amc NAME ...` is `python -m experiments.NAME ...`."""

import importlib
import sys

from experiments.cli.command import run_command

COMMANDS = {
    "search": "search, then deliver the best network",
    "inspect": "list a network's groups, their costs and the locks",
    "export": "write a run's best action lists, or its network",
    "apply": "prune with an action list, with no search",
    "finetune": "win accuracy back by distilling from the original",
    "train": "train a built-in network from scratch",
    "benchmark": "measure every figure in the docs",
}


def main() -> int:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(
            "usage: amc COMMAND [--help]\n",
            *(f"  {name:10} {job}" for name, job in COMMANDS.items()),
            sep="\n",
        )
        return 0
    if name not in COMMANDS:
        print(f"error: unknown command {name!r}: use {', '.join(COMMANDS)}", file=sys.stderr)
        return 2
    return run_command(importlib.import_module(f"experiments.{name}").main, arguments)


if __name__ == "__main__":
    sys.exit(main())
