"""A result's metrics before and after pruning, as the table rows that the terminal and the report both show."""

from collections.abc import Mapping, Sequence
from typing import Any

from agents.selection.result import Result
from amc_env.base.formatting import short_count
from amc_env.deploy.programs import PROGRAM
from amc_env.latency.profiler import describe_conditions

# A latency whose relative spread is above this is marked as noisy.
NOISY_SPREAD = 0.05


def before_and_after(before: Mapping[str, Any], after: Mapping[str, Any], has_user_metric: bool) -> list[list[str]]:
    """Each row has a label, before, after, and the change."""
    rows = [
        [label, short_count(before[key]), short_count(after[key]), f"{after[key] / max(before[key], 1):.1%} remain"]
        for label, key in (("MACs", "macs"), ("non-zero " * ("bytes" in after) + "parameters", "params"))
    ]
    if "bytes" in after:
        sizes = (f"{metrics['bytes'] / 1e6:.2f} MB" for metrics in (before, after))
        rows.append(["weights on disk", *sizes, f"{after['bytes'] / before['bytes']:.1%} remain"])
    for key in ("validation_accuracy", "test_accuracy"):
        if has_user_metric and key == "validation_accuracy":
            rows.append(["your metric", f"{before[key]:.4g}", f"{after[key]:.4g}", f"{after[key] - before[key]:+.4g}"])
        elif before.get(key) is not None:
            points = 100 * (after[key] - before[key])
            rows.append([key.replace("_", " "), f"{before[key]:.2%}", f"{after[key]:.2%}", f"{points:+.2f} points"])
    for key in filter(before.get, ("validation_perplexity", "test_perplexity")):
        ratio = f"{after[key] / before[key]:.2f}x the original's"
        rows.append([key.replace("_", " "), f"{before[key]:.1f}", f"{after[key]:.1f}", ratio])
    if before["validation_accuracy"] is None:
        unit = (
            "KL divergence for each token" if "validation_perplexity" in before else "squared error / output variance"
        )
        rows.append(["divergence", "0", f"{after['divergence']:.4f}", unit])
    for old, new in zip(before["latencies"], after["latencies"], strict=True):
        noise = f" (noisy: spread {new['spread']:.0%})" if new["spread"] > NOISY_SPREAD else ""
        times = f"{old['ms']:.2f} ms", f"{new['ms']:.2f} ms"
        rows.append([f"latency, {describe_conditions(old)}", *times, f"{old['ms'] / new['ms']:.2f}x as fast{noise}"])
    return rows


def remarks(after: Mapping[str, Any], floor: Mapping[str, Any] | None) -> list[str]:
    """Notes to show under the table: on the recovery, on sparse weights' speed, and the outcome of `--max-drop`."""
    lines = [_describe_distillation(after["distillation"])] if "distillation" in after else []
    if "not_refitted" in after:
        lines.append(f"Cut but not refitted, which may cost accuracy: {', '.join(after['not_refitted'])}.")
    if "bytes" in after:
        lines.append("Dense kernels gain nothing from zeros: this network is smaller on disk, and no faster.")
    if floor:
        allowance = f"sampling error may add {floor['allowance']:.2f}, at {floor['confidence']:.0%} confidence"
        lines.append(
            f"On {floor['images']:,} samples that did not guide the search, the accuracy drops by {floor['drop']:.2f} "
            f"points of the {floor['max_drop']:g} allowed" + (f"; {allowance}." if floor["allowance"] else ".")
        )
        lines += [f"Not guaranteed: {caveat}." for caveat in floor["caveats"]]
    return lines


def describe_programs(files: Sequence[str]) -> str | None:
    if PROGRAM in files:
        return None
    if not files:
        return "The network cannot be exported, so the run holds only its weights, for load_pruned."
    return f"The whole network cannot be exported, so the run holds a program for each part: {', '.join(files)}."


def _describe_distillation(record: Mapping[str, Any]) -> str:
    if "failure" in record:
        return f"Refitted but not distilled, because training failed ({record['failure']})."
    old, new = (record[name]["divergence"] for name in ("refitted", "distilled"))
    if not record["kept"]:
        return f"Distilling on {record['samples']:,} samples did not improve the validation score, so it was undone."
    return f"Distilling on {record['samples']:,} samples took the divergence from {old:.3g} to {new:.3g}."


def curve_score(result: Result, has_user_metric: bool) -> tuple[str, str, int]:
    """The key, axis label and scale factor of the metric that a sweep plots.

    The user picks a budget from the plot, so it never shows the test accuracy.
    """
    if result.after["validation_accuracy"] is None:
        return "divergence", "divergence", 1
    if has_user_metric:
        return "validation_accuracy", "your metric", 1
    return "validation_accuracy", "validation, %", 100


def curve_rows(results: Sequence[Result], has_user_metric: bool) -> list[list[str]]:
    """A header, the original, and a row for each budget of a sweep."""
    (key, label, scale), has_test = curve_score(results[0], has_user_metric), "test_accuracy" in results[0].after

    def row(name: str, metrics: Mapping[str, Any], speed: float) -> list[str]:
        counts = (short_count(metrics[cost]) for cost in ("macs", "params"))
        test = [f"{100 * metrics['test_accuracy']:.2f}"] if has_test else []
        return [name, *counts, f"{speed:.2f}x", f"{scale * metrics[key]:#.4g}", *test]

    rows = [
        ["run", "MACs", "parameters", "speed", label, *["test, %"] * has_test],
        row("original", results[0].before, 1),
    ]
    for result in results:
        speed = result.before["latencies"][0]["ms"] / result.after["latencies"][0]["ms"]
        rows.append(row(result.out.name if result.out else "", result.after, speed))
    return rows
