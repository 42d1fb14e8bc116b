"""Verification between passes, with passes that are broken on purpose."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import wholestep as ws
from ir_support import graph_of
from wholestep.errors import InvalidGraphError
from wholestep.ir import ops, verifier
from wholestep.ir.graph import Graph, Input, Role
from wholestep.ir.passes import after_pass, run_passes, simplify
from wholestep.ir.passes.rewrite import Rules, rewrite
from wholestep.ir.passes.substitute import substitute
from wholestep.ir.sizes import named_dim
from wholestep.ir.sizes.expressions import assuming
from wholestep.ir.sizes.facts import Facts
from wholestep.ir.types import FLOAT32, FLOAT64
from wholestep.lowering.xla import products

X, WEIGHT, MEAN = (ops.placeholder(FLOAT32, (3,)) for _ in range(3))
INPUTS = [
    Input(X, Role.ARGUMENT, "x"),
    Input(WEIGHT, Role.STATE, "w"),
    Input(MEAN, Role.STATE, "m"),
]
STEP = Graph(INPUTS, [ops.exp(X) + WEIGHT], {MEAN: -X})


def widen_exp(graph):
    """Changes a value's type under its users."""
    exps = [node for node in graph.nodes if node.op == "exp"]
    return substitute(graph, {x: ops.exp(ops.cast(x.operands[0], FLOAT64)) for x in exps})


@pytest.mark.parametrize(
    ("broken", "problem"),
    [
        (widen_exp, "add: the operands differ in type"),
        (lambda g: replace(g, outputs=[-ops.placeholder(FLOAT32, (3,))]), "neg: .* not defined"),
        (lambda g: replace(g, inputs=g.inputs[::-1]), "the inputs have changed"),
        (lambda g: replace(g, outputs=[]), "the outputs have changed"),
        (lambda g: replace(g, outputs=[ops.reduce_sum(X)]), "the outputs have changed"),
        (lambda g: replace(g, updates={**g.updates, WEIGHT: X}), "more state is updated"),
        (lambda g: replace(g, updates={}), "an update is lost"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_the_error_names_the_pass_that_broke_the_graph(broken, problem):
    passes = {"first": simplify, "culprit": broken, "last": simplify}
    with pytest.raises(InvalidGraphError, match=f"^after the pass 'culprit': {problem}"):
        run_passes(STEP, passes)


def test_a_pass_may_drop_an_update_that_changes_nothing():
    assert not simplify(replace(STEP, updates={WEIGHT: WEIGHT * 1})).updates


def test_a_graph_inside_an_op_is_verified():
    good = graph_of(lambda x: ops.exp(x) + x, (3,))
    outer = graph_of(lambda x: ops.cond(ops.constant(True), [x], good, widen_exp(good)), (3,))
    with pytest.raises(InvalidGraphError, match="'inline': cond: add: the operands differ"):
        after_pass("inline", outer)


def test_named_sizes_are_verified_and_the_capture_assumes_nothing_more(monkeypatch):
    rows, length = named_dim("rows", 5), named_dim("length", 5)
    monkeypatch.setattr(assuming, "facts", Facts())
    # Valid only if the two sizes are equal, and at least 3.
    graph = graph_of(lambda x, y: ops.narrow(ops.exp(x) + y, 0, 1, 2), (rows, 2), (rows, 2))
    other = graph_of(lambda x, y: ops.matmul(x, y), (2, rows), (length, 2))
    assert len(assuming.facts.constraints) == 2
    for facts in (None, Facts()):
        monkeypatch.setattr(assuming, "facts", facts)
        assert after_pass("named", graph) is graph and after_pass("named", other) is other
        assert assuming.facts is facts
    assert not facts.constraints
    with pytest.raises(InvalidGraphError, match="'named': add: the operands differ"):
        after_pass("named", widen_exp(graph))


def test_a_broken_rule_of_a_back_end_is_blamed_when_a_step_is_compiled(monkeypatch):
    rules = Rules()
    rules("exp")(lambda node: ops.reduce_sum(node.operands[0]))
    monkeypatch.setattr(products, "rules", rules)
    with pytest.raises(InvalidGraphError, match="after the pass 'orient products'"):
        ws.compile(lambda x: x.exp() + x, device="xla:cpu")(torch.ones(3))


def test_nothing_is_verified_when_the_switch_is_off(monkeypatch):
    monkeypatch.setattr(verifier, "ENABLED", False)
    monkeypatch.setattr(verifier, "verify", pytest.fail)
    run_passes(STEP, {"culprit": widen_exp, "last": lambda graph: rewrite(graph, Rules())})


def test_the_switch_is_off_by_default_and_on_in_the_processes_that_tests_start():
    command = [sys.executable, "-c", "import wholestep.ir.verifier as v; print(v.ENABLED)"]
    plain = {name: value for name, value in os.environ.items() if name != "WHOLESTEP_VERIFY"}
    assert subprocess.check_output(command, text=True) == "True\n"
    assert subprocess.check_output(command, text=True, env=plain) == "False\n"
