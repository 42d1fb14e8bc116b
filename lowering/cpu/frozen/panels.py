"""Lays a product's weight out as the panels that its tiles read, so that no call packs it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....ir.types import DType, Shape, strides_of
from ...fusion.expr import Access, Expr, Rewriter, Store, make, walk
from ...fusion.index import Axis, Index, of, weighted_sum
from ...fusion.kernels import Loops, Parameter, Product
from ...fusion.planning.factors import loads_of
from ..machine import Machine
from ..products.blocking import panel_width
from ..products.words import choose_factors


class Panels(NamedTuple):
    """A dense copy of one array that the weight is read from, such as its scales."""

    source: int
    """The product's parameter."""
    copy: Loops
    """Reads parameter 0, and writes parameter 1."""

    @property
    def shape(self) -> Shape:
        return tuple(axis.size for axis in self.copy.outer)

    def strides_in(self, size: int) -> Shape | None:
        """Those in a source of this size, if the copy holds each of its elements once."""
        (store,), axes = self.copy.stores, self.copy.outer
        if store.value.op != "load" or math.prod(self.shape) != size:
            return None
        strides = tuple(store.value.attr.offset.stride(axis) or 0 for axis in axes)
        order = sorted(range(len(axes)), key=lambda number: -strides[number])
        return strides if strides == strides_of(self.shape, order) else None


class Packing:
    """One operand of a product, in terms of the axes of panels."""

    def __init__(self, kernel: Product, side: int, machine: Machine) -> None:
        factors = choose_factors(kernel, machine, follows=1 - side)
        terms, old, elements = factors.multiplier.terms, kernel.depth_axes, kernel.elements
        kernel = kernel._replace(depth=(*map(factors.words_along, old), terms))
        *words, term = kernel.depth_axes
        split = {x: of(y) for x, y in zip(old, words, strict=True)}
        split[factors.grouped] = split[factors.grouped] * terms + of(term)
        self._elements = [*map(Rewriter(split).expr, elements)]
        self._kernel, self._side, self._own = kernel, side, (kernel.rows, kernel.columns)[side]
        self._width = width = panel_width(machine, factors.multiplier.total)
        self._panel, self._lane = Axis("panel", self._own.size // width), Axis("lane", width)
        # The terms follow the other operand's order, so that it is read in sequence too.
        other = dict(zip(words, (kernel.right, kernel.left)[side].strides, strict=True))
        words.sort(key=lambda axis: -abs(other[axis]))
        self._axes = kernel.batch, self._panel, *words, self._lane, term
        self._in_panels = Rewriter({self._own: of(self._panel) * width + of(self._lane)}).expr

    @staticmethod
    def suits(kernel: Product, side: int, machine: Machine) -> bool:
        own = (kernel.rows, kernel.columns)[side]
        is_static = all(x.axis not in (own, *kernel.depth_axes) for x in kernel.extents)
        return is_static and own.size % panel_width(machine, kernel.elements[0].dtype) == 0

    def arrays(self, narrows: bool) -> dict[Expr, Panels]:
        """What to copy: each load, or the narrowest cast of a single one if it `narrows`."""
        exprs = walk([self._elements[self._side]])
        if narrows and all(x.op == "cast" for x in exprs[1:]) and self._own in exprs[0].axes:
            exprs = [min(exprs, key=lambda x: x.dtype.itemsize)]
        else:
            exprs = [x for x in exprs if x.op == "load" and self._own in x.axes]
        return {x: self._panels(x) for x in exprs}

    def _axes_of(self, x: Expr) -> list[Axis]:
        return [axis for axis in self._axes if axis in self._in_panels(x).axes]

    def _panels(self, x: Expr) -> Panels:
        (load,) = (y for y in walk([x]) if y.op == "load")
        axes = self._axes_of(x)
        # Equal copies get equal names, whatever product they are for.
        outer = tuple(Axis(f"p{number}", axis.size) for number, axis in enumerate(axes))
        renamed = Rewriter(dict(zip(axes, map(of, outer), strict=True)), _first_parameter)
        value = renamed.expr(self._in_panels(x))
        parameters = Parameter(load.dtype, False), Parameter(x.dtype, True)
        store = Store(1, _dense(outer, [*map(of, outer)]), value)
        return Panels(load.attr.buffer, Loops(parameters, outer, (), (store,)))

    def reading(self, parameters: dict[Expr, int]) -> Product:
        """The product, once each of `arrays` is the parameter with this number."""
        kernel, own = self._kernel, of(self._own)
        at = {self._panel: own // self._width, self._lane: own % self._width}
        added = {n: Parameter(x.dtype, False) for x, n in parameters.items()}

        def load(x: Expr) -> Expr:
            axes = self._axes_of(x)
            offset = _dense(axes, [at.get(axis, of(axis)) for axis in axes])
            return make("load", x.dtype, attr=Access(parameters[x], offset))

        elements = [*self._elements]
        elements[self._side] = _replaced(elements[self._side], parameters.__contains__, load)
        left, right = (loads_of(x, kernel.depth_axes)[0] for x in elements)
        own_parameters = dict(enumerate(kernel.parameters)) | added
        return kernel._replace(
            parameters=tuple(own_parameters.values()),
            left=left,
            right=right,
            computed=tuple(elements),
        )


def _dense(axes: Sequence[Axis], position: Sequence[Index]) -> Index:
    return weighted_sum(position, strides_of(tuple(axis.size for axis in axes)))


def _first_parameter(dtype: DType, at: Access) -> Expr:
    return make("load", dtype, attr=at._replace(buffer=0))


def _replaced(x: Expr, is_chosen: Callable[[Expr], bool], new: Callable[[Expr], Expr]) -> Expr:
    if is_chosen(x):
        return new(x)
    args = tuple(_replaced(arg, is_chosen, new) for arg in x.args)
    return make(x.op, x.dtype, args, x.attr) if args else x
