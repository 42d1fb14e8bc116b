"""Runs one padded graph at several sizes, on arguments and outputs that end at the real size."""

import numpy as np

from kernel_support import MACHINES, Program, assert_agree, whole_numbers
from wholestep.ir import ops
from wholestep.ir.graph import Graph, Input, Role
from wholestep.ir.interpreter import run_graph
from wholestep.ir.passes import bind_dims
from wholestep.ir.passes.checks import ALL_PASSED, gate_on_checks
from wholestep.ir.sizes import named_dim
from wholestep.ir.types import FLOAT32, INT64, TensorType
from wholestep.lowering.cpu.passes.attention import is_claimed
from wholestep.lowering.ranges.ops import output_shapes
from wholestep.lowering.ranges.padding import pad_graph
from wholestep.runtime.arrays import new_tensor, to_array
from wholestep.runtime.devices import Device

B, N, M = named_dim("b", 3), named_dim("n", 13), named_dim("m", 17)


def graph_of(function, *shapes):
    inputs = [ops.placeholder(FLOAT32, shape) for shape in shapes]
    entries = [Input(x, Role.ARGUMENT, f"x{number}") for number, x in enumerate(inputs)]
    return Graph(entries, list(function(*inputs)))


def attention_and_gradients(grad, *operands, seed=None, rate=0, **settings):
    """The output, the log-sum-exp and the three gradients. A `rate` of dropout needs a `seed`."""
    op, first = ("dropout_attention", [seed]) if rate else ("attention", [])
    settings |= {"stream": 3, "rate": rate} if rate else {}
    forward = ops.results(ops.apply(op, *first, *operands, **settings))
    backward = ops.apply(f"{op}_grad", *first, grad, *forward, *operands, **settings)
    return [*forward, *ops.results(backward)]


def attention_graph(causal, keys, bias, rate=0):
    """Attention with grouped keys, and its gradient."""

    def both(grad, *operands):
        settings = {"causal": causal, "scale": 0.1, "rate": rate, "seed": ops.constant(-77, INT64)}
        output, _, *grads = attention_and_gradients(grad, *operands, **settings)
        return output, *grads

    shapes = (B, 4, N, 8), (B, 4, N, 12), (B, 2, keys, 12), (B, 2, keys, 8), *[bias] * bool(bias)
    return graph_of(both, *shapes)


class RangeProgram:
    """On "cpu" each buffer lies against an unreadable page. "ndarray" pads with NaN."""

    def __init__(self, graph, ranges, device="cpu", machine=MACHINES[0]):
        self._has_status, self._device = bool(graph.checks), device
        claims = is_claimed if device in ("cpu", "ndarray") else Device(device).backend.claims
        self.padded = pad_graph(graph, ranges, claims)
        self.graph = gate_on_checks(self.padded.graph) if graph.checks else self.padded.graph
        if device == "cpu":
            self.program = Program(self.graph, machine)
        elif device != "ndarray":
            self.executable = Device(device).backend.compile(self.graph)

    def run(self, sizes, *data, at_end=True):
        """The outputs, then the updates, from an array for each input of the original graph."""
        graph = self.graph
        extra = zip(graph.inputs[len(data) :], self.padded.numbers_at(sizes), strict=True)
        data = [*data, *(np.array(number, entry.value.dtype) for entry, number in extra)]
        by_role = {
            role: [x for x, entry in zip(data, graph.inputs, strict=True) if entry.role is role]
            for role in Role
        }
        numbers, shapes_at = [x.item() for x in by_role[Role.NUMBER]], output_shapes(graph)
        shapes = shapes_at(numbers) if shapes_at else [x.shape for x in graph.outputs]
        if self._device == "cpu":
            types = [TensorType(x.dtype, s) for x, s in zip(graph.outputs, shapes, strict=True)]
            results = self.program.run(*data, at_end=at_end, output_types=types)
        elif self._device == "ndarray":
            pairs = zip(data, graph.inputs, strict=True)
            results = run_graph(graph, *(np.resize(x, entry.value.shape) for x, entry in pairs))
            results[: len(shapes)] = map(np.resize, results, shapes)
        else:
            arguments, state = ([*map(new_tensor, by_role[x])] for x in (Role.ARGUMENT, Role.STATE))
            outputs = self.executable.bind(state, [None] * len(state)).run(arguments, numbers)
            results = [*map(to_array, [*outputs, *(state[n] for n in graph.updated_positions())])]
        if self._has_status:
            assert results.pop(len(shapes) - 1) == ALL_PASSED
        return results

    def check(self, graph, ranges, tolerance=0, count=5):
        """Compares with the interpreter on `graph`, at both ends of the ranges and between."""
        random = np.random.default_rng(0)
        for turn in range(count):
            sizes = {
                name: ends[turn] if turn < 2 else int(random.integers(ends[0], ends[1] + 1))
                for name, ends in ranges.items()
            }
            exact = bind_dims(graph, sizes)
            data = [whole_numbers(random, x.value.type, 2) for x in exact.inputs]
            found = self.run(sizes, *data, at_end=turn % 2 == 0)
            assert_agree(found, run_graph(exact, *data), tolerance)

    def run_case(self, case, sizes, arguments, at_end=True):
        """The tensors that a traced function returns, if it returns new ones and has no effects."""
        inputs = [x for x in case.program.tensors if x.in_graph]
        data = [to_array(x.origin.fetch(arguments)) for x in inputs]
        outputs = [*map(new_tensor, self.run(sizes, *data, at_end=at_end))]
        found = []
        for recipe in case.program.at(sizes).recipes:
            base = outputs[recipe.base]
            found.append(base if recipe.view is None else base.as_strided(*recipe.view))
        return found
