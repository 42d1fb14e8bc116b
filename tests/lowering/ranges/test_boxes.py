"""Boxes may be larger than they need to be, and never smaller."""

from wholestep.ir.sizes import bind, minimum, named_dim
from wholestep.lowering.ranges import boxes


def test_a_union_stays_short_where_each_holds_the_last_one_twice():
    """As along a residual stream whose blocks slice it."""
    n, m = named_dim("n"), named_dim("m")
    box, reach = boxes.limit(0, 1, 64, n), 9
    for shift in range(1, 9):
        extent = boxes.extent_along(box, 0, 64)
        box = boxes.union(box, boxes.limit(0, 1, 64, minimum(extent + shift, m)))
        reach = max(reach, min(reach + shift, 30))
        assert len(str(box)) < 500
        assert bind(boxes.extent_along(box, 0, 64), {"n": 9, "m": 30}) >= reach
