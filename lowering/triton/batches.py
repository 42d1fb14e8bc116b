"""One launch for many loop kernels that differ only in their sizes and their buffers.

That is an optimizer's update of all parameters, or their norms. Each program looks up which of the
kernels it belongs to, and reads that one's sizes and pointers from a row of a table.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Hashable, Sequence

import numpy as np

from ...ir.types import INT32, INT64, Array, DType
from ..fusion.expr import Store, expressions
from ..fusion.kernels import Kernel, Loops, Place, Space, Step, Work
from . import loops, scalars
from .code import Code, Writer
from .expressions import HOLE, filled
from .program import ALIGNMENT, KernelCall, Table, kernel_call

_POINTER = re.compile(r"\bp(\d+)\b")


def used_parameters(body: str) -> list[int]:
    return sorted(set(map(int, _POINTER.findall(body))))


def updates_in_place(steps: Sequence[Step], stores: Sequence[Store]) -> bool:
    """Whether any of the steps, which all run such `stores`, writes where it also loads."""
    read = {x.attr.buffer for x in expressions(stores) if x.op == "load"}
    return any({step.places[n] for n in read}.intersection(step.written) for step in steps)


def kernel_name(ops: Sequence[str]) -> str:
    """The name is safe in source code: `ops` are names of IR ops, and never a user's text."""
    return "_".join(["fused", *ops[:3]])


def _total(parts: Sequence[Work]) -> Work:
    return Work(
        tuple(dict.fromkeys(op for x in parts for op in x.ops)),
        tuple(dict.fromkeys(source for x in parts for source in x.sources)),
        sum(x.flops for x in parts),
        sum(x.bytes_moved for x in parts),
        tuple(node for x in parts for node in x.nodes),
    )


class Batcher:
    def __init__(self) -> None:
        self._known: dict[Loops, tuple[loops.Nest, Hashable]] = {}

    def _describe(self, kernel: Loops) -> tuple[loops.Nest, Hashable]:
        if kernel not in self._known:
            nest = loops.nest_of(kernel)
            sample = loops.Tiling((2,) * len(nest.axes), (True,) * len(nest.axes))
            shape = HOLE.sub("", loops.body(nest, sample))
            self._known[kernel] = nest, (nest.form, kernel.parameters, shape)
        return self._known[kernel]

    def key(self, kernel: Kernel) -> Hashable:
        """Equal for the kernels that can share a launch."""
        return self._describe(kernel)[1] if isinstance(kernel, Loops) else None

    def call(self, steps: Sequence[Step], constants: list[Array]) -> KernelCall:
        """One launch for independent steps with equal keys. It may append to `constants`."""
        nests = [self._describe(x.kernel)[0] for x in steps if isinstance(x.kernel, Loops)]
        parameters = steps[0].kernel.parameters
        tiling = loops.choose_tiling(nests, updates_in_place(steps, nests[0].stores))
        bodies = {id(x): loops.body(x, tiling) for x in {id(x): x for x in nests}.values()}
        counts = [loops.program_count(nest, tiling) for nest in nests]
        rows = _Rows(counts, nests[0].wide)
        text = bodies[id(nests[0])]
        if len(steps) > 1:
            found = [map(int, HOLE.findall(bodies[id(nest)])) for nest in nests]
            columns = zip(*found, strict=True)
            text = HOLE.sub(lambda _: rows.number(next(columns)), text)
        arguments: dict[tuple[str, DType], Place | Table] = {}
        for number in used_parameters(text):
            places, name = [step.places[number] for step in steps], f"p{number}"
            if len(set(places)) == 1:
                arguments[name, parameters[number].dtype] = places[0]
            else:
                rows.pointer(name, parameters[number].dtype, places)
        start = "    program = tl.program_id(0)\n"
        if len(steps) > 1:
            start = rows.text()
            arguments["owners", INT32] = Place(Space.CONSTANT, len(constants))
            arguments["table", INT64] = rows.table()
            constants.append(np.repeat(np.arange(len(steps), dtype=INT32), counts))
        work = _total([step.work for step in steps])
        code = Code(kernel_name(work.ops), tuple(arguments), start + filled(text), tiling.warps)
        written = [place for step in steps for place in step.written]
        return kernel_call(code, sum(counts), list(arguments.values()), written, work)


class _Rows:
    """The table, and the lines that read one row of it."""

    def __init__(self, counts: Sequence[int], wide: bool) -> None:
        self._columns: list[Sequence[int | Place]] = [[0, *itertools.accumulate(counts[:-1])]]
        self._names: dict[tuple[int, ...], str] = {}
        self._narrow = "" if wide else ".to(tl.int32)"
        self._write = Writer()

    def _column(self, name: str, column: Sequence[int | Place], cast: str, multiple: int) -> None:
        text = f"tl.load(row + {len(self._columns)}){cast}"
        self._write(
            f"{name} = tl.multiple_of({text}, {multiple})" if multiple > 1 else f"{name} = {text}"
        )
        self._columns.append(column)

    def number(self, column: tuple[int, ...]) -> str:
        if len(set(column)) == 1:
            return str(column[0])
        if column not in self._names:
            self._names[column] = f"n{len(self._names)}"
            self._column(self._names[column], column, self._narrow, math.gcd(16, *column))
        return self._names[column]

    def pointer(self, name: str, dtype: DType, places: Sequence[Place]) -> None:
        cast = f".to(tl.pointer_type({scalars.stored_type_name(dtype)}))"
        self._column(name, places, cast, math.gcd(ALIGNMENT, *(place.offset for place in places)))

    def text(self) -> str:
        write = Writer()
        write(
            f"row = table + tl.load(owners + tl.program_id(0)) * {len(self._columns)}",
            "program = tl.program_id(0) - tl.load(row).to(tl.int32)",
        )
        return write.text() + self._write.text()

    def table(self) -> Table:
        return Table([entry for row in zip(*self._columns, strict=True) for entry in row])
