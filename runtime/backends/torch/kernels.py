"""Each IR primitive on PyTorch's kernels. Operands come by position, and attributes by name.

A kernel never writes to an operand, and may return a view of one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....ir import interpreter, ops, traits, types
from ....ir.graph import Graph
from ....ir.interpreter import Interpreter, Kernel
from ....ir.passes import expand_composites
from ....ir.patterns import inner_graphs
from ....ir.types import DType, Shape
from ....ir.value import Value
from ...arrays import as_array, new_tensor, numpy_dtype, torch_dtype
from .foreign import copy_of, foreign_kernel, plain_kernels
from .linalg import LINALG_KERNELS

Function = Callable[[Any], list[Any]]
"""From a graph's input tensors to its output tensors."""
# PyTorch stores these types, and has almost no kernels for them.
STORAGE_ONLY = {np.dtype(name) for name in ("uint16", "uint32", "uint64")}


def torch_interpreter(graph: Graph, inputs: Sequence[Value]) -> Function:
    """From tensors for `inputs` to tensors for the graph's roots."""
    expanded = expand_composites(Graph(graph.inputs, graph.roots), lambda x: x.op == "loop")
    return Interpreter(inputs, expanded.outputs, kernel_for)


def kernel_for(node: Value) -> Kernel:
    if node.op in NODE_KERNELS:
        return NODE_KERNELS[node.op](node)
    dtypes = {value.dtype for value in (node, *node.operands)}
    if dtypes & STORAGE_ONLY and node.op != "result":
        return _by_definition(node)
    return functools.partial(KERNELS[node.op], **node.attrs)


def _by_definition(node: Value) -> Kernel:
    evaluate = interpreter.kernel_for(node)
    return lambda *operands: new_tensor(evaluate(*map(as_array, operands)))


def _constant(node: Value) -> Kernel:
    with torch.inference_mode(False):
        tensor = new_tensor(node.attrs["data"])
    return lambda: tensor


def _interpreted(graph: Graph) -> Function:
    return torch_interpreter(graph, [entry.value for entry in graph.inputs])


def _control_flow(node: Value, compile: Callable[[Graph], Function] = _interpreted) -> Kernel:
    if node.op == "loop":
        return functools.partial(_loop, compile(node.attrs["body"]), **node.attrs)
    if node.op == "while":
        return functools.partial(ops.iterate, compile(node.attrs["body"]), len(node.parts))
    if_true, if_false = compile(node.attrs["if_true"]), compile(node.attrs["if_false"])
    return lambda predicate, *operands: (if_true if predicate else if_false)(operands)


def _loop(step: Function, trips: Tensor, *operands: Tensor, **attrs: Any) -> list[Tensor]:
    def zeros(type: types.TensorType) -> Tensor:
        return trips.new_zeros(type.shape, dtype=torch_dtype(type.dtype))

    return ops.run_loop(step, zeros, trips, *operands, **attrs)


def host_function(graph: Graph, compile: Callable[[Graph], Function] = _interpreted) -> Function:
    """Runs a host call's graph on its operands' device. `compile` is for branches and loops."""

    def kernel(node: Value) -> Kernel:
        return _control_flow(node, compile) if inner_graphs(node) else kernel_for(node)

    return plain_kernels()(Interpreter([x.value for x in graph.inputs], graph.outputs, kernel))


def _is_integer(x: Tensor) -> bool:
    return types.is_integer(numpy_dtype(x.dtype))


def _safe_divisor(b: Tensor) -> Tensor:
    """Integer division is total in the IR. PyTorch raises on 0, and the CPU traps on MIN / -1."""
    return torch.where((b == 0) | (b == -1) if b.dtype.is_signed else b == 0, 1, b)


def _div(a: Tensor, b: Tensor) -> Tensor:
    if not _is_integer(a):
        return a / b
    divisor = _safe_divisor(b)
    return torch.where(divisor == b, torch.div(a, divisor, rounding_mode="trunc"), a * b)


def _rem(a: Tensor, b: Tensor) -> Tensor:
    return torch.fmod(a, _safe_divisor(b) if _is_integer(a) else b)


def _update_slice(x: Tensor, update: Tensor, *, region: ops.Region) -> Tensor:
    result = copy_of(x)
    result[ops.slices_of(region)] = update
    return result


def _pad(x: Tensor, fill: Tensor, *, padding: ops.Padding) -> Tensor:
    pairs = list(zip(x.shape, padding, strict=True))
    shape = [before + n + max(n - 1, 0) * gap + after for n, (before, after, gap) in pairs]
    region = tuple((before, n, gap + 1) for n, (before, _, gap) in pairs)
    return _update_slice(fill.expand(shape), x, region=region)


def _rows(x: Tensor, indices: Sequence[Tensor], axes: Shape) -> tuple[Tensor, Tensor]:
    """`x` with the indexed axes first, and the row that each index picks once those are merged."""
    moved = x.movedim(axes, tuple(range(len(axes))))
    row = torch.zeros_like(indices[0])
    for index, size in zip(indices, moved.shape, strict=False):
        row = row * size + index.clamp(0, size - 1)
    return moved, row


