"""`report.html`: one page about a run, with no script and nothing to fetch."""

import shlex
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from agents.delivery import Result
from agents.episodes import Episode
from agents.figures import before_and_after
from agents.finals import Finalist
from agents.run.chart import Chart
from amc_env.copying import working_copy
from amc_env.deploy.files import FORMAT
from amc_env.problem import Problem

TEMPLATE = Path(__file__).with_name("report.html.jinja")
COST_LABELS = {"macs": "MACs", "params": "parameters", "latency": "latency"}


def render_report(
    run: Path,
    config: Mapping[str, Any],
    best: Mapping[str, Any],
    problem: Problem,
    result: Result,
    episodes: Sequence[Episode],
    delivered: Finalist,
) -> str:
    rewards = [(episode.episode, episode.reward) for episode in episodes]
    so_far = list(enumerate(accumulate((episode.reward for episode in episodes), max)))
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(TEMPLATE.read_text("utf-8")).render(
        format=FORMAT,
        name=Path(config["model"]).name if config.get("model") else type(problem.model).__name__,
        config=config,
        best=best,
        figures=before_and_after(result, problem.evaluate is not None),
        rewards=Chart.of(("episode", "reward"), rewards, line=so_far),
        plans=_plans(problem, episodes, delivered, result),
        widest=max(group["original_width"] for group in result.groups),
        loading=_loading(run, type(problem.model).__name__, best["input"]),
        export=f"amc export {shlex.quote(str(run))} --out model.onnx",
    )


def _plans(problem: Problem, episodes: Sequence[Episode], delivered: Finalist, result: Result) -> Chart:
    """Accuracy against the budgeted cost; of several, latency before MACs before parameters."""
    analysis, budget = problem.analysis, problem.budget
    if problem.latency and delivered.timing:
        cost, limit = "latency", budget.latency_share(delivered.timing.reference_ms)
        shares = [*(episode.latency or 0 for episode in episodes), delivered.timing.share]
    else:
        cost, most = next(iter(budget.limits({"macs": analysis.macs, "params": analysis.params}).items()))
        whole = max(getattr(analysis, cost), 1)
        plans = [*(episode.widths for episode in episodes), delivered.widths]
        limit, shares = most / whole, [int(analysis.costs[cost](widths)) / whole for widths in plans]
    # On other samples than the episodes', the delivered network would differ from them mostly by luck.
    last = delivered.score if problem.evaluate else problem.episode_exam.score(working_copy(result.model))
    scores: list[Any] = [*episodes, last]
    if delivered.score.accuracy is None:
        label, values = "divergence", [score.divergence for score in scores]
    elif problem.evaluate is None:
        label, values = "accuracy, %", [100 * score.accuracy for score in scores]
    else:
        label, values = "your metric", [score.accuracy for score in scores]
    *dots, mark = zip((100 * share for share in shares), values, strict=True)
    labels = f"{COST_LABELS[cost]}, % of the original's", label
    return Chart.of(labels, dots, marks=[mark], limit=100 * limit if limit < 1 else None)


def _loading(run: Path, network: str, prepared: Mapping[str, Any]) -> str:
    lines = [
        "# With no code of ours",
        "import torch",
        f"model = torch.export.load({str(run / 'model.pt2')!r}).module()",
        "",
        "# As your own class, ready to train",
        "from amc_env import load_pruned",
        f"model = load_pruned({network}(...), {str(run / 'pruned.safetensors')!r})",
        "",
        "# A sample is " + " and ".join(" x ".join(map(str, shape)) for shape in prepared["shapes"]),
    ]
    if prepared["mean"] is not None:
        lines[-1] += ", scaled to [0, 1], then normalised"
        lines.append(f"mean, std = {prepared['mean']}, {prepared['std']}")
    return "\n".join(lines)
