"""Runs a plan on NumPy, and refuses what would be a race or a stray access in generated code."""

import collections
import functools
import itertools

import numpy as np

from kernel_support import assert_agree
from wholestep.ir.graph import Role
from wholestep.ir.interpreter import kernel_for, run_graph
from wholestep.ir.registry import OPS
from wholestep.ir.types import UINT8
from wholestep.lowering.cpu.pipeline import plan_for_cpu, prepare
from wholestep.lowering.fusion.expr import expressions, walk
from wholestep.lowering.fusion.index import Axis, Digit
from wholestep.lowering.fusion.kernels import HostCall, Library, Product, Space
from wholestep.lowering.fusion.verifier import verify_plan

_UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_UFUNCS |= {"add": np.add, "mul": np.multiply}
_NOBODY, _ANYBODY = -1, -2


def index_at(index, known):
    """`known` has arrays for the axes, and for the values of picks."""
    total = np.int64(index.constant)
    for atom, factor in index.terms:
        if isinstance(atom, Axis):
            value = known[atom]
        elif isinstance(atom, Digit):
            base = index_at(atom.base, known)
            assert np.all(base >= 0), f"{atom} divides a negative number"
            value = base // atom.unit % atom.size
        else:
            value = np.clip(known[atom.value], 0, atom.size - 1)
        total = total + value * factor
    return total


def grid(axes):
    return dict(zip(axes, np.indices([axis.size for axis in axes], sparse=True), strict=True))


def checked_plan(sketch, outputs, updates=None, tolerance=0):
    """The CPU's plan, once it has given the interpreter's results."""
    graph = sketch.graph(outputs, updates)
    plan = plan_for_cpu(prepare(graph))
    assert_agree(run_plan(plan, graph, *sketch.data), run_graph(graph, *sketch.data), tolerance)
    return plan


def run_plan(plan, graph, *data):
    """The outputs, then the updates."""
    verify_plan(plan, graph, alignment=1)
    given = dict(zip((entry.value for entry in graph.inputs), data, strict=True))
    arrays = {Space(role.value): [given[x] for x in graph.inputs_of(role)] for role in Role}
    arrays[Space.CONSTANT] = plan.constants
    memory = {
        (space, number): np.frombuffer(array.tobytes(), UINT8).copy()
        for space, own in arrays.items()
        for number, array in enumerate(own)
    }
    memory[Space.SCRATCH, 0] = np.full(plan.scratch_bytes, 0xFF, UINT8)
    ends = [((Space.OUTPUT, number), x) for number, x in enumerate(graph.outputs)]
    memory |= {key: np.full(x.type.nbytes, 0xFF, UINT8) for key, x in ends}
    ends += [((Space.STATE, graph.inputs_of(Role.STATE).index(x)), x) for x in graph.updates]
    for step in plan.steps:
        with np.errstate(all="ignore"):
            _Launch(step, memory).run()
    return [memory[key].view(x.dtype).reshape(x.shape) for key, x in ends]


