"""What capture must do for GPU tensors, and attention with dropout as one op."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import wholestep as ws
from support import assert_close


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_the_fused_recurrent_cells_of_a_gpu_match_those_of_a_cpu(kind, bias):
    cell = (torch.nn.GRUCell if kind == "gru" else torch.nn.LSTMCell)(4, 3, bias)
    fused = getattr(torch.ops.aten, f"_thnn_fused_{kind}_cell")

    def on_a_gpu(x, state):
        hidden, carried = (state, state) if kind == "gru" else state
        gates = x @ cell.weight_ih.T, hidden @ cell.weight_hh.T
        *results, _ = fused(*gates, carried, cell.bias_ih, cell.bias_hh)
        return results[0] if kind == "gru" else tuple(results)

    def two_steps(advance, x):
        state = advance(x, advance(x, x[:, 1:] if kind == "gru" else (x[:, 1:], x[:, :3])))
        loss = sum(part.sin().sum() for part in state)
        return loss.detach(), torch.autograd.grad(loss, list(cell.parameters()))

    x = torch.randn(2, 4)
    compiled = ws.compile(lambda x: two_steps(on_a_gpu, x), device="ndarray")
    assert_close(compiled(x), two_steps(cell, x))


def dropping(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, dropout_p=0.25, is_causal=True)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("order", [1, 2])
def test_attention_drops_the_same_weights_in_every_derivative(order, recompute):
    def derivatives(attend, *inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        output = attend(*inputs)
        grads = torch.autograd.grad(output.sin().sum(), inputs, create_graph=order == 2)
        if order == 2:
            grads = torch.autograd.grad(sum(x.square().sum() for x in grads), inputs)
        return output.detach(), grads

    def attend(*inputs):
        return (
            checkpoint(dropping, *inputs, use_reentrant=False) if recompute else dropping(*inputs)
        )

    # With the identity as the values, the output is the dropped weights themselves.
    inputs = *torch.randn(2, 2, 3, 8, 8), torch.eye(8).repeat(2, 3, 1, 1)
    compiled = ws.compile(lambda *inputs: derivatives(attend, *inputs), device="ndarray")
    weights, grads = compiled(*inputs)
    assert "dropout_attention" in ws.explain(compiled).ir
    assert 0.6 < (weights != 0).sum() / (2 * 3 * 36) < 0.9

    def reference(query, key, value):
        scores = (query @ key.mT / 8**0.5).masked_fill(torch.ones(8, 8).triu(1).bool(), -torch.inf)
        return (scores.softmax(-1) * (weights != 0) / 0.75) @ value

    assert_close((weights, grads), derivatives(reference, *inputs), atol=1e-4, rtol=1e-4)
