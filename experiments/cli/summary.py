"""The summary that is printed at the end of a run."""

import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agents.run.layout import REPORT
from agents.run.metric_tables import before_and_after, curve_rows, remarks
from agents.selection.result import Result
from amc_env.base.formatting import table
from amc_env.deploy.programs import PROGRAM
from amc_env.surgery.stock import is_pretrained


def command(name: str) -> str:
    """How to invoke command `name`, in the form that started this process: `amc NAME` or `python -m ...`."""
    started = sys.orig_argv[0] if "-m" in sys.orig_argv[1:3] else None
    return f"{shlex.quote(started)} -m experiments.{name}" if started else f"amc {name}"


def action_list(result: Result) -> str:
    if "bytes" in result.after:
        shares = [
            [group["name"], f"{ratio:.2f}"] for group, ratio in zip(result.groups, result.action_list, strict=True)
        ]
        return table([["Action list", "share of non-zero weights"], *shares], "<>")
    rows = [
        [group["name"], _kept(group) if ratio else "dropped", f"{ratio:.3f}"]
        for group, ratio in zip(result.groups, result.action_list, strict=True)
    ]
    return table([["Action list", "channels", "preserve ratio"], *rows], "<>>")


def _kept(group: Mapping[str, Any]) -> str:
    return f"{group['width']} of {group['original_width']}" + " heads" * (group.get("kind") == "heads")


def next_steps(result: Result) -> str:
    assert result.out is not None
    run = result.out
    folder, beside = shlex.quote(str(run)), Path(sys.orig_argv[0]).with_name("tensorboard")
    tensorboard = shlex.quote(str(beside)) if beside.parent != Path() and beside.exists() else "tensorboard"
    loading = f"torch.export.load({str(run / PROGRAM)!r}).module()"
    if not (run / PROGRAM).exists():
        loading = f"amc_env.load_pruned(your_network, {str(run)!r})"
    rows = [
        ["  read the report", str(run / REPORT)],
        ["  use it in Python", f"model = {loading}"],
        ["  recover accuracy", f"{command('finetune')} {folder} --epochs 10"],
        ["  export to ONNX", f"{command('export')} {folder} --format onnx"],
        ["  view the curves", f"{tensorboard} --logdir {folder}"],
        ["  save action lists", f"{command('export')} {folder} --format csv --top 5"],
    ]
    if is_pretrained(result.model):
        rows.insert(3, ["  export for transformers", f"{command('export')} {folder} --format hf"])
    return "Next\n" + table(rows, "<<")


def print_metrics(result: Result, is_user_metric: bool) -> None:
    rows = before_and_after(result.before, result.after, is_user_metric)
    metrics = table([["", "before", "after", ""], *rows], "<>><")
    print("", metrics, *remarks(result.after, result.floor), "", next_steps(result), sep="\n")


def print_summary(result: Result, is_user_metric: bool) -> None:
    if not result.sweep:
        print("", action_list(result), sep="\n")
        print_metrics(result, is_user_metric)
        return
    assert result.out is not None
    rows = curve_rows(result.sweep, is_user_metric)
    lines = [table(rows, "<".ljust(len(rows[0]), ">")), *remarks(result.after, None), ""]
    report = result.out.parent / REPORT
    print("", *lines, f"The trade-off curve is in {report}. Each budget has a run folder:", sep="\n")
    print(next_steps(result))
