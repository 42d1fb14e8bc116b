import numpy as np
import pytest

from ir_support import graph_of
from wholestep.errors import IndexOutOfRangeError, InvalidGraphError
from wholestep.ir import ops
from wholestep.ir.fingerprint import fingerprint
from wholestep.ir.graph import Check, Graph, Input, Role
from wholestep.ir.interpreter import run_graph
from wholestep.ir.passes import bind_dims, simplify
from wholestep.ir.sizes import named_dim
from wholestep.ir.source import Source, built_at
from wholestep.ir.types import FLOAT32, FLOAT64, INT64, TensorType
from wholestep.ir.value import Value, apply
from wholestep.ir.verifier import verify


def test_a_graph_prints_as_a_program_with_source_lines():
    weight, rate = ops.placeholder(FLOAT32, (2, 3)), ops.placeholder(FLOAT64)
    with built_at(Source("/somewhere/train.py", 7)):
        total = ops.reduce_sum(weight * 2, [1])
    decayed = weight * ops.cast(rate, FLOAT32)
    inputs = [Input(weight, Role.STATE, "weight"), Input(rate, Role.NUMBER, "lr")]
    lines = [
        " ".join(x.split()) for x in str(Graph(inputs, [total], {weight: decayed})).splitlines()
    ]
    assert lines == [
        "graph(",
        "state %weight: f32[2,3]",
        "number %lr: f64[]",
        "):",
        "%0: f32[2,3] = mul(%weight, 2.0) # train.py:7",
        "%1: f32[2] = reduce(%0, kind=sum, axes=(1,))",
        "%2: f32[] = cast(%lr)",
        "%3: f32[2,3] = broadcast(%2)",
        "%4: f32[2,3] = mul(%weight, %3)",
        "update %weight <- %4",
        "return %1",
    ]


def test_an_op_refuses_operands_that_need_a_cast_or_a_broadcast():
    x = ops.placeholder(FLOAT32, (2,))
    for other in (ops.placeholder(FLOAT64, (2,)), ops.placeholder(FLOAT32, ())):
        with pytest.raises(InvalidGraphError, match=r"add\(f32\[2\], .*differ in type"):
            apply("add", x, other)


X = ops.placeholder(FLOAT32, (2,))
ARGUMENT, STATE = [Input(X, Role.ARGUMENT, "x")], [Input(X, Role.STATE, "x")]


@pytest.mark.parametrize(
    ("graph", "problem"),
    [
        (Graph([], [-X]), "not defined before its use"),
        (Graph([], [X]), "does not declare"),
        (Graph(ARGUMENT * 2, [X]), "declared twice"),
        (Graph([Input(-X, Role.ARGUMENT, "y")], []), "computed value"),
        (Graph([Input(X, Role.NUMBER, "x")], []), "is not f64"),
        (Graph(ARGUMENT, [Value("neg", (X,), {}, TensorType(INT64, (2,)))]), "is declared as"),
        (Graph(ARGUMENT, [Value("twist", (X,), {}, X.type)]), "no such op"),
        (Graph(ARGUMENT, [apply("moments", X, axes=(0,))]), "all results of moments"),
        (Graph(ARGUMENT, [], {X: -X}), "only a state input"),
        (Graph(STATE, [], {X: ops.reduce_sum(X)}), "is updated with"),
        (Graph(ARGUMENT, [], {}, [Check(X > 0, "")]), "needs a bool"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_the_verifier_names_the_broken_rule(graph, problem):
    with pytest.raises(InvalidGraphError, match=problem):
        verify(graph)


def test_a_failed_check_raises_in_the_interpreter():
    index = ops.placeholder(INT64, (2,))
    check = Check(ops.in_range(index, 0, 3), "too far", about_index=True)
    graph = Graph([Input(index, Role.ARGUMENT, "index")], [index + 1], {}, [check])
    assert run_graph(graph, np.array([0, 2]))[0].tolist() == [1, 3]
    with pytest.raises(IndexOutOfRangeError, match="too far"):
        run_graph(graph, np.array([0, 3]))


def test_fingerprints_follow_structure_and_tell_the_two_zeros_apart():
    prints = [fingerprint(graph_of(lambda x, c=c: x / c, (2,))) for c in (0.0, 0.0, -0.0)]
    assert prints[0] == prints[1] != prints[2]


def test_one_graph_with_named_dimensions_binds_to_any_sizes():
    batch, length = named_dim("batch"), named_dim("length")

    def build(x, weight):
        rows = ops.reshape(x, (batch * length, 4))
        return ops.softmax(ops.matmul(rows, weight) + 1, 1)

    graph = simplify(graph_of(build, (batch, length, 4), (4, 2)))
    verify(graph)
    assert "f32[batch*length,2]" in str(graph)
    for sizes in ({"batch": 1, "length": 3}, {"batch": 5, "length": 2}):
        bound = bind_dims(graph, sizes)
        verify(bound)
        (result,) = run_graph(bound, np.ones((*sizes.values(), 4), "f"), np.ones((4, 2), "f"))
        assert result.tolist() == [[0.5, 0.5]] * (sizes["batch"] * sizes["length"])
    with pytest.raises(InvalidGraphError, match="'length'"):
        bind_dims(graph, {"batch": 1})


def test_a_call_orders_inputs_by_role_and_updates_by_state_position():
    rate, first, x, second = (ops.placeholder(FLOAT64) for _ in range(4))
    roles = {rate: Role.NUMBER, first: Role.STATE, x: Role.ARGUMENT, second: Role.STATE}
    inputs = [Input(value, role, "x") for value, role in roles.items()]
    graph = Graph(inputs, [], {second: x, first: rate})
    assert graph.call_inputs() == [x, first, second, rate]
    assert graph.updated_positions() == [1, 0]
