"""The named dimensions of one capture, while it is being recorded."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor

from ...ir.ops.strided import Geometry
from ...ir.program.origins import Leaf
from ...ir.sizes import named_dim, names_in
from ...ir.sizes.dimensions import NamedAxis
from ...ir.sizes.expressions import assuming, substitute
from ...ir.sizes.facts import Facts
from ...ir.temporary import temporarily
from ...ir.types import Shape
from ..frames import Owner, user_source
from ..internals import Op
from ..recording.recorder import Recorder
from ..scalars.sizes import SizeContext
from . import meta, named_results


class NamedSizes:
    def __init__(
        self, axes: Sequence[NamedAxis], example: Mapping[str, int], fixed: Collection[str]
    ) -> None:
        """The `fixed` dimensions are plain ints in this capture."""
        self.facts = Facts(lambda: user_source(Owner.LIBRARY))
        self._axes, self.is_declared = axes, bool(axes)
        self._sizes = {x: n if x in fixed else named_dim(x, n) for x, n in example.items()}
        self.views: dict[Leaf, Geometry] = {}
        """The assumed memory layout of each of the call's tensors that has named axes."""
        self.has_gaps = False
        """Whether the example of any such tensor is not dense."""
        self.layout_matters = False
        """Whether the graph is right only for arguments with the strides of the example."""
        self._inferred: dict[Any, Any] = {}

    def active(self, recorder: Recorder) -> AbstractContextManager[None]:
        self.views.clear()  # A capture may start again.
        self._context = SizeContext(recorder, self.facts, self.is_declared)
        return temporarily(assuming, "facts", self.facts)

    def shape_of(self, shape: Shape, owner: int | str, label: str) -> Shape:
        """With its named sizes. `owner` is an argument's position, or the label of a slot."""
        named = {x.axis: self._sizes[x.name] for x in self._axes if x.position == owner}
        return tuple(named.get(axis, size) for axis, size in enumerate(shape))

    def number_of(self, value: int, label: str) -> int | None:
        """The size, named or plain, that the int in this slot is. None if it is no size."""
        return None

    def view_of(self, example: Tensor, leaf: Leaf, label: str) -> Geometry:
        """A tensor in a slot has no position until its capture is assembled."""
        real = Geometry.of(example)
        shape = self.shape_of(real.shape, label if leaf.index < 0 else leaf.index, label)
        if not names_in(shape) and shape == real.shape:
            return real
        self.has_gaps |= not real.is_dense()
        view = Geometry.contiguous(shape, real.memory_order())._replace(offset=real.offset)
        self.views[leaf] = view
        return view

    def for_python(self, size: int) -> Any:
        return self._context.for_torch(size)

    def for_torch(self, view: Geometry) -> Geometry:
        return substitute(view, self._context.for_torch) if view.is_symbolic() else view

    def infer(self, op: Op, args: Any, kwargs: Any, default_dtype: torch.dtype) -> Any:
        key = op, args, kwargs, default_dtype
        if not names_in((args, kwargs)):
            return meta.infer(*key)
        if key not in self._inferred:
            # A general path may reject the example. It is then tried with the fast paths allowed.
            with suppress(Exception), temporarily(self._context, "wants_shape_only", True):
                self._inferred[key] = named_results.infer(*key, self._context.for_torch)
        if key not in self._inferred:
            self._inferred[key] = named_results.infer(*key, self._context.for_torch)
        return self._inferred[key]
