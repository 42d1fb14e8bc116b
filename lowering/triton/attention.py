"""Flash attention (Dao, 2023): one kernel forward, two or three backward, and no stored scores."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from ...ir import traits
from ...ir.ops.attention import BIAS_GRADS, DRAW_BITS, kept_factor, least_kept_draw, operand_names
from ...ir.ops.random import GAMMA, ROUNDS
from ...ir.types import FLOAT32, DType, ceil_div, strides_of, widened
from ...ir.value import Value
from ..fusion.index import INT32_LIMIT
from ..fusion.kernels import ATTENTION_AXES, Library, Place, PlacedView, Step, Work
from .batches import used_parameters
from .code import Code, Writer, all_of, dot, linear, load, next_power_of_two, store
from .expressions import Expressions, filled
from .program import KernelCall, Settings, kernel_call
from .scalars import literal, type_name
from .target import Target

_MINUS_INFINITY = 'float("-inf")'
_LOADED = {
    "q": ("query", "rows", "d"),
    "k": ("key", "columns", "d"),
    "v": ("value", "columns", "e"),
    "g": ("grad", "rows", "e"),
    "o": ("output", "rows", "e"),
    "shift": ("log_total", "rows"),
    "mean": ("expected", "rows"),
}
"""For each variable that holds a loaded tile, its array and its axes."""


def is_attention(node: Value) -> bool:
    return node.op in traits.ATTENTION or node.op in BIAS_GRADS


def supports(node: Value) -> bool:
    """Whether these kernels can run the node. A wider head would not fit the registers."""
    operands = dict(zip(operand_names(node), node.operands, strict=True))
    query, key, value = operands["query"], operands["key"], operands["value"]
    return (
        query.dtype == key.dtype == value.dtype
        and widened(query.dtype) == FLOAT32
        and all(x.size for x in node.operands)
        and max(query.shape[3], value.shape[3]) <= (128 if query.dtype == FLOAT32 else 256)
    )


def calls(step: Step, kernel: Library, settings: Settings, workspace: Place) -> list[KernelCall]:
    work, results = step.work, step.placed(kernel.results)
    views = dict(zip(operand_names(kernel.node), step.placed(kernel.operands), strict=True))
    for number, (place, parameter) in enumerate(zip(step.places, kernel.parameters, strict=True)):
        views[f"p{number}"] = PlacedView(place, parameter.dtype, (), ())  # Extents load these.
    rows, keys = views["query"].shape[:3], views["key"].shape[2]
    if (bias := views.get("bias")) is not None:
        strides = [0 if size == 1 else step for size, step in zip(*bias[2:], strict=True)]
        views["bias"] = bias._replace(shape=(*rows, keys), strides=(0, 0, 0, 0, *strides)[-4:])
    flops = 2 * math.prod(rows) * keys * (views["query"].shape[3] + views["value"].shape[3])
    if "grad" not in views:
        views |= dict(zip(("output", "log_total"), results, strict=True))
        return [_forward(_Kernel("forward", kernel, views, settings), work._replace(flops=flops))]
    if kernel.node.op in BIAS_GRADS:
        views["bias_grad"] = results[0]
        return [_bias_grad(_Kernel("bias", kernel, views, settings), work._replace(flops=flops))]
    views |= dict(zip(("query_grad", "key_grad", "value_grad"), results, strict=True))
    views["expected"] = PlacedView(workspace, FLOAT32, rows, strides_of(rows))
    # Each of the two reads all operands.
    work = work._replace(flops=flops, bytes_moved=work.bytes_moved * 3 // 4)
    first = _query_grad(_Kernel("query", kernel, views, settings), work)
    second = _key_grad(_Kernel("key", kernel, views, settings), work)
    return [call._replace(workspace=4 * math.prod(rows)) for call in (first, second)]


def _tiles(kernel: str, dtype: DType, width: int, target: Target) -> tuple[int, int, int, int]:
    """The rows that a program owns, the rows that it takes per turn, its warps and its stages."""
    stages = 2 if target.shared_bytes > 1 << 16 else 1
    if dtype == FLOAT32:
        return (32, 16, 8, 1) if width <= 64 else (16, 16, 8, 1)
    if width > 128:
        return (64, 32, 8, 1) if kernel == "forward" else (32, 16, 8, 1)
    if kernel == "forward":
        return (128, 64, 8, stages) if target.capability >= 90 else (64, 64, 4, stages)
    if kernel == "bias":
        return 64, 64 if width <= 64 else 32, 8, 1
    return (64, 64 if width <= 64 else 32, 4, stages) if kernel == "query" else (64, 32, 4, stages)


class _Kernel:
    """What the three kernels share. `rows` index the queries, and `columns` the keys."""

    def __init__(
        self, kind: str, kernel: Library, views: dict[str, PlacedView], settings: Settings
    ) -> None:
        node, self.write = kernel.node, Writer()
        self.kind, self.views, self.dtype = kind, views, views["query"].dtype
        self.causal, self.scale = node.attrs["causal"], literal(node.attrs["scale"], FLOAT32)
        self.rate, self.stream = node.attrs.get("rate", 0), node.attrs.get("stream", 0)
        query, key, value = (views[name].shape for name in ("query", "key", "value"))
        self.batches, self.heads, self.length, _ = query
        self.group, self.keys = self.heads // key[1], key[2]
        self.sizes = {"rows": self.length, "columns": self.keys, "d": query[3], "e": value[3]}
        self.used = {"seed": None} if self.rate else {}
        self.written: list[Place] = []
        width = next_power_of_two(max(query[3], value[3]))
        own, other, self.warps, self.stages = _tiles(kind, self.dtype, width, settings.target)
        rows, columns = (other, own) if kind == "key" else (own, other)
        limits = {"rows": rows, "columns": columns, "d": width, "e": width}
        self.tile = {
            axis: max(16, min(limits[axis], next_power_of_two(size)))
            for axis, size in self.sizes.items()
        }
        self._tf32 = settings.tf32 and self.dtype == FLOAT32
        out = Expressions(self.write, {}, wide=False)
        names = dict(zip(ATTENTION_AXES, ("batch", "rows", "columns"), strict=True))
        self.ends = {names[x.axis.name]: out.extent(x) for x in kernel.extents}
        """The variables that hold this call's sizes, where those may be smaller."""
        self.used |= dict.fromkeys(f"p{number}" for number in used_parameters(self.write.text()))

    def end(self, axis: str) -> str:
        return self.ends.get(axis) or str(self.sizes[axis])

    def begin(self, axis: str, heads: int, head: str) -> int:
        """Writes the lines that find this program's tile, and returns the number of programs."""
        count = ceil_div(self.sizes[axis], self.tile[axis])
        # Under a causal mask the last rows take longest, so they start first.
        block = f"program % {count}" if axis == "columns" else f"{count - 1} - program % {count}"
        self.write(
            "program = tl.program_id(0)",
            f"batch = (program // {count * heads}).to(tl.int64)",
            f"{head} = (program // {count} % {heads}).to(tl.int64)",
            f"first = ({block}) * {self.tile[axis]}",
            *(f"{name} = tl.arange(0, {self.tile[name]})" for name in "de"),
        )
        for start, name in (("batch", "batch"), ("first", axis)):
            if name in self.ends:
                with self.write.block(f"if {start} >= {self.ends[name]}"):
                    self.write("return")
        self.span(axis, "first")
        if head == "head":
            self.write(f"key_head = head // {self.group}")
        self.find_stream()
        return count * heads * self.batches

    def find_stream(self) -> None:
        if self.rate:
            offset = (self.stream + 1) * GAMMA % 2**64
            self.write(f"stream = tl.load(seed).to(tl.uint64, bitcast=True) + {offset}")
            self.mix("stream")

    def span(self, axis: str, start: str) -> None:
        self.write(f"{axis} = {start} + tl.arange(0, {self.tile[axis]})")

    def mix(self, name: str) -> None:
        for shift, multiplier in ROUNDS:
            self.write(f"{name} = ({name} ^ ({name} >> {shift})) * {multiplier}")
        self.write(f"{name} = {name} ^ ({name} >> 31)")

    def place(self, name: str, *axes: str, flip: bool = False) -> tuple[str, str | None]:
        """The addresses and the mask of a tile."""
        view, self.used[name] = self.views[name], None
        laid = ["[:, None]", "[None, :]"][:: -1 if flip else 1] if len(axes) == 2 else [""]
        reach = sum(
            (n + 256) * step for n, step in zip(view.shape[2:], view.strides[2:], strict=True)
        )
        wide = ".to(tl.int64)" if reach > INT32_LIMIT else ""
        head = "key_head" if name.startswith(("key", "value")) else "head"
        base = linear({"batch": view.strides[0], head: view.strides[1]})
        inner = " + ".join(
            f"{axis}{wide}{lay}" + f" * {stride}" * (stride != 1)
            for axis, lay, stride in zip(axes, laid, view.strides[2:], strict=True)
        )
        return f"{name} + ({base}) + ({inner})", all_of(map(self.inside, axes, laid))

    def inside(self, axis: str, lay: str) -> str | None:
        is_ragged = axis in self.ends or self.sizes[axis] % self.tile[axis]
        return f"{axis}{lay} < {self.end(axis)}" if is_ragged else None

    def load(self, *variables: str) -> None:
        self.write(*(f"{name} = {load(*self.place(*_LOADED[name]))}" for name in variables))

    def store(self, name: str, value: str, *axes: str) -> None:
        address, mask = self.place(name, *axes)
        self.written.append(self.views[name].place)
        self.write(store(address, self.narrow(value) if len(axes) == 2 else value, mask))

    def narrow(self, value: str) -> str:
        dtype = self.dtype
        return value if dtype == FLOAT32 else f"({value}).to({type_name(dtype)})"

    def dot(self, *operands: str) -> str:
        return dot(*operands, tf32=self._tf32)

    def zeros(self, *axes: str) -> str:
        return f"tl.full({[self.tile[axis] for axis in axes]}, 0.0, tl.float32)"

    def scores(self) -> None:
        """Writes a tile of scores. The key kernel holds it transposed, to save other transposes."""
        flip = self.kind == "key"
        down, across = ["[:, None]", "[None, :]"][:: -1 if flip else 1]
        product = self.dot("k", "tl.trans(q)") if flip else self.dot("q", "tl.trans(k)")
        self.write(f"scores = {product} * {self.scale}")
        if "bias" in self.views:
            bias = load(*self.place("bias", "rows", "columns", flip=flip))
            self.write(f"scores += {bias}.to(tl.float32)")
        seen = [f"columns{across} <= rows{down}" if self.causal else None]
        seen += [self.inside("columns", across), self.inside("rows", down) if flip else None]
        if mask := all_of(seen):
            self.write(f"scores = tl.where({mask}, scores, {_MINUS_INFINITY})")
        if self.rate:
            row = f"((batch * {self.heads} + head) * {self.end('rows')} + rows)"
            row += f" * {self.end('columns')}"
            self.write(
                f"row_bits = stream + ({row}).to(tl.uint64) * {GAMMA}",
                f"bits = row_bits{down} + (columns.to(tl.uint64) * {GAMMA}){across}",
            )
            self.mix("bits")
            draw = f"(bits >> {64 - DRAW_BITS}).to(tl.int32)"
            self.write(f"kept = {draw} >= {least_kept_draw(self.rate)}")

    def dropped(self, value: str) -> str:
        factor = kept_factor(self.rate)
        return f"{value} * tl.where(kept, {factor!r}, 0.0)" if self.rate else value

    @contextlib.contextmanager
    def over_keys(self) -> Iterator[None]:
        """A loop over the keys that these rows see. Each turn starts with a tile of scores."""
        end = self.end("columns")
        if self.causal:
            end = f"tl.minimum(first + {self.tile['rows']}, {end})"
        with self.write.block(f"for start in range(0, {end}, {self.tile['columns']})"):
            self.span("columns", "start")
            self.load("k", "v")
            self.scores()
            yield

    def call(self, name: str, programs: int, work: Work) -> KernelCall:
        parameters = tuple((used, self.views[used].dtype) for used in self.used)
        code = Code(name, parameters, filled(self.write.text()), self.warps, self.stages)
        places = [self.views[used].place for used in self.used]
        return kernel_call(code, programs, places, self.written, work)


