"""Charts for a terminal."""

import io

import pytest
from rich.console import Console

from tokenglass.diagnostics.render import charts


def test_a_point_that_is_crowded_at_the_left_edge_stays_there():
    points = [("a", 0.0, 1.0), ("b", 0.0, 1.0), ("c", 0.0, 1.0), ("far", 9.0, 0.1)]
    top_row = charts.scatter("Title", points, 60, str).plain.splitlines()[1]
    _, marks = top_row.split("┤")
    assert "3" in marks[:2]


@pytest.mark.parametrize("width", [60, 80, 140])
def test_a_wide_table_breaks_no_word(width):
    heads = [
        "test",
        "t/s",
        "prefill t/s",
        "first token ms",
        "token gap ms",
        "memory",
        "weights/cache/compute MiB",
        "KV",
    ]
    cells = ["tg128", "101.3 ± 4.5", "1003.1", "12.5/13.0", "10.1/11.2/14.9", "210.5 MiB", "136/90/98", "129/4096"]
    console = Console(width=width, file=io.StringIO())
    for table in charts.grids(heads, [cells], width, name_columns=1):
        console.print(table)
    assert set(" ".join(heads + cells).split()) <= set(console.file.getvalue().split())
