"""Splits loop axes so that indices need no division: `i // 8` and `i % 8` become two loops."""

from __future__ import annotations

from collections.abc import Iterable

from .index import Axis, Digit, Index, of, strides_of, weighted_sum


def split_axis(axis: Axis, indices: Iterable[Index]) -> tuple[tuple[Axis, ...], Index]:
    """New axes, the outermost first, and `axis` in terms of them."""
    cuts = {
        cut
        for index in indices
        for atom in index.atoms()
        if isinstance(atom, Digit) and atom.base.single == axis
        for cut in (atom.unit, atom.unit * atom.size)
    }
    sizes, below = [], 1
    for cut in sorted(cuts | {axis.size}):
        if cut > below and cut % below == 0 and axis.size % cut == 0:
            sizes.append(cut // below)
            below = cut
    shape = tuple(reversed(sizes))
    parts = tuple(Axis(f"{axis.name}{number}", size) for number, size in enumerate(shape))
    return parts, weighted_sum(map(of, parts), strides_of(shape))
