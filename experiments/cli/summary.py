"""What a run prints at its end."""

import shlex
import sys
from pathlib import Path

from agents.run.layout import REPORT
from agents.run.metric_tables import before_and_after, curve_rows, remarks
from agents.selection.result import Result
from amc_env.base.formatting import table


def command(name: str) -> str:
    """A command as the user can type it: by the program that they started this one with."""
    started = sys.orig_argv[0] if "-m" in sys.orig_argv[1:3] else None
    return f"{shlex.quote(started)} -m experiments.{name}" if started else f"amc {name}"


def action_list(result: Result) -> str:
    if "bytes" in result.after:
        shares = [
            [group["name"], f"{ratio:.2f}"] for group, ratio in zip(result.groups, result.action_list, strict=True)
        ]
        return table([["Action list", "share of non-zero weights"], *shares], "<>")
    rows = [
        [group["name"], f"{group['width']} of {group['original_width']}" if ratio else "dropped", f"{ratio:.3f}"]
        for group, ratio in zip(result.groups, result.action_list, strict=True)
    ]
    return table([["Action list", "channels", "preserve ratio"], *rows], "<>>")


def next_steps(run: Path) -> str:
    folder, beside = shlex.quote(str(run)), Path(sys.orig_argv[0]).with_name("tensorboard")
    tensorboard = shlex.quote(str(beside)) if beside.parent != Path() and beside.exists() else "tensorboard"
    rows = [
        ["  read the report", str(run / REPORT)],
        ["  use it in Python", f"model = torch.export.load({str(run / 'model.pt2')!r}).module()"],
        ["  win accuracy back", f"{command('finetune')} {folder} --epochs 10"],
        ["  ship it as ONNX", f"{command('export')} {folder} --format onnx"],
        ["  see the curves", f"{tensorboard} --logdir {folder}"],
        ["  save action lists", f"{command('export')} {folder} --format csv --top 5"],
    ]
    return "Next\n" + table(rows, "<<")


def print_figures(result: Result, own_metric: bool) -> None:
    assert result.out is not None
    figures = table([["", "before", "after", ""], *before_and_after(result.before, result.after, own_metric)], "<>><")
    print("", figures, *remarks(result.after, result.floor), "", next_steps(result.out), sep="\n")


def print_summary(result: Result, own_metric: bool) -> None:
    if not result.sweep:
        print("", action_list(result), sep="\n")
        print_figures(result, own_metric)
        return
    assert result.out is not None
    rows = curve_rows(result.sweep, own_metric)
    lines = [table(rows, "<".ljust(len(rows[0]), ">")), *remarks(result.after, None), ""]
    print("", *lines, f"The curve is in {result.out.parent / REPORT}. Each budget has a run folder:", sep="\n")
    print(next_steps(result.out))
