"""What a run prints at its end."""

import shlex
import sys
from pathlib import Path

from agents.delivery import Result
from amc_env.formatting import short_count, table
from amc_env.latency.stopwatch import describe_conditions


def command(name: str) -> str:
    """A command as the user can type it: by the program that they started this one with."""
    started = sys.orig_argv[0] if "-m" in sys.orig_argv[1:3] else None
    return f"{shlex.quote(started)} -m experiments.{name}" if started else f"amc {name}"


def before_and_after(result: Result, own_metric: bool) -> str:
    before, after = result.before, result.after
    rows = [["", "before", "after", ""]]
    for label, key in (("MACs", "macs"), ("parameters", "params")):
        rows.append(
            [
                label,
                short_count(before[key]),
                short_count(after[key]),
                f"{after[key] / before[key]:.1%} remain",
            ]
        )
    for key in ("validation_accuracy", "test_accuracy"):
        if own_metric and key == "validation_accuracy":
            rows.append(["your metric", f"{before[key]:.4g}", f"{after[key]:.4g}", f"{after[key] - before[key]:+.4g}"])
        elif before.get(key) is not None:
            points = 100 * (after[key] - before[key])
            rows.append([key.replace("_", " "), f"{before[key]:.2%}", f"{after[key]:.2%}", f"{points:+.2f} points"])
    if before["validation_accuracy"] is None:
        rows.append(["divergence", "0", f"{after['divergence']:.4f}", "of the outputs' variance"])
    for old, new in zip(before["latencies"], after["latencies"], strict=True):
        label, speed = f"latency, {describe_conditions(old)}", old["ms"] / new["ms"]
        rows.append([label, f"{old['ms']:.2f} ms", f"{new['ms']:.2f} ms", f"{speed:.2f}x as fast"])
    return table(rows, "<>><")


def action_list(result: Result) -> str:
    rows = [
        [group["name"], f"{group['width']} of {group['original_width']}" if ratio else "dropped", f"{ratio:.3f}"]
        for group, ratio in zip(result.groups, result.action_list, strict=True)
    ]
    return table([["Action list", "channels", "preserve ratio"], *rows], "<>>")


def next_steps(run: Path) -> str:
    folder, beside = shlex.quote(str(run)), Path(sys.orig_argv[0]).with_name("tensorboard")
    tensorboard = shlex.quote(str(beside)) if beside.parent != Path() and beside.exists() else "tensorboard"
    rows = [
        ["  use it in Python", f"model = torch.export.load({str(run / 'model.pt2')!r}).module()"],
        ["  see the curves", f"{tensorboard} --logdir {folder}"],
        ["  save action lists", f"{command('export')} {folder} --format csv --top 5"],
    ]
    return "Next\n" + table(rows, "<<")


def print_summary(result: Result, own_metric: bool) -> None:
    assert result.out is not None
    print("", action_list(result), "", before_and_after(result, own_metric), "", next_steps(result.out), sep="\n")
