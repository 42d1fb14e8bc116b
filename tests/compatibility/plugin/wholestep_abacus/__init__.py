"""A third party's back end, written against the manual of release 0.1.0.

It stands for plugins that exist, so it never follows a change in wholestep. It has its own kernel
for each primitive that a small classifier needs, and borrows none.
"""

import operator

import torch

from wholestep.errors import UnsupportedOpError
from wholestep.ir.graph import Role
from wholestep.ir.passes import after_pass, expand_composites
from wholestep.ir.passes.rewrite import Rules, rewrite
from wholestep.runtime.backend import Backend, BoundExecutable, Executable, Launch

events = []
"""What wholestep has asked of the back end."""


def _dtype(dtype):
    return getattr(torch, dtype.name)


def _dot(a, b, *, contract, batch):
    left, right = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for left_axes, right_axes in (contract, batch):
        for left_axis, right_axis in zip(left_axes, right_axes, strict=True):
            right[right_axis] = left_axis
    free = [axis for axis in (*left, *right) if (axis in left) != (axis in right)]
    return torch.einsum(a, left, b, right, [*batch[0], *free])


def _gather(x, *indices, axes):
    x = x.movedim(axes, tuple(range(len(axes))))
    return x[tuple(index.clamp(0, x.shape[axis] - 1) for axis, index in enumerate(indices))]


_SAME_NAME = "abs exp log sqrt rsqrt sin cos tanh add sub mul div pow maximum minimum eq ne lt le"
REDUCTIONS = {"sum": torch.sum, "max": torch.amax, "all": torch.all, "any": torch.any}
KERNELS = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "select": torch.where,
    "dot": _dot,
    "gather": _gather,
    "in_range": lambda index, *, low, high: ((low <= index) & (index < high)).all(),
    "constant": lambda *, data: torch.tensor(data),
    "iota": lambda *, shape: torch.arange(shape[0]),
    "cast": lambda x, *, dtype: x.to(_dtype(dtype)),
    "reshape": lambda x, *, shape: x.reshape(shape),
    "broadcast": lambda x, *, shape: x.expand(shape),
    "transpose": lambda x, *, order: x.permute(order),
    "reduce": lambda x, *, kind, axes: REDUCTIONS[kind](x, axes),
}
rules = Rules()


@rules("neg")
def _multiply_by_minus_one(node):
    """There is no kernel for `neg`, so nothing trains unless this rule is applied."""
    return node.operands[0] * -1


class Abacus(Backend):
    def compile(self, graph):
        events.append("compile")
        return Program(graph)

    def code_version(self):
        return "abacus 1.0"

    def deserialize(self, graph, code):
        events.append("deserialize")
        program = Program(graph)
        assert program.serialize() == code
        return program


class Program(Executable):
    def __init__(self, graph):
        assert not graph.checks
        self.graph = after_pass("abacus rules", rewrite(expand_composites(graph), rules))
        for node in self.graph.nodes:
            if node.op not in KERNELS:
                raise UnsupportedOpError(f"the abacus has no {node.op} {node.attrs}", node.source)
        self.launches = [
            Launch(node.op, (node.op,), (node.source,) if node.source else (), node.size, 0)
            for node in self.graph.nodes
        ]

    def bind(self, state, orders):
        return BoundProgram(self.graph, state, orders)

    def listing(self):
        return "\n".join(f"abacus.{node.op} {node.shape}" for node in self.graph.nodes)

    def serialize(self):
        return self.listing().encode()


class BoundProgram(BoundExecutable):
    def __init__(self, graph, state, orders):
        self.graph = graph
        # `.data`, since version counters are for the caller to move.
        views = (
            x.data.permute(order) if order else x.data
            for x, order in zip(state, orders, strict=True)
        )
        self.state = dict(zip(graph.inputs_of(Role.STATE), views, strict=True))

    @torch.no_grad()
    def run(self, arguments, numbers):
        events.append("run")
        graph = self.graph
        values = self.state | dict(zip(graph.inputs_of(Role.ARGUMENT), arguments, strict=True))
        for value, number in zip(graph.inputs_of(Role.NUMBER), numbers, strict=True):
            values[value] = torch.tensor(number, dtype=_dtype(value.dtype))
        for node in graph.nodes:
            values[node] = KERNELS[node.op](*(values[x] for x in node.operands), **node.attrs)
            assert (values[node].dtype, values[node].shape) == (_dtype(node.dtype), node.shape)

        def copy(value):
            return values[value].clone(memory_format=torch.contiguous_format)

        # A result may be a view of state, so all are copied before any is stored.
        outputs = [copy(x) for x in graph.outputs]
        for state, new in [(state, copy(new)) for state, new in graph.updates.items()]:
            self.state[state].copy_(new)
        return outputs


def create(name):
    return Abacus()