def _gather(x: Tensor, *indices: Tensor, axes: Shape) -> Tensor:
    moved, row = _rows(x, indices, axes)
    shape = (*row.shape, *moved.shape[len(axes) :])
    if not x.numel():
        return x.new_zeros(shape)
    return moved.flatten(0, len(axes) - 1).index_select(0, row.reshape(-1)).reshape(shape)


_SCATTER_REDUCTIONS = {"add": "sum", "mul": "prod", "min": "amin", "max": "amax"}


def _scatter(x: Tensor, updates: Tensor, *indices: Tensor, axes: Shape, combine: str) -> Tensor:
    if not x.numel() or not updates.numel():
        return x
    moved, row = _rows(x, indices, axes)
    table = moved.reshape(math.prod(moved.shape[: len(axes)]), -1)
    updates = updates.reshape(row.numel(), -1)
    index = row.reshape(-1, 1).expand(updates.shape)
    if combine == "set":
        table = table.scatter(0, index, updates)
    else:
        table = table.scatter_reduce(0, index, updates, _SCATTER_REDUCTIONS[combine])
    return table.reshape(moved.shape).movedim(tuple(range(len(axes))), axes)


def _reduce(x: Tensor, *, kind: str, axes: Shape) -> Tensor:
    if kind == "sum":
        return x.sum(axes, dtype=x.dtype)
    merged = x.movedim(axes, tuple(range(len(axes)))).flatten(0, len(axes) - 1)
    if kind == "prod":
        return merged.prod(0, dtype=x.dtype)
    if not len(merged):
        return x.new_full(merged.shape[1:], types.extremes(numpy_dtype(x.dtype))[kind == "min"])
    return merged.amax(0) if kind == "max" else merged.amin(0)


def _scan(x: Tensor, *, kind: str, axis: int) -> Tensor:
    scan = getattr(torch, f"cum{kind}")
    return scan(x, axis).values if kind in ("max", "min") else scan(x, axis, dtype=x.dtype)


def _arg_reduce(x: Tensor, *, kind: str, axis: int) -> Tensor:
    return getattr(torch, f"arg{kind}")(x.byte() if x.dtype == torch.bool else x, axis)


def _dot(a: Tensor, b: Tensor, *, contract: ops.AxisPairs, batch: ops.AxisPairs) -> Tensor:
    wide: DType = types.widened(numpy_dtype(a.dtype))

    def matrices(x: Tensor, *groups: Shape) -> Tensor:
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.permute(sum(groups, ())).reshape(sizes).to(torch_dtype(wide))

    rows, columns = (ops.free_axes(x.ndim, side, contract, batch) for side, x in enumerate((a, b)))
    product = matrices(a, batch[0], rows, contract[0]) @ matrices(b, batch[1], contract[1], columns)
    return product.reshape([*(a.shape[i] for i in batch[0] + rows), *(b.shape[i] for i in columns)])


_SAME_NAME = (
    "neg abs floor ceil round exp expm1 log log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh "
    "tanh asinh acosh atanh erf erfc erfinv lgamma real imag add sub mul pow atan2 nextafter "
    "maximum minimum complex eq ne lt le"
)
KERNELS: dict[str, Kernel] = {name: getattr(torch, name) for name in _SAME_NAME.split()}
KERNELS |= LINALG_KERNELS
KERNELS |= {
    "fft": lambda x, *, kind, length: getattr(torch.fft, kind)(x, length).resolve_conj(),
    "iota": lambda *, shape: torch.arange(shape[0], device="cpu"),
    "result": lambda whole, *, index: whole[index],
    "not": torch.bitwise_not,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "select": torch.where,
    "cast": lambda x, *, dtype: x.to(torch_dtype(dtype)),
    "bitcast": lambda x, *, dtype: x.view(torch_dtype(dtype)),
    "reshape": lambda x, *, shape: x.reshape(shape),
    "transpose": lambda x, *, order: x.permute(order),
    "broadcast": lambda x, *, shape: x.expand(shape),
    "slice": lambda x, *, region: x[ops.slices_of(region)],
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "reverse": lambda x, *, axes: x.flip(axes),
    "in_range": lambda index, *, low, high: ((index >= low) & (index < high)).all(),
    "argsort": lambda x, *, axis: torch.argsort(x, dim=axis, stable=True),
    "div": _div,
    "rem": _rem,
    "update_slice": _update_slice,
    "pad": _pad,
    "gather": _gather,
    "scatter": _scatter,
    "reduce": _reduce,
    "scan": _scan,
    "arg_reduce": _arg_reduce,
    "dot": _dot,
}
NODE_KERNELS: dict[str, Callable[[Value], Kernel]] = {
    "constant": _constant,
    "foreign": foreign_kernel,
    **dict.fromkeys(traits.CONTROL_FLOW, _control_flow),
}
"""For the ops that prepare something once: from the node to its kernel."""
