"""A result's figures before and after, as the rows that the terminal and the report both show."""

from agents.delivery import Result
from amc_env.formatting import short_count
from amc_env.latency.stopwatch import describe_conditions

# Beyond this spread, a latency is shown with it.
NOTEWORTHY_SPREAD = 0.05


def before_and_after(result: Result, own_metric: bool) -> list[list[str]]:
    """Each row has a label, before, after, and the change."""
    before, after = result.before, result.after
    rows = [
        [label, short_count(before[key]), short_count(after[key]), f"{after[key] / max(before[key], 1):.1%} remain"]
        for label, key in (("MACs", "macs"), ("parameters", "params"))
    ]
    for key in ("validation_accuracy", "test_accuracy"):
        if own_metric and key == "validation_accuracy":
            rows.append(["your metric", f"{before[key]:.4g}", f"{after[key]:.4g}", f"{after[key] - before[key]:+.4g}"])
        elif before.get(key) is not None:
            points = 100 * (after[key] - before[key])
            rows.append([key.replace("_", " "), f"{before[key]:.2%}", f"{after[key]:.2%}", f"{points:+.2f} points"])
    if before["validation_accuracy"] is None:
        rows.append(["divergence", "0", f"{after['divergence']:.4f}", "of the outputs' variance"])
    for old, new in zip(before["latencies"], after["latencies"], strict=True):
        noise = f" (noisy: spread {new['spread']:.0%})" if new["spread"] > NOTEWORTHY_SPREAD else ""
        times = f"{old['ms']:.2f} ms", f"{new['ms']:.2f} ms"
        rows.append([f"latency, {describe_conditions(old)}", *times, f"{old['ms'] / new['ms']:.2f}x as fast{noise}"])
    return rows
