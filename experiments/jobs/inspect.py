"""`amc inspect`."""

from typing import Any

from amc_env.analysis.analyze import analyze
from amc_env.analysis.choices import choices_for
from amc_env.analysis.stock_analysis import StockAnalysis
from amc_env.constraints.budget import COSTS
from amc_env.problem.build_wall import min_reachable
from amc_env.settings import GranularitySettings, PartSettings, WidthSettings
from experiments.cli.command import fill
from experiments.cli.source import Source, load_with_example


def run(given: dict[str, Any]) -> None:
    widths, pattern = fill(WidthSettings, given), fill(GranularitySettings, given).pattern
    parts = fill(PartSettings, given).submodule
    model, example = load_with_example(fill(Source, given))
    analysis = analyze(model, example, submodule=parts).with_granularity(pattern)
    if given.get("stock_config") and not pattern:
        analysis = stock = StockAnalysis(analysis, model)
        choices = stock.restrict(choices_for(stock, widths))
    else:
        choices = choices_for(analysis, widths)
    print(analysis)
    print("\nSmallest reachable budget:", ", ".join(min_reachable(analysis, choices, cost) for cost in COSTS))
