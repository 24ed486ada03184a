"""`amc NAME ...` is `python -m experiments.NAME ...`."""

import importlib
import sys

from experiments.cli.command import run_command

COMMANDS = {
    "search": "search for the best pruned network within a budget",
    "inspect": "list a network's channel groups, their costs, and which are locked",
    "export": "write a run's pruned network, or its best action lists",
    "apply": "prune to given preserve ratios, without a search",
    "finetune": "recover accuracy by distillation from the original network",
    "train": "train a built-in network from scratch",
    "benchmark": "reproduce the measurements in the docs",
}


def main() -> int:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(
            "usage: amc COMMAND [--help]\n",
            *(f"  {name:10} {summary}" for name, summary in COMMANDS.items()),
            sep="\n",
        )
        return 0
    if name not in COMMANDS:
        print(f"error: unknown command {name!r}: use {', '.join(COMMANDS)}", file=sys.stderr)
        return 2
    return run_command(importlib.import_module(f"experiments.{name}").main, arguments)


if __name__ == "__main__":
    sys.exit(main())
