"""`report.html`: one page about a run, with no JavaScript and no external resources."""

import shlex
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from agents.loop.episode import Episode
from agents.run.chart import svg_chart
from agents.run.metric_tables import before_and_after, describe_programs, remarks
from amc_env.base.files import FORMAT
from amc_env.base.formatting import format_shape
from amc_env.constraints.budget import Budget
from amc_env.deploy.programs import PROGRAM
from amc_env.settings import A_FUNCTION

COST_LABELS = {"latency": "latency", "macs": "MACs", "params": "parameters"}


def render(page: str, config: Mapping[str, Any], network: str, **content: Any) -> str:
    loader = FileSystemLoader(Path(__file__).with_name("pages"))
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    name = Path(config["model"]).name if config.get("model") else network
    agent = "your own agent" if config.get("agent") == A_FUNCTION else config.get("agent")
    template = pages.get_template(f"{page}.html.jinja")
    return template.render(format=FORMAT, name=name, agent=agent, config=config, **content)


def render_report(
    run: Path, config: Mapping[str, Any], best: Mapping[str, Any], episodes: Sequence[Episode], network: str
) -> str:
    objectives = [(episode.episode, episode.objective) for episode in episodes]
    best_so_far = list(enumerate(accumulate((episode.objective for episode in episodes), max)))
    return render(
        "report",
        config,
        network,
        best=best,
        episodes=len(episodes),
        metrics=before_and_after(best["before"], best["after"], bool(config.get("metric"))),
        remarks=remarks(best["after"], best.get("floor")) + _part_remarks(best),
        objectives=svg_chart(("episode", "objective"), objectives, line=best_so_far, integer_x=True),
        plans=_cost_chart(config, best, episodes),
        tuning=_tuning_chart(config, best["finetune"]) if "finetune" in best else None,
        widest=max(group["original_width"] for group in best["groups"]),
        loading=_loading_snippet(run, network, best["input"], best.get("programs", [PROGRAM])),
        export=f"amc export {shlex.quote(str(run))} --format onnx",
    )


def plotted_cost(budget: Sequence[str]) -> str:
    """The cost on a chart's x axis: the first of latency, MACs and parameters that the budget limits."""
    return next(cost for cost in COST_LABELS if cost in Budget.parse(budget).given())


def _cost_chart(config: Mapping[str, Any], best: Mapping[str, Any], episodes: Sequence[Episode]) -> Markup:
    """The score of each episode and of the result, against the budgeted cost."""
    before, winner = best["before"], best["finalists"][0]
    texts = config["budget"] or ["params=1" if "bytes" in before else "macs=1"]
    cost, budget = plotted_cost(texts), Budget.parse(texts)
    if cost == "latency":
        original, limit = 1, budget.latency_share(before["latencies"][0]["ms"])
    else:
        original = max(before[cost], 1)
        limit = budget.limits(before)[cost] / original
    rows = [*map(vars, episodes), winner | best.get("as_episode", {})]
    label, values = _scores(config, rows)
    *dots, mark = zip((100 * (row[cost] or 0) / original for row in rows), values, strict=True)
    labels = f"{COST_LABELS[cost]}, % of the original's", label
    return svg_chart(labels, dots, marks=[mark], limit=100 * limit if limit < 1 else None)


def _tuning_chart(config: Mapping[str, Any], record: Mapping[str, Any]) -> Markup:
    label, values = _scores(config, record["epochs"])
    points = list(enumerate(values))
    return svg_chart(("epoch", label), points, points, [points[record["best_epoch"]]], integer_x=True)


def _scores(config: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> tuple[str, list[float]]:
    if any(row["accuracy"] is None for row in rows):
        return "divergence", [row["divergence"] for row in rows]
    label, scale = ("your metric", 1) if config.get("metric") else ("accuracy, %", 100)
    return label, [scale * row["accuracy"] for row in rows]


def _part_remarks(best: Mapping[str, Any]) -> list[str]:
    if not best.get("parts"):
        return []
    why = f", because {reason}" if (reason := best["parts_reason"]) else ", and the costs above are theirs alone"
    return [
        f"Only these parts were pruned{why}: {', '.join(best['parts'])}.",
        *filter(None, [describe_programs(best["programs"])]),
    ]


def _loading_snippet(run: Path, network: str, input_spec: Mapping[str, Any], programs: Sequence[str]) -> str:
    lines = [
        "# With PyTorch alone",
        "import torch",
        *(
            f"{'model' if name == PROGRAM else 'part'} = torch.export.load({str(run / name)!r}).module()"
            for name in programs
        ),
        "",
        "# As your own class, ready to train",
        "from amc_env import load_pruned",
        f"model = load_pruned({network}(...), {str(run / 'pruned.safetensors')!r})",
        "",
        "# A sample is " + " and ".join(map(format_shape, input_spec["shapes"])),
    ]
    if input_spec["mean"] is not None:
        lines[-1] += ". Divide uint8 values by 255, and normalise floats as (x - mean) / std"
        lines.append(f"mean, std = {input_spec['mean']}, {input_spec['std']}")
    return "\n".join(lines)
