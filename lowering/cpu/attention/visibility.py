"""Finds where a mask hides all further keys, as it does the unfilled part of a static cache."""

from __future__ import annotations

import math

from ..emit.builder import Register

F32 = "float"


def visible_keys(bias: Register, stride: int, keys: Register, lanes: int) -> Register:
    """How many of `keys` are left, at least 1, once the trailing ones with a bias of -inf are cut.

    `bias` points to one query's row, whose elements lie `stride` apart.
    """
    f = bias.function
    for width in (lanes, 1) if stride == 1 else (1,):
        count = f.allocate("i64", 1)
        count.store(keys)

        def is_hidden(width: int = width, count: Register = count) -> Register:
            """Cuts `width` more keys if they are all hidden, and tells whether it has."""
            rest = count.load("i64") - width
            tail = bias.at(rest * stride, F32).load(F32, width).compare("oeq", -math.inf)
            hidden = tail.reduce("and") if width > 1 else tail
            count.store(hidden.choose(rest, rest + width))
            return hidden & (rest > width)

        with f.when(keys > width), f.loop(0, is_hidden):
            pass
        keys = count.load("i64")
    return keys
