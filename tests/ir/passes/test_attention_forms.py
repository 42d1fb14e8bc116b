"""Which spelled-out masks become the causal flag."""

import numpy as np
import pytest

from ir_support import checked, graph_of
from wholestep.ir import ops
from wholestep.ir.passes import attention_forms
from wholestep.ir.types import FLOAT32

LENGTH = 5


def mask(diagonal=0):
    return ops.constant(np.where(np.tri(LENGTH, k=diagonal), 0, -np.inf), FLOAT32)


def becomes_a_flag(bias_from):
    def attend(query, scores):
        return ops.attention(query, query, query, bias_from(scores), causal=False, scale=0.5)

    graph = graph_of(attend, (1, 2, LENGTH, 4), (LENGTH, LENGTH))
    simplified = checked(attention_forms.simplify_attention, graph)
    (node,) = (x for x in simplified.nodes if x.op == "attention")
    assert len(node.operands) == (3 if node.attrs["causal"] else 4)
    return node.attrs["causal"]


def test_a_mask_that_is_computed_from_constants_becomes_the_flag():
    assert becomes_a_flag(lambda _: mask() * 2)


@pytest.mark.parametrize(
    "bias_from",
    [lambda _: mask(diagonal=1), lambda scores: scores, lambda scores: mask() + scores],
    ids=["not causal", "an input", "computed from an input"],
)
def test_any_other_bias_stays(bias_from):
    assert not becomes_a_flag(bias_from)


def test_a_mask_that_is_too_large_to_evaluate_stays(monkeypatch):
    monkeypatch.setattr(attention_forms, "_MAX_EVALUATED", LENGTH * LENGTH - 1)
    assert not becomes_a_flag(lambda _: mask())
