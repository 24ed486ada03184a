"""Run the benchmarks of docs/benchmarks.md, and print their tables."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from amc_env.base.options import option
from experiments.cli.benchmark_names import MORE_SEEDS, NETWORKS, SEEDS
from experiments.cli.command import command, run_command


@dataclass(frozen=True)
class Benchmark:
    only: Sequence[str] = option(f"some of {', '.join(NETWORKS)} (default: all whose data is given)", (), nargs="+")
    data: Path | None = option("a folder with cifar10/, checkpoints/ and imagenet-sample/", None, type=Path)
    seeds: int | None = option(
        f"seeds for each search (default: {SEEDS}; more for {' and '.join(MORE_SEEDS)})", None, type=int
    )
    docs: Path | None = option(
        "write the tables into DIR/benchmarks.md, and the plot beside it", None, type=Path, metavar="DIR"
    )


main = command("benchmark", __doc__, Benchmark)

if __name__ == "__main__":
    sys.exit(run_command(main))
