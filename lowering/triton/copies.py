"""A copy from one dense array to another that is laid out alike."""

from __future__ import annotations

import numpy as np

from ...ir.source import Source
from ...ir.types import ceil_div
from ..fusion.kernels import PlacedView, Work
from .code import Code, Writer, load, store
from .program import KernelCall, kernel_call

_TILE = 1024
_WIDEST_WORD = 8


def copies(target: PlacedView, source: PlacedView, sources: tuple[Source, ...]) -> list[KernelCall]:
    """One launch, or none for an empty array. It moves integers, so any element type will do."""
    word = np.dtype(f"int{8 * min(target.dtype.itemsize, _WIDEST_WORD)}")
    count, write = target.nbytes // word.itemsize, Writer()
    write(
        f"x = tl.program_id(0).to(tl.int64) * {_TILE} + tl.arange(0, {_TILE})",
        f"inside = x < {count}",
        store("target + x", load("source + x", "inside"), "inside"),
    )
    code = Code("copy", (("target", word), ("source", word)), write.text())
    work = Work((), sources, 0, 2 * target.nbytes, ())
    places = target.place, source.place
    return [kernel_call(code, ceil_div(count, _TILE), places, places[:1], work)] * (count > 0)