class _Launch:
    """Notes which position of the loops touches each byte. One that is written has only one."""

    def __init__(self, step, memory):
        self._kernel, self._places, self._memory = step.kernel, step.places, memory
        self._reads = collections.defaultdict(list)
        self._writers = {x[:2]: np.full(memory[x[:2]].size, _NOBODY) for x in step.places}

    def _bytes(self, buffer, offsets):
        place, width = self._places[buffer], self._kernel.parameters[buffer].dtype.itemsize
        addresses = place.offset + np.asarray(offsets)[..., None] * width + np.arange(width)
        inside = (addresses >= 0) & (addresses < self._memory[place[:2]].size)
        assert inside.all(), f"an access outside {place}"
        return place[:2], addresses

    def _read(self, buffer, offsets, who=_ANYBODY):
        key, addresses = self._bytes(buffer, offsets)
        self._reads[key].append((addresses, np.asarray(who)[..., None]))
        return self._memory[key][addresses].view(self._kernel.parameters[buffer].dtype)[..., 0]

    def _write(self, buffer, offsets, values, who=0):
        key, addresses = self._bytes(buffer, offsets)
        assert self._kernel.parameters[buffer].written
        assert values.dtype == self._kernel.parameters[buffer].dtype
        is_first = (self._writers[key][addresses] == _NOBODY).all()
        assert is_first and np.unique(offsets).size == offsets.size, "a byte is written twice"
        self._writers[key][addresses] = np.asarray(who)[..., None]
        self._memory[key][addresses] = (
            np.broadcast_to(values, offsets.shape)[..., None].copy().view(UINT8)
        )

    def run(self):
        if isinstance(self._kernel, Library | HostCall):
            self._call()
        else:
            self._loop()
        for key, reads in self._reads.items():
            for addresses, who in reads:
                writers = self._writers[key][addresses]
                assert ((writers == _NOBODY) | (writers == who)).all(), f"a race in {key}"

    def _call(self):
        def offsets(view):
            steps = zip(np.indices(view.shape), view.strides, strict=True)
            return sum((i * stride for i, stride in steps), np.full(view.shape, view.offset))

        kernel = self._kernel
        operands = [self._read(x.buffer, offsets(x)) for x in kernel.operands]
        if isinstance(kernel, HostCall):
            results = run_graph(kernel.graph, *operands)
        else:
            results = kernel_for(kernel.node)(*operands)
            results = results if kernel.node.parts else [results]
        for view, array in zip(kernel.results, results, strict=True):
            self._write(view.buffer, offsets(view), np.asarray(array))

    def _loop(self):
        kernel, is_product = self._kernel, isinstance(self._kernel, Product)
        outer = (kernel.batch, kernel.rows, kernel.columns) if is_product else kernel.outer
        self._inner = () if is_product else kernel.inner
        self._axes, self._known = (*outer, *self._inner), grid((*outer, *self._inner))
        for x in expressions(kernel.stores):
            self._known[x] = np.asarray(self._compute(x, self._known))
        for buffer, offset, value, combine, _ in kernel.stores:
            who = self._positions(offset.axes())
            offsets = np.broadcast_to(index_at(offset, self._known), who.shape)
            values = np.broadcast_to(self._known[value], who.shape)
            if combine is None:
                self._write(buffer, offsets, values, who)
                continue
            touched, which = np.unique(offsets, return_inverse=True)
            totals = self._read(buffer, touched, 0)
            if combine == "set":
                totals[which] = values
            else:
                _UFUNCS[combine].at(totals, which, values)
            self._write(buffer, touched, totals)

    def _positions(self, varying):
        """A number for each position. What no inner axis moves is touched once for each row."""
        has_inner = any(axis in varying for axis in self._inner)
        numbers = np.zeros((), np.int64)
        for axis in self._axes:
            numbers = numbers * axis.size + self._known[axis] * (
                axis not in self._inner or has_inner
            )
        count = len(self._axes) - len(self._inner) * (not has_inner)
        return numbers[(*[slice(None)] * count, *[slice(1)] * (len(self._axes) - count))]

    def _holds(self, bound):
        position = index_at(bound.position, self._known)
        return (position >= 0) & (position < bound.size)

    def _compute(self, x, known):
        if x.op == "literal":
            return x.number
        if x.op in ("index", "within"):
            return index_at(x.attr, known) if x.op == "index" else self._holds(x.attr)
        if x.op == "load":
            mask = functools.reduce(np.logical_and, map(self._holds, x.attr.guards), True)
            offsets, who, mask = np.broadcast_arrays(
                index_at(x.attr.offset, known), self._positions(x.axes), mask
            )
            loaded = np.full(mask.shape, 77).astype(x.dtype)
            loaded[mask] = self._read(x.attr.buffer, offsets[mask], who[mask])
            return loaded
        if x.op == "product":
            return self._product()
        args = [known[arg] for arg in x.args]
        if x.op == "reduce":
            terms = np.broadcast_to(args[0], [axis.size for axis in self._axes])
            axes = tuple(range(-len(self._inner), 0))
            return _UFUNCS[x.attr].reduce(terms, axes, x.dtype, keepdims=True)
        if x.op == "fma":
            return args[0] * args[1] + args[2]
        attrs = {"dtype": x.dtype} if x.op in ("cast", "bitcast") else {}
        return OPS[x.op].evaluate(*args, **attrs)

    def _product(self):
        kernel = self._kernel
        steps = np.array(list(itertools.product(*map(range, kernel.depth))))
        known = {axis: np.asarray(self._known[axis])[..., None] for axis in self._axes}
        known |= dict(zip(kernel.depth_axes, steps.T, strict=True))
        for x in walk(kernel.elements):
            if x.op == "load":
                known[x] = self._read(x.attr.buffer, index_at(x.attr.offset, known))
            else:
                known[x] = self._compute(x, known)
        left, right = (known[x] for x in kernel.elements)
        return (left * right * np.ones(len(steps), left.dtype)).sum(-1, left.dtype)
