"""A sweep's folder: a run for each budget, and the curve of their accuracy against cost."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from agents.run.chart import svg_chart
from agents.run.layout import CONFIG, CURVE, REPORT, to_json
from agents.run.location import RunLocation
from agents.run.metric_tables import curve_rows, curve_score
from agents.run.reading import read_config, read_run
from agents.run.report import COST_LABELS, plotted_cost, render
from agents.run.resuming import check_episodes
from agents.selection.result import Result
from amc_env.base.files import FORMAT, atomic_write
from amc_env.base.folders import is_unused, locked
from amc_env.constraints.budget import Budget
from amc_env.problem.setup import Setup


@contextlib.contextmanager
def open_sweep(location: RunLocation | None, setup: Setup, budgets: Sequence[Budget], episodes: int) -> Iterator[None]:
    with locked(location.path) if location else contextlib.nullcontext():
        if location:
            config = location.configs(setup)[0]
            for path in (location.for_budget(budget).path for budget in budgets):
                check_episodes(path, 0 if is_unused(path) else len(read_run(path).episodes), episodes)
            atomic_write(location.path / CONFIG, to_json(config))
        yield


def write_curve(path: Path, results: Sequence[Result]) -> None:
    config, first = read_config(path), results[0]
    runs = [result.out.name for result in results if result.out]
    points = [
        {"run": run, "budget": budget, **result.after}
        for run, budget, result in zip(runs, config["sweep"], results, strict=False)
    ]
    atomic_write(path / CURVE, to_json({"format": FORMAT, "before": first.before, "points": points}))
    cost, (key, label, scale) = plotted_cost(config["sweep"][0]), curve_score(first, bool(config.get("metric")))

    def share(result: Result) -> float:
        if cost == "latency":
            return float(result.after["latencies"][0]["ms"] / result.before["latencies"][0]["ms"])
        return float(result.after[cost] / max(result.before[cost], 1))

    marks = sorted((100 * share(result), scale * result.after[key]) for result in results)
    original = (100.0, scale * first.before[key])
    chart = svg_chart((f"{COST_LABELS[cost]}, % of the original's", label), [original], [*marks, original], marks)
    rows = curve_rows(results, bool(config.get("metric")))
    atomic_write(path / REPORT, render("sweep", config, "The network", chart=chart, rows=rows))
