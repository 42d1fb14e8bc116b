"""Which ops are kept whole on a GPU, and the rewrites that only this back end needs."""

from __future__ import annotations

import numpy as np

from ...ir import ops, traits
from ...ir.graph import Graph
from ...ir.ops.attention import BIAS_GRADS
from ...ir.passes.partition import Executor
from ...ir.passes.rewrite import Rules
from ...ir.passes.substitute import substitute
from ...ir.registry import OPS, define
from ...ir.source import built_at
from ...ir.types import FLOAT64, INT32, Order, Shape, TensorType, is_complex, is_float, widened
from ...ir.value import Value, apply
from ..fusion import layout
from ..fusion.complex_numbers import lacks_real_form
from ..fusion.ops import stored
from ..fusion.planning.building import is_planned
from ..fusion.storage import cost_of, under_reshapes
from . import attention

_MAX_INLINED_COST = 32
rules = Rules()
views = Rules()
"""These run before attention is simplified, and uncover the patterns that it looks for."""


def _infer_library_conv(a: TensorType, b: TensorType, *, kind: str, **attrs: object) -> TensorType:
    return OPS[kind].infer(a, b, **attrs)._replace(dtype=a.dtype)


def _count_library_conv(*types: TensorType, kind: str, **attrs: object) -> int:
    count = OPS[kind].flops
    assert count is not None
    return count(*types, **attrs)


define(
    "library_conv",
    _infer_library_conv,
    expand=lambda a, b, *, kind, **attrs: ops.cast(apply(kind, a, b, **attrs), a.dtype),
    flops=_count_library_conv,
)
"""A convolution or one of its gradients, whose result has the operands' type."""


def is_claimed(node: Value) -> bool:
    """Whether a composite stays whole."""
    if attention.is_attention(node):
        return attention.supports(node)
    if node.op in traits.CONVOLUTION:
        return _fits_the_library(node)
    return node.op in ("library_conv", "loop")


def is_fallback(node: Value) -> bool:
    """Whether it runs on PyTorch's kernel for want of a generated one."""
    is_scattered_product = node.op == "scatter" and node.attrs["combine"] == "mul"
    return node.op == "foreign" or is_scattered_product or lacks_real_form(node)


def is_library(node: Value) -> bool:
    """Whether it has a kernel or a recordable library call of its own, into which nothing fuses."""
    return attention.is_attention(node) or node.op in ("scan", "library_conv")


def executor_for(node: Value, deterministic: bool) -> Executor | None:
    if is_fallback(node):
        has_kernel = False
    elif node.op == "dot":
        has_kernel = node.dtype != FLOAT64 and not is_complex(node.dtype)
    elif node.op == "scatter" and deterministic:  # Atomic operations come in any order.
        has_kernel = node.attrs["combine"] != "set" and node.dtype.kind not in "fVc"
    else:
        has_kernel = node.op in traits.ELEMENTWISE or is_planned(node) or is_library(node)
    return None if has_kernel else Executor.PYTORCH


def result_order(node: Value, number: int) -> Order:
    if node.op != "library_conv":
        return layout.result_order(node, number)
    is_image = node.attrs["kind"] != "conv_weight_grad"
    return _channels_last(node.ndim) if is_image and node.ndim > 3 else None


def _channels_last(ndim: int) -> Shape:
    return (0, *range(2, ndim), 1)


def _fits_the_library(node: Value) -> bool:
    window, (a, b) = node.attrs["window"], node.operands
    image, _, result = ops.forward_roles(node.op, node, a, b)
    return (
        is_float(a.dtype)
        and min(a.size, b.size, node.size) > 0
        and len(window.size) <= 3
        and all(before == after >= 0 for before, after in window.padding)
        and window.output_shape(image.shape[2:]) == result.shape[2:]
    )


@views("transpose")
def _cancel_around_a_split(node: Value) -> Value | None:
    """Cancels two transposes around a reshape, as in the gradient of grouped-query keys."""
    (split,) = node.operands
    if split.op != "reshape" or (inner := split.operands[0]).op != "transpose" or not node.size:
        return None
    sources: dict[int, int] = {}
    parts = iter((axis, size) for axis, size in enumerate(split.shape) if size > 1)
    for source, left in zip(inner.attrs["order"], inner.shape, strict=True):
        while left > 1:
            axis, size = next(parts)
            if left % size:
                return None
            sources[axis], left = source, left // size
    places = [(sources[axis], axis) for axis in node.attrs["order"] if axis in sources]
    return ops.reshape(inner.operands[0], node.shape) if places == sorted(places) else None


