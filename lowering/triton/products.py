"""Tiled matrix products with their epilogues, and the vendor library's form of each."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...ir.types import FLOAT32, DType, ceil_div, strides_of
from ..fusion.expr import Access, Expr, expressions, indices_of, make
from ..fusion.index import Axis, Index, needs_64_bits, of, unflatten, weighted_sum
from ..fusion.kernels import Loops, Parameter, Place, PlacedView, Product, Step, Strided, Work
from .batches import Batcher, kernel_name, updates_in_place, used_parameters
from .code import Code, Writer, all_of, dot, load, next_power_of_two
from .expressions import Expressions, filled
from .program import Call, Choice, LibraryCall, Settings, kernel_call

LIBRARY = "library"
MIN_TIMED_FLOPS = 1 << 28
"""Below this a launch costs more than the product, so that the fused kernel cannot lose."""
# Without tensor cores, a generated product is no match for the library's once it is this large.
_MIN_LIBRARY_FLOPS = 1 << 32
_ENOUGH_PROGRAMS = 96
_BAND = 8
"""Programs go down this many tiles before they go across, so that both factors stay in L2."""


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.depth}, {self.warps} warps, {self.stages} stages"


_HALF = (
    Tiling(128, 256, 64, 8, 3),
    Tiling(128, 128, 64, 8, 3),
    Tiling(128, 64, 64, 8, 4),
    Tiling(64, 64, 64, 4, 4),
    Tiling(64, 32, 64, 4, 4),
)
_TF32 = (Tiling(128, 128, 32, 8, 3), Tiling(128, 64, 32, 8, 3), Tiling(64, 32, 32, 4, 3))
_SINGLE = (Tiling(64, 64, 32, 8, 2), Tiling(32, 32, 32, 4, 2))
_TIMED_TILINGS = 3


def _tilings(kernel: Product, settings: Settings) -> list[Tiling]:
    """The tilings worth trying, with the one most likely to be fastest first."""
    dtype, target = _dtype(kernel), settings.target
    table = _HALF if dtype != FLOAT32 else _TF32 if settings.tf32 else _SINGLE
    exprs = expressions(kernel.stores)
    held = sum(x.op == "load" and x.axes >= {kernel.rows, kernel.columns} for x in exprs)
    # Each tile that the epilogue holds takes as many registers as the sum does.
    held += len(kernel.stores) + len(exprs) // 24
    per_thread = 128 if held == 1 and target.capability >= 90 else 64 if held <= 2 else 32
    per_thread = per_thread if held <= 5 else 16
    sizes = kernel.rows.size, kernel.columns.size, math.prod(kernel.depth)
    found: dict[Tiling, bool] = {}
    for tiling in table:
        pairs = zip(tiling, sizes, strict=False)
        rows, columns, depth = (max(16, min(edge, next_power_of_two(n))) for edge, n in pairs)
        warps = min(tiling.warps, max(rows * columns // 256, 1))
        stage_bytes = (rows + columns) * depth * dtype.itemsize
        stages = min(tiling.stages, target.shared_bytes // stage_bytes, ceil_div(sizes[2], depth))
        stages = stages if target.platform == "cuda" else min(stages, 2)
        if rows * columns <= per_thread * warps * 32 or tiling is table[-1]:
            is_likely = (
                _program_count(kernel, rows, columns) >= _ENOUGH_PROGRAMS or tiling is table[-1]
            )
            found[Tiling(rows, columns, depth, warps, stages)] = is_likely
    likely = [tiling for tiling, is_likely in found.items() if is_likely][:_TIMED_TILINGS]
    return list(dict.fromkeys([*likely, *found])) if settings.tune else likely


def _program_count(kernel: Product, rows: int, columns: int) -> int:
    tiles = ceil_div(kernel.rows.size, rows) * ceil_div(kernel.columns.size, columns)
    return kernel.batch.size * tiles


def _dtype(kernel: Product) -> DType:
    return kernel.parameters[kernel.left.buffer].dtype


def _body(kernel: Product, tiling: Tiling, tf32: bool, in_place: bool) -> str:
    batch, rows, columns = kernel.batch, kernel.rows, kernel.columns
    depth = math.prod(kernel.depth)
    across, down = Axis("k", depth), Axis("l", depth)
    left, right = (
        x.offset + weighted_sum(unflatten(of(axis), kernel.depth), x.strides)
        for x, axis in ((kernel.left, across), (kernel.right, down))
    )
    wide = needs_64_bits([left, right, *indices_of(kernel.stores)], rows.size, columns.size, depth)
    widen = ".to(tl.int64)" * wide
    height, width = ceil_div(rows.size, tiling.rows), ceil_div(columns.size, tiling.columns)
    edges = {rows: tiling.rows, columns: tiling.columns, across: tiling.depth, down: tiling.depth}
    masks = {x: f"{x.name} < {x.size}" if x.size % edge else None for x, edge in edges.items()}
    write = Writer()
    write(f"program = tl.program_id(0){widen}")
    if batch.size > 1:
        write(f"b = program // {height * width}", f"program = program % {height * width}")
    write(
        f"top = program // {_BAND * width} * {_BAND}",
        f"band = tl.minimum({height} - top, {_BAND})",
        f"place = program % {_BAND * width}",
    )
    out = Expressions(write, masks, wide)
    firsts = {
        batch: ("b", 1),
        rows: (f"(top + place % band) * {tiling.rows}", tiling.rows),
        columns: (f"place // band * {tiling.columns}", tiling.columns),
    }
    end, units = str(depth), dict(zip(kernel.depth_axes, strides_of(kernel.depth), strict=True))
    for extent in kernel.extents:
        if extent.axis in firsts:
            out.return_past(extent, *firsts[extent.axis])
            continue
        period = units[extent.axis] * extent.size
        terms = out.extent(extent._replace(unit=units[extent.axis]))
        end = terms if period == depth else end
        for axis in (across, down):
            place = axis.name + f" % {period}" * (period < depth)
            masks[axis] = all_of([masks[axis], f"{place} < {terms}"])
    write(
        f"m = {firsts[rows][0]} + tl.arange(0, {tiling.rows})[:, None]",
        f"n = {firsts[columns][0]} + tl.arange(0, {tiling.columns})[None, :]",
        f"total = tl.full([{tiling.rows}, {tiling.columns}], 0.0, tl.float32)",
    )
    with out.block(f"for start in range(0, {end}, {tiling.depth})"):
        write(f"k = start + tl.arange(0, {tiling.depth})[None, :]{widen}")
        write(f"l = start + tl.arange(0, {tiling.depth})[:, None]{widen}")
        for name, factor, offset, axes in (
            ("left", kernel.left, left, (rows, across)),
            ("right", kernel.right, right, (down, columns)),
        ):
            address = f"p{factor.buffer} + ({out.index(offset, axes)})"
            write(f"{name} = {load(address, all_of(masks[axis] for axis in axes))}")
        write("total = " + dot("left", "right", "total", tf32=tf32 and _dtype(kernel) == FLOAT32))
    out.names[make("product", FLOAT32)] = "total"
    out.masks = {batch: None, rows: masks[rows], columns: masks[columns]}
    out.store(kernel.stores, (rows, columns), in_place)
    return filled(write.text())


class Products:
    def __init__(self, settings: Settings, batcher: Batcher, workspace: Place) -> None:
        self._settings, self._batcher, self._workspace = settings, batcher, workspace
        self._bodies: dict[tuple[Product, bool], dict[Tiling, str]] = {}

    def lower(self, step: Step) -> Call | Choice:
        assert isinstance(step.kernel, Product)
        kernel, work = step.kernel, step.work
        flops = 2 * math.prod((*(axis.size for axis in kernel[1:4]), *kernel.depth))
        is_timed = flops >= MIN_TIMED_FLOPS or self._settings.tune
        key = kernel, updates_in_place([step], kernel.stores)
        if key not in self._bodies:
            tilings = _tilings(kernel, self._settings)[: None if is_timed else 1]
            self._bodies[key] = {x: _body(kernel, x, self._settings.tf32, key[1]) for x in tilings}
        calls = {}
        for tiling, body in self._bodies[key].items():
            used = used_parameters(body)
            parameters = tuple((f"p{i}", kernel.parameters[i].dtype) for i in used)
            code = Code(kernel_name(work.ops), parameters, body, tiling.warps, tiling.stages)
            places, programs = [step.places[i] for i in used], _program_count(kernel, *tiling[:2])
            calls[str(tiling)] = kernel_call(code, programs, places, step.written, work)
        likeliest = next(iter(calls.values()))
        if not is_timed:
            return likeliest
        forms: dict[str, list[Call]] = {name: [call] for name, call in calls.items()}
        if library := self._library_form(step, kernel, flops):
            is_scalar = _dtype(kernel) == FLOAT32 and not self._settings.tf32
            preferred = {LIBRARY: library} if is_scalar and flops >= _MIN_LIBRARY_FLOPS else {}
            forms = preferred | forms | {LIBRARY: library}
        return Choice(f"{likeliest.code.digest} {likeliest.programs}", forms)

    def _library_form(self, step: Step, kernel: Product, flops: int) -> list[Call]:
        """The library's product, then what it has left of the epilogue as a kernel.

        There is none with extents, since the library would multiply the padding too.
        """
        dtype, axes = _dtype(kernel), (kernel.batch, kernel.rows, kernel.columns)
        exprs = expressions(kernel.stores)
        result, bias = _library_result(kernel, exprs)
        left = _matrices(step, kernel, kernel.left, kernel.rows)
        right = _matrices(step, kernel, kernel.right, kernel.columns)
        gathers = any(x.args and x.indices() for x in exprs)
        if result is None or left is None or right is None or gathers or kernel.extents:
            return []
        right = right._replace(
            shape=(*right.shape[::2], right.shape[1]),
            strides=(*right.strides[::2], right.strides[1]),
        )
        operands = [left, right]
        if bias is not None:
            place = step.places[bias.buffer].shifted(bias.offset.constant, dtype)
            operands.append(PlacedView(place, dtype, (kernel.columns.size,), (1,)))
        shape = tuple(axis.size for axis in axes)
        dense = weighted_sum(map(of, axes), strides_of(shape))
        output = PlacedView(self._workspace, dtype, shape, strides_of(shape))
        nbytes = math.prod(shape) * dtype.itemsize
        factor_bytes = sum(math.prod(x.shape) for x in (left, right)) * dtype.itemsize
        whole = step.work
        work = Work(("dot",), whole.sources, flops, factor_bytes + nbytes, whole.nodes[:1])
        if [(x.offset, x.value, x.guards) for x in kernel.stores] == [(dense, result, ())]:
            output = output._replace(place=step.places[kernel.stores[0].buffer])
            return [LibraryCall(None, tuple(operands), (output,), work)]
        new = {result: make("load", dtype, attr=Access(len(kernel.parameters), dense))}
        for x in exprs:
            new.setdefault(x, make(x.op, x.dtype, tuple(new[arg] for arg in x.args), x.attr))
        stores = tuple(x._replace(value=new[x.value]) for x in kernel.stores)
        moved = max(whole.bytes_moved - factor_bytes, 0) + nbytes
        rest = step._replace(
            kernel=Loops((*kernel.parameters, Parameter(dtype, False)), axes, (), stores),
            places=(*step.places, self._workspace),
            work=Work(
                whole.ops[1:], whole.sources, max(whole.flops - flops, 0), moved, whole.nodes[1:]
            ),
        )
        product = LibraryCall(None, tuple(operands), (output,), work, nbytes)
        return [product, self._batcher.call([rest], [])]


def _matrices(step: Step, kernel: Product, factor: Strided, axis: Axis) -> PlacedView | None:
    """A factor as a view of shape [batch, `axis`, depth], or None if strides cannot give that."""
    strides = (factor.offset.stride(kernel.batch), factor.offset.stride(axis), *factor.strides)
    known = tuple(stride for stride in strides if stride is not None and stride >= 0)
    if len(known) != len(strides) or len(kernel.depth) != 1:
        return None
    place = step.places[factor.buffer].shifted(factor.offset.constant, _dtype(kernel))
    return PlacedView(place, _dtype(kernel), (kernel.batch.size, axis.size, *kernel.depth), known)


def _library_result(kernel: Product, exprs: list[Expr]) -> tuple[Expr | None, Access | None]:
    """The expression that the library can give, in the factors' type, and the bias that it adds."""
    dtype, stored = _dtype(kernel), {x.value for x in kernel.stores}

    def only_user(x: Expr) -> Expr | None:
        users = [user for user in exprs if x in user.args]
        return users[0] if len(users) == 1 and x not in stored else None

    total, bias = make("product", FLOAT32), None
    if (user := only_user(total)) is not None and user.op == "add" and kernel.batch.size == 1:
        other = user.args[user.args[0] is total]
        other = other.args[0] if other.op == "cast" else other
        is_plain = other.op == "load" and other.dtype == dtype and not other.attr.guards
        if is_plain and Index(0, other.attr.offset.terms) == of(kernel.columns):
            total, bias = user, other.attr
    if dtype == FLOAT32:
        return total, bias
    user = only_user(total)
    return (user if user is not None and user.op == "cast" and user.dtype == dtype else None), bias
