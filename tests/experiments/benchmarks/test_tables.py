from experiments.benchmarks.tables import with_table

HEAD = ["| name | value |", "| --- | --- |"]


def test_a_table_in_the_docs_gets_new_rows_and_keeps_the_others():
    page = "Before.\n\n<!-- one -->\n" + "\n".join([*HEAD, "| a | 1 |", "| b | 2 |"]) + "\n\nAfter.\n"
    assert with_table(page, "one", [*HEAD, "| a | 3 |"]) == page.replace("a | 1", "a | 3")
    assert with_table(page, "two", HEAD) == page + "\n<!-- two -->\n" + "\n".join(HEAD) + "\n"
    assert (
        with_table(page, "one", ["| other |", "| --- |"]) == "Before.\n\n<!-- one -->\n| other |\n| --- |\n\nAfter.\n"
    )