def _forward(kernel: _Kernel, work: Work) -> KernelCall:
    write, programs = kernel.write, kernel.begin("rows", kernel.heads, "head")
    kernel.load("q")
    write(
        f"peak = tl.full([{kernel.tile['rows']}], {_MINUS_INFINITY}, tl.float32)",
        f"total = {kernel.zeros('rows')}",
        f"result = {kernel.zeros('rows', 'e')}",
    )
    with kernel.over_keys():
        weights = kernel.narrow(kernel.dropped("weights"))
        write(
            "new_peak = nan_max(peak, tl.reduce(scores, 1, nan_max))",
            f"shift = tl.where(new_peak == {_MINUS_INFINITY}, 0.0, new_peak)",
            "weights = tl.exp(scores - shift[:, None])",
            "rescale = tl.exp(peak - shift)",
            "total = total * rescale + tl.reduce(weights, 1, plus)",
            f"result = {kernel.dot(weights, 'v', 'result * rescale[:, None]')}",
            "peak = new_peak",
        )
    write(
        "# A row that is wholly masked gives zeros.",
        "peak = tl.where(total == 0, 0.0, peak)",
        "total = tl.where(total == 0, 1.0, total)",
    )
    kernel.store("output", "result * (1.0 / total)[:, None]", "rows", "e")
    kernel.store("log_total", "peak + tl.log(total)", "rows")
    return kernel.call("attention", programs, work)


