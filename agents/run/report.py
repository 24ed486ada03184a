"""`report.html`: one page about a run, with no script and nothing to fetch."""

import shlex
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from agents.loop.rollout import Episode
from agents.run.chart import svg_chart
from agents.run.metric_tables import before_and_after, remarks
from amc_env.base.files import FORMAT
from amc_env.constraints.budget import Budget

COST_LABELS = {"latency": "latency", "macs": "MACs", "params": "parameters"}


def render(page: str, config: Mapping[str, Any], network: str, **content: Any) -> str:
    loader = FileSystemLoader(Path(__file__).with_name("pages"))
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    name = Path(config["model"]).name if config.get("model") else network
    return pages.get_template(f"{page}.html.jinja").render(format=FORMAT, name=name, config=config, **content)


def render_report(
    run: Path, config: Mapping[str, Any], best: Mapping[str, Any], episodes: Sequence[Episode], network: str
) -> str:
    rewards = [(episode.episode, episode.reward) for episode in episodes]
    so_far = list(enumerate(accumulate((episode.reward for episode in episodes), max)))
    return render(
        "report",
        config,
        network,
        best=best,
        episodes=len(episodes),
        figures=before_and_after(best["before"], best["after"], bool(config.get("metric"))),
        remarks=remarks(best["after"], best.get("floor")),
        rewards=svg_chart(("episode", "reward"), rewards, line=so_far, integer_x=True),
        plans=_plans(config, best, episodes),
        tuning=_tuning(config, best["finetune"]) if "finetune" in best else None,
        widest=max(group["original_width"] for group in best["groups"]),
        loading=_loading(run, network, best["input"]),
        export=f"amc export {shlex.quote(str(run))} --out model.onnx",
    )


def cost_of(budget: Sequence[str]) -> str:
    """Of several, latency before MACs before parameters."""
    return next(cost for cost in COST_LABELS if cost in Budget.parse(budget).given())


def _plans(config: Mapping[str, Any], best: Mapping[str, Any], episodes: Sequence[Episode]) -> Markup:
    """Accuracy against the budgeted cost."""
    before, delivered = best["before"], best["finalists"][0]
    texts = config["budget"] or ["params=1" if "bytes" in before else "macs=1"]
    cost, budget = cost_of(texts), Budget.parse(texts)
    if cost == "latency":
        whole, limit = 1, budget.latency_share(before["latencies"][0]["ms"])
    else:
        whole = max(before[cost], 1)
        limit = budget.limits(before)[cost] / whole
    rows = [*map(vars, episodes), delivered | best.get("as_episode", {})]
    label, values = _scores(config, rows)
    *dots, mark = zip((100 * (row[cost] or 0) / whole for row in rows), values, strict=True)
    labels = f"{COST_LABELS[cost]}, % of the original's", label
    return svg_chart(labels, dots, marks=[mark], limit=100 * limit if limit < 1 else None)


def _tuning(config: Mapping[str, Any], record: Mapping[str, Any]) -> Markup:
    label, values = _scores(config, record["epochs"])
    points = list(enumerate(values))
    return svg_chart(("epoch", label), points, points, [points[record["best_epoch"]]], integer_x=True)


def _scores(config: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> tuple[str, list[float]]:
    if any(row["accuracy"] is None for row in rows):
        return "divergence", [row["divergence"] for row in rows]
    label, scale = ("your metric", 1) if config.get("metric") else ("accuracy, %", 100)
    return label, [scale * row["accuracy"] for row in rows]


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