@views("reduce")
def _sum_within_the_bias_gradient(node: Value) -> Value | None:
    """The gradient of a bias that was expanded before attention then never has the full size."""
    (grads,), axes = node.operands, node.attrs["axes"]
    if grads.op == "cast" and grads.dtype == widened(grads.operands[0].dtype):
        (grads,) = grads.operands
    if grads.op not in BIAS_GRADS or node.attrs["kind"] != "sum":
        return None
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(grads.shape))
    attrs = grads.attrs | {"shape": shape, "dtype": node.dtype}
    return ops.reshape(apply(grads.op, *grads.operands, **attrs), node.shape)


@rules(*traits.CONVOLUTION)
def _call_library(node: Value) -> Value | None:
    if not _fits_the_library(node):
        return None
    a, b = node.operands
    if b.op == "cast" and b.ndim > 3 and node.op != "conv_weight_grad":
        # Autocast copies the weight anyway. In this order the library need not copy it again.
        order = _channels_last(b.ndim)
        b = ops.from_order(stored(ops.in_order(b, order)), order)
    return ops.cast(apply("library_conv", a, b, kind=node.op, **node.attrs), node.dtype)


@rules("scatter")
def _scatter_a_type_with_atomics(node: Value) -> Value | None:
    x, updates, *indices = node.operands
    combine, dtype = node.attrs["combine"], node.dtype
    if combine in ("set", "mul"):
        return None
    if dtype.itemsize < 4:
        wide = widened(dtype) if is_float(dtype) else INT32
        operands = ops.cast(x, wide), ops.cast(updates, wide)
        return ops.cast(apply("scatter", *operands, *indices, **node.attrs), dtype)
    if combine == "add" or not is_float(dtype):
        return None
    # Integers that are ordered as the floats are, with a NaN beyond whichever end is wanted.
    integers = np.iinfo(f"int{dtype.itemsize * 8}")

    def flipped(bits: Value) -> Value:
        return ops.select(bits < 0, bits ^ integers.max, bits)

    def ordered(y: Value) -> Value:
        nan = integers.max if combine == "max" else integers.min
        return ops.select(ops.is_nan(y), nan, flipped(ops.bitcast(y, integers.dtype)))

    result = apply("scatter", ordered(x), ordered(updates), *indices, **node.attrs)
    return ops.bitcast(flipped(result), dtype)


def store_early(graph: Graph) -> Graph:
    """Marks two kinds of value that the planner would compute where they are read.

    Every thread would compute the scalars of its kernel, an optimizer's powers among them. And a
    product of 16-bit floats would be stored as its float32 sum, and rounded by each reader.
    """
    costs: dict[Value, int] = {}
    replacements = {}
    for node in graph.nodes:
        if node.size == 1 and node.op in traits.ELEMENTWISE:
            own = cost_of(node.op) * (4 if node.dtype == FLOAT64 else 1)
            costs[node] = own + max(costs.get(x, 0) for x in node.operands)
        elif node.op == "broadcast" and costs.get(node.operands[0], 0) > _MAX_INLINED_COST:
            with built_at(node.source):
                replacements[node] = ops.broadcast(stored(node.operands[0]), node.shape)
        elif (
            node.op == "cast"
            and node.dtype != widened(node.dtype)
            and _is_product(node.operands[0])
        ):
            with built_at(node.source):
                replacements[node] = stored(node.with_operands(node.operands))
    return substitute(graph, replacements)


def widen_late(graph: Graph) -> Graph:
    """Casts 16-bit floats after a broadcast, or the planner would store a float32 copy of them."""
    replacements = {}
    for node in graph.nodes:
        if node.op == "broadcast" and (wide := under_reshapes(node.operands[0])).op == "cast":
            (narrow,) = wide.operands
            if narrow.dtype != wide.dtype == widened(narrow.dtype):
                with built_at(node.source):
                    narrow = ops.broadcast(ops.reshape(narrow, node.operands[0].shape), node.shape)
                    replacements[node] = ops.cast(narrow, node.dtype)
    return substitute(graph, replacements)


def _is_product(x: Value) -> bool:
    """Whether it is a matrix product, with or without a bias."""
    x = under_reshapes(x)
    return any(term.op == "dot" for term in (x.operands if x.op == "add" else [x]))