def _query_grad(kernel: _Kernel, work: Work) -> KernelCall:
    """Also stores each row's sum of grad * output, which `_key_grad` reads."""
    write, programs = kernel.write, kernel.begin("rows", kernel.heads, "head")
    kernel.load("q", "g", "o", "shift")
    write(
        "mean = tl.reduce(g.to(tl.float32) * o.to(tl.float32), 1, plus)",
        f"result = {kernel.zeros('rows', 'd')}",
    )
    kernel.store("expected", "mean", "rows")
    with kernel.over_keys():
        write(
            f"weight_grads = {kernel.dropped(kernel.dot('g', 'tl.trans(v)'))}",
            "score_grads = tl.exp(scores - shift[:, None]) * (weight_grads - mean[:, None])",
            f"result = {kernel.dot(kernel.narrow('score_grads'), 'k', 'result')}",
        )
    kernel.store("query_grad", f"result * {kernel.scale}", "rows", "d")
    return kernel.call("attention_query_grad", programs, work)


def _key_grad(kernel: _Kernel, work: Work) -> KernelCall:
    """One program sums over all query heads of its group, so nothing is added atomically."""
    write, step = kernel.write, kernel.tile["rows"]
    programs = kernel.begin("columns", kernel.heads // kernel.group, "key_head")
    kernel.load("k", "v")
    write(
        f"key_result = {kernel.zeros('columns', 'd')}",
        f"value_result = {kernel.zeros('columns', 'e')}",
    )
    lowest = f"first // {step} * {step}" if kernel.causal else "0"
    with write.block(f"for member in range({kernel.group})"):
        write(f"head = key_head * {kernel.group} + member")
        with write.block(f"for start in range({lowest}, {kernel.end('rows')}, {step})"):
            kernel.span("rows", "start")
            kernel.load("q", "g", "shift", "mean")
            kernel.scores()
            weights = kernel.narrow(kernel.dropped("weights"))
            write(
                "weights = tl.exp(scores - shift[None, :])",
                f"value_result = {kernel.dot(weights, 'g', 'value_result')}",
                f"weight_grads = {kernel.dropped(kernel.dot('v', 'tl.trans(g)'))}",
                "score_grads = weights * (weight_grads - mean[None, :])",
                f"key_result = {kernel.dot(kernel.narrow('score_grads'), 'q', 'key_result')}",
            )
    kernel.store("key_grad", f"key_result * {kernel.scale}", "columns", "d")
    kernel.store("value_grad", "value_result", "columns", "e")
    return kernel.call("attention_key_grad", programs, work)


def _bias_grad(kernel: _Kernel, work: Work) -> KernelCall:
    """A program owns a tile of the gradient, and loops along each axis that the bias lacks."""
    write, view, tile = kernel.write, kernel.views["bias_grad"], kernel.tile
    counts = {"batch": kernel.batches, "head": kernel.heads}
    counts |= {f"{x}_tile": ceil_div(kernel.sizes[x], tile[x]) for x in ("rows", "columns")}
    kept = {name: size > 1 for name, size in zip(counts, view.shape, strict=True)}
    owned = [counts[name] if kept[name] else 1 for name in counts]
    write(
        "program = tl.program_id(0).to(tl.int64)",
        *(f"{name} = tl.arange(0, {tile[name]})" for name in "de"),
        f"total = {kernel.zeros('rows', 'columns')}",
    )
    kernel.find_stream()
    summed = [1 if kept[name] else counts[name] for name in counts]

    def find_tile(turn: str) -> None:
        for number, name in enumerate(counts):
            counter, sizes = ("program", owned) if kept[name] else (turn, summed)
            place = f"{counter} // {math.prod(sizes[number + 1 :])} % {sizes[number]}"
            write(f"{name} = ({place}).to(tl.{'int32' if name.endswith('tile') else 'int64'})")
        for axis in "rows", "columns":
            kernel.span(axis, f"{axis}_tile * {tile[axis]}")

    with write.block(f"for turn in range({math.prod(summed)})"):
        write("wide_turn = tl.full([], 0, tl.int64) + turn")
        find_tile("wide_turn")
        write(f"key_head = head // {kernel.group}")
        kernel.load("q", "g", "o", "shift", "k", "v")
        kernel.scores()
        grads = "tl.exp(scores - shift[:, None]) * (weight_grads - mean[:, None])"
        if inside := all_of(
            [kernel.inside("rows", "[:, None]"), kernel.inside("columns", "[None, :]")]
        ):
            grads = f"tl.where({inside}, {grads}, 0.0)"
        write(
            "mean = tl.reduce(g.to(tl.float32) * o.to(tl.float32), 1, plus)",
            f"weight_grads = {kernel.dropped(kernel.dot('g', 'tl.trans(v)'))}",
            f"total += {grads}",
        )
    find_tile("(program * 0)")
    value, mask = "total", []
    for number, (axis, lay) in enumerate((("rows", "[:, None]"), ("columns", "[None, :]"))):
        if not kept[f"{axis}_tile"]:
            value = f"tl.reduce({value}, {number}, plus){'[:, None]' if number else '[None, :]'}"
            mask.append(f"{axis}{lay} == 0")
    address, inside = kernel.place("bias_grad", "rows", "columns")
    kernel.written.append(view.place)
    write(store(address, f"({value}).to({type_name(view.dtype)})", all_of([inside, *mask])))
    return kernel.call("attention_bias_grad", math.prod(owned), work)
