"""The named dimensions of one capture, while it is being recorded."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...ir.ops.strided import Geometry
from ...ir.sizes import Size, named_dim, names_in
from ...ir.sizes.dimensions import NamedAxis
from ...ir.sizes.expressions import assuming, substitute
from ...ir.sizes.facts import Facts
from ...ir.types import Shape
from .. import meta
from ..binding.origins import Leaf
from ..frames import Owner, user_source
from ..internals import Op
from ..memory import Cell, Place
from ..tensor import CapturedTensor
from . import composites as composites
from . import recurrent as recurrent
from . import shapes
from .indexing import take_named_indices
from .numbers import SizeNumber
from .views import same

if TYPE_CHECKING:
    from ..recorder import Recorder


def shape_with(
    shape: Sequence[int], position: int, axes: Sequence[NamedAxis], sizes: Mapping[str, int]
) -> Shape:
    named = {x.axis: sizes[x.name] for x in axes if x.position == position}
    return tuple(named.get(axis, size) for axis, size in enumerate(shape))


class NamedSizes:
    def __init__(
        self, axes: Sequence[NamedAxis], example: Mapping[str, int], fixed: Collection[str]
    ) -> None:
        """The `fixed` dimensions are plain ints in this capture."""
        self.facts = Facts(lambda: user_source(Owner.LIBRARY))
        self._axes = axes
        self._sizes = {x: n if x in fixed else named_dim(x, n) for x, n in example.items()}
        self.views: dict[int, Geometry] = {}
        """How the arguments with named axes are taken to lie in memory, by position."""
        self.layout_matters = False
        self.wants_shape_only = False
        """Set while a kernel runs for the shape of its result, so that no path of it is slow."""
        self._inferred: dict[Any, Any] = {}
        self._copies: dict[Cell, list[Place]] = collections.defaultdict(list)

    @contextlib.contextmanager
    def active(self, recorder: Recorder) -> Iterator[None]:
        self._wrap = lambda size: SizeNumber(size, recorder).symbolic()
        take_named_indices(CapturedTensor)
        assuming.facts = self.facts
        try:
            yield
        finally:
            assuming.facts = None

    def view_of(self, example: Tensor, leaf: Leaf) -> Geometry:
        real = Geometry.of(example)
        shape = shape_with(real.shape, leaf.index, self._axes, self._sizes)
        if shape == real.shape and not names_in(shape):
            return real
        view = Geometry.contiguous(shape, real.memory_order())._replace(offset=real.offset)
        self.views[leaf.index] = view
        return view

    def for_torch(self, view: Geometry) -> Geometry:
        return substitute(view, self._wrap) if view.is_symbolic() else view

    def infer(self, op: Op, args: Any, kwargs: Any, default_dtype: torch.dtype) -> Any:
        key = op, args, kwargs, default_dtype
        if not names_in((args, kwargs)):
            return meta.infer(*key)
        if key not in self._inferred:
            self.wants_shape_only = True
            try:
                with contextlib.suppress(Exception):  # The general path may not take the example.
                    self._inferred[key] = shapes.infer(*key, self._wrap)
            finally:
                self.wants_shape_only = False
        if key not in self._inferred:
            self._inferred[key] = shapes.infer(*key, self._wrap)
        return self._inferred[key]

    def note_copy(self, source: Place, copy: Place) -> None:
        """Where a size is 1, eager's `contiguous` and `reshape` may return a view instead."""
        if copy.view.memory_order() != source.view.memory_order() or not source.view.is_dense():
            for cell in (source.cell, copy.cell):
                self._copies[cell].append(source)

    def note_write(self, cell: Cell) -> None:
        """Only a write can tell a view from a copy."""
        for source in self._copies.pop(cell, ()):
            self.layout_matters |= source.cell.external is not None
            for size in source.view.shape:
                if isinstance(size, Size):
                    same(size, 1)
