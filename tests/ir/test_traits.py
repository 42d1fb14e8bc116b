"""Each op's declared traits against what its NumPy definition does."""

import itertools

import numpy as np
import pytest

from ir_support import graph_of
from wholestep.errors import InvalidGraphError
from wholestep.ir import ops, patterns, registry, traits
from wholestep.ir.interpreter import kernel_for
from wholestep.ir.passes import bind_dims
from wholestep.ir.registry import OPS, define
from wholestep.ir.sizes import named_dim
from wholestep.ir.types import BOOL, COMPLEX128, FLOAT32, FLOAT64, INT64
from wholestep.ir.value import apply

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
OWN = {name for name, op in OPS.items() if op.infer.__module__.startswith(ops.__name__)}
"""The ops of the IR itself. Back ends define more when they are imported."""
X, ROW = ops.placeholder(FLOAT64, (4, 6)), ops.placeholder(FLOAT64, (1, 6))
INDEX = ops.constant([3, 0, 0, 2], INT64)
EXAMPLES = [
    ops.reshape(X, (3, 8)),
    ops.transpose(X, (1, 0)),
    ops.broadcast(ROW, (4, 6)),
    ops.narrow(X, 1, 1, 2, 3),
    ops.reverse(X, [1]),
    ops.update_slice(X, ROW, [(2, 1, 1), (0, 6, 1)]),
    ops.concat([X, ROW], 0),
    ops.pad(X, [(1, 0, 0), (0, 2, 1)], ops.placeholder(FLOAT64)),
    ops.gather(X, [INDEX], [1]),
    ops.scatter(X, X, [INDEX], [0], "add"),
    ops.reduce_sum(X, [0]),
    ops.scan("sum", X, 0),
    ops.matmul(X, X, transpose_b=True),
    ops.softmax(X, 1),
    -X,
]


def evaluate(node, *arrays):
    return np.asarray(kernel_for(node)(*arrays))


def operands_of(node):
    """Arrays in which no two elements, nor any sums or products of them, are equal."""
    random = np.random.default_rng(0)
    return [
        x.attrs["data"] if x.op == "constant" else random.uniform(1, 2, x.shape)
        for x in node.operands
    ]


def test_every_movement_has_an_example():
    assert {node.op for node in EXAMPLES} >= (traits.MOVEMENT | traits.KEEPS_AXES) & OWN
    assert traits.VIEW <= traits.MOVEMENT


@pytest.mark.parametrize("node", EXAMPLES, ids=lambda node: node.op)
def test_an_op_is_a_movement_if_it_only_copies_and_a_view_if_strides_express_it(node):
    arrays = operands_of(node)
    result = evaluate(node, *arrays)
    copies = np.isin(result, np.concatenate([x.ravel() for x in arrays])).all()
    assert (node.op in traits.MOVEMENT) == copies

    is_strided = copies and np.isin(result, arrays[0]).all()
    if is_strided:
        addresses = (result[..., None] == arrays[0].ravel()).argmax(-1)
        steps = (np.diff(addresses, axis=axis) for axis in range(result.ndim))
        is_strided = all(len(np.unique(step)) == 1 for step in steps)
    assert (node.op in traits.VIEW) == is_strided


@pytest.mark.parametrize(
    "node", [x for x in EXAMPLES if x.op in traits.KEEPS_AXES], ids=lambda node: node.op
)
def test_an_op_that_keeps_axes_keeps_rows_and_columns_together(node):
    arrays = operands_of(node)
    new = np.argwhere(np.isin(result := evaluate(node, *arrays), arrays[0]))
    old = np.array([np.argwhere(arrays[0] == result[tuple(place)])[0] for place in new])
    for axis in range(node.ndim):
        moves = set(zip(old[:, axis], new[:, axis], strict=True))
        assert len(moves) == len(set(old[:, axis])) == len(set(new[:, axis]))


def elementwise_nodes(op):
    """The op on vectors of each element type that it takes."""
    evaluator = OPS[op].evaluate
    count = getattr(evaluator, "nin", 2 if op in ("div", "complex") else 1)
    for dtype in (FLOAT64, INT64, COMPLEX128):
        x = ops.placeholder(dtype, (64,))
        operands = [ops.placeholder(BOOL, (64,)), x, x] if op == "select" else [x] * count
        attrs = {"dtype": FLOAT64} if op.endswith("cast") else {}
        try:
            yield apply(op, *operands, **attrs)
        except InvalidGraphError:
            continue


def small_numbers(node):
    random = np.random.default_rng(0)
    return [random.integers(0, 5, 64).astype(x.dtype) for x in node.operands]


@pytest.mark.parametrize("op", sorted(traits.ELEMENTWISE & OWN))
def test_an_elementwise_op_treats_each_element_alone_and_commutes_if_it_says_so(op):
    nodes = list(elementwise_nodes(op))
    assert nodes and OPS[op].elementwise
    commutes = len(nodes[0].operands) == 2
    for node in nodes:
        arrays = small_numbers(node)
        result = evaluate(node, *arrays)
        alone = [evaluate(node, *(x[i : i + 1] for x in arrays))[0] for i in range(node.size)]
        np.testing.assert_allclose(result.astype(complex), np.array(alone, complex), rtol=1e-12)
        commutes = commutes and np.array_equal(result, evaluate(node, *arrays[::-1]), True)
    assert (op in traits.COMMUTATIVE) == commutes


@pytest.mark.parametrize("op", sorted(traits.ELEMENTWISE & OWN - {"select", "bitcast"}))
def test_an_op_is_discontinuous_if_a_rounding_error_can_make_it_jump(op):
    jumps = False
    for node in (x for x in elementwise_nodes(op) if x.operands[0].dtype == FLOAT64):
        points = np.array(list(itertools.product([1.5, 2, 2.5, 3], repeat=len(node.operands)))).T
        exact = evaluate(node, *points).astype(complex)
        for error in (-1e-12, 1e-12):
            jumps |= (abs(evaluate(node, points[0] + error, *points[1:]) - exact) > 1e-6).any()
    assert (op in traits.DISCONTINUOUS) == jumps


def test_the_traits_that_refine_elementwise_imply_it():
    assert traits.CHEAP | traits.COMMUTATIVE | traits.DISCONTINUOUS <= traits.ELEMENTWISE


def test_a_literal_is_evaluated_from_no_operands():
    literals = [INDEX, ops.iota(4)]
    assert {node.op for node in literals} == traits.LITERAL
    assert all(evaluate(node).shape == (4,) for node in literals)
    assert all(patterns.is_literal(ops.broadcast(ops.constant(1), (n,))) for n in (1, 2))
    assert not any(map(patterns.is_literal, (X, -INDEX, ops.broadcast(ROW, (2, 6)))))


def test_no_deferred_op_outlives_binding():
    length = named_dim("length")
    graph = graph_of(lambda x: x * ops.constant(length, FLOAT32), (length,))
    assert {node.op for node in graph.nodes} & traits.DEFERRED
    assert not {node.op for node in bind_dims(graph, {"length": 3}).nodes} & traits.DEFERRED
    assert all(OPS[op].expand for op in traits.DEFERRED)


def test_a_plugin_declares_an_elementwise_op_by_keyword(monkeypatch):
    monkeypatch.setattr(registry, "OPS", {})
    monkeypatch.setattr(registry, "ELEMENTWISE", set())
    define("twice", lambda x: x, lambda x: 2 * x, elementwise=True)
    define("shuffle", lambda x: x, np.random.permutation)
    assert [op.elementwise for op in registry.OPS.values()] == [True, False]
