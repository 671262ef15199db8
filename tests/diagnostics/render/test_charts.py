"""Charts for a terminal."""

from tokenglass.diagnostics.render import charts


def test_a_point_that_is_crowded_at_the_left_edge_stays_there():
    points = [("a", 0.0, 1.0), ("b", 0.0, 1.0), ("c", 0.0, 1.0), ("far", 9.0, 0.1)]
    top_row = charts.scatter("Title", points, 60, str).plain.splitlines()[1]
    _, marks = top_row.split("┤")
    assert "3" in marks[:2]
