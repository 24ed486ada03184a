import re
from pathlib import Path

from experiments.benchmarks import (
    ablation,
    agent_comparison,
    branches,
    dense_outputs,
    detectors,
    families,
    imagenet,
    kills,
    latency,
    peer_comparison,
    recovery,
    reported_cases,
    reuse,
    scaling,
    searches,
    stopping,
    text_models,
    wall,
    workers,
    zoo,
)
from experiments.benchmarks.tables import PAGE, mean_and_std, with_table

HEAD = ["| name | value |", "| --- | --- |"]


def test_a_table_in_the_docs_gets_new_rows_and_keeps_the_others():
    page = "Before.\n\n<!-- one -->\n" + "\n".join([*HEAD, "| a | 1 |", "| b | 2 |"]) + "\n\nAfter.\n"
    assert with_table(page, "one", [*HEAD, "| a | 3 |"]) == page.replace("a | 1", "a | 3")
    assert with_table(page, "two", HEAD) == page + "\n<!-- two -->\n" + "\n".join(HEAD) + "\n"
    assert (
        with_table(page, "one", ["| other |", "| --- |"]) == "Before.\n\n<!-- one -->\n| other |\n| --- |\n\nAfter.\n"
    )


def test_every_table_in_the_docs_has_a_header_that_the_code_writes():
    """Under any other header, `--docs` would discard the rows of the benchmarks that were not run."""
    modules = agent_comparison, branches, imagenet, kills, latency, peer_comparison, recovery, reuse, scaling, searches
    modules += ablation, stopping
    written = {
        f"| {' | '.join(value)} |"
        for module in (*modules, dense_outputs, detectors, families, reported_cases, text_models, wall, workers, zoo)
        for name, value in vars(module).items()
        if name.endswith("HEADER")
    }
    page = (Path(__file__).parents[3] / "docs" / PAGE).read_text()
    assert set(re.findall(r"-->\n(\|.*)", page)) == written


def test_a_mean_that_rounds_to_zero_has_no_sign():
    assert [mean_and_std(values, 0) for values in ([-0.1], [-0.7], [-1.2, 1.0])] == ["0", "-1", "0 ± 2"]
