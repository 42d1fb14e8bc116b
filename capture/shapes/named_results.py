"""What an op returns when its arguments have named sizes.

The meta kernel, at the example's sizes, gives the types, the memory order and eager's errors. Only
the sizes are worked out symbolically, and they must agree with it.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ir.ops.strided import Geometry
from ...ir.sizes import Symbolic, example_of
from ...ir.sizes.expressions import substitute
from ...ir.types import Shape
from .. import internals
from ..context import suspended
from ..internals import Op
from ..scalars.sizes import as_sizes
from ..schemas import Signature, signature
from . import meta
from .mended_kernels import meta_kernel
from .meta import Argument, Meta
from .named_views import VIEWS, same

Keywords = Sequence[tuple[str, Any]]
_RESAMPLING_GRADIENT = re.compile(r"_?upsample_\w+_backward\.default")


def infer(
    op: Op, args: Any, kwargs: Keywords, default_dtype: torch.dtype, wrap: Callable[[Any], Any]
) -> Any:
    """Like `meta.infer`. `wrap` turns a size expression into a symbolic number for torch."""
    at_example = meta.infer(op, *substitute((args, kwargs), example_of), default_dtype)
    traits = signature(op)
    keeps_strides = traits.is_view or traits.mutates
    found: Any = NotImplemented
    if op.overloadpacket in VIEWS:
        bound = traits.bind(_plain(args), {name: _plain(x) for name, x in kwargs})
        found = VIEWS[op.overloadpacket](*bound)
    elif _RESAMPLING_GRADIENT.fullmatch(op.__name__):  # Its kernel takes only plain ints.
        found = Geometry.contiguous(tuple(_plain(args[2])))
    elif op is torch.ops.aten.full.default:  # Its kernel takes no named size for the value.
        found = Geometry.contiguous(tuple(_plain(args[0])))
    elif _is_in_place(traits) and isinstance(at_example, Meta):
        found = args[0].view
    elif torch.Tag.pointwise in op.tags and isinstance(at_example, Meta) and not traits.mutates:
        shapes = [x.view.shape for x in (*args, *dict(kwargs).values()) if isinstance(x, Meta)]
        found = Geometry.contiguous(broadcast(shapes))
    if found is NotImplemented:
        found = _by_python_kernel(op, args, kwargs, wrap, keeps_strides)
    return _merged(at_example, found, keeps_strides)


def _is_in_place(traits: Signature) -> bool:
    return traits.mutates and traits.parameters[0].written and not traits.changes_geometry


def broadcast(shapes: Sequence[Shape]) -> Shape:
    result = []
    for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        sizes = [size for size in column if size != 1] or [1]
        longest = next((size for size in sizes if example_of(size) != 1), sizes[0])
        for size in sizes:
            same(size, longest if example_of(size) == example_of(longest) else 1)
        result.append(longest)
    return tuple(reversed(result))


def _plain(frozen: Any) -> Any:
    if isinstance(frozen, Meta | Argument):
        return frozen.view if isinstance(frozen, Meta) else frozen.value
    return list(map(_plain, frozen))


def _by_python_kernel(
    op: Op, args: Any, kwargs: Keywords, wrap: Callable[[Any], Any], keeps_strides: bool
) -> Any:
    def thaw(frozen: Any) -> Any:
        if isinstance(frozen, Argument):
            return wrap(frozen.value) if isinstance(frozen.value, Symbolic) else frozen.value
        if isinstance(frozen, Meta):
            # Other strides would make the kernel compare sizes, for strides that we do not use.
            view = frozen.view if keeps_strides else Geometry.contiguous(frozen.view.shape)
            return meta.thaw(frozen._replace(view=substitute(view, wrap)))
        return list(map(thaw, frozen))

    with suspended(), internals.python_meta_kernels():
        return _geometry(meta_kernel(op)(*thaw(args), **{name: thaw(x) for name, x in kwargs}))


def _geometry(result: Any) -> Any:
    if isinstance(result, Tensor):
        shape, strides = (tuple(map(as_sizes, x)) for x in (result.shape, result.stride()))
        return Geometry(shape, strides, as_sizes(result.storage_offset()))
    return list(map(_geometry, result)) if isinstance(result, list | tuple) else as_sizes(result)


def _merged(at_example: Any, found: Any, keeps_strides: bool) -> Any:
    if isinstance(at_example, list):
        pairs = zip(at_example, found, strict=True)
        return [_merged(a, b, keeps_strides) for a, b in pairs]
    if not isinstance(at_example, Meta):
        if isinstance(found, Symbolic):
            found.fixed()
        return at_example
    if substitute(found.shape, example_of) != at_example.view.shape:
        raise RuntimeError(f"the shape {found.shape} is not {at_example.view.shape} in the example")
    # Empty tensors need a graph of their own, so this constrains each size to be 0 or positive.
    shape = tuple(size if size > 0 else 0 for size in found.shape)
    if keeps_strides:
        return at_example._replace(view=found._replace(shape=shape))
    strides = at_example.view.strides
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    is_plain = at_example.view.memory_order() is None
    return at_example._replace(view=Geometry.contiguous(shape, None if is_plain else tuple(order)))
