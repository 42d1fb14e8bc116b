import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from gradient_cases import assert_cases_match_eager
from torch import nn
from torch.utils._pytree import tree_leaves

import wholestep as ws
from support import assert_close, assert_matches_eager, compile_whole

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LOOSE = {"rtol": 1e-4, "atol": 2e-5}


def assert_trains_like_eager(module, *args, device, pick=tree_leaves, **kwargs):
    def step(module, *args):
        results = [y for y in pick(module(*args, **kwargs)) if y is not None]
        sum(y.sin().sum() for y in results).backward()
        return [y.detach() for y in results]

    twin = copy.deepcopy(module)
    assert_close(
        ws.compile(partial(step, module), device=device)(*args), step(twin, *args), **LOOSE
    )
    assert_close(*([p.grad for p in m.parameters()] for m in (module, twin)), **LOOSE)


@pytest.mark.parametrize(
    "make",
    [
        partial(nn.LSTM, num_layers=2, bidirectional=True, batch_first=True),
        partial(nn.LSTM, bias=False),
        partial(nn.LSTM, proj_size=2),
        partial(nn.GRU, bidirectional=True),
        partial(nn.RNN, num_layers=2, nonlinearity="relu"),
    ],
)
def test_recurrent_layers_train_like_eager(make, lowered_device):
    assert_trains_like_eager(make(4, 5), torch.randn(3, 2, 4), device=lowered_device)


@pytest.mark.parametrize("pick", [lambda r: r[:1], lambda r: r[1][:1], lambda r: r[1][1:]])
def test_lstm_gradients_flow_from_any_one_result(pick):
    assert_trains_like_eager(nn.LSTM(4, 5), torch.randn(3, 2, 4), device="ndarray", pick=pick)


def test_lstm_gives_gradients_for_its_input_and_first_state():
    lstm = nn.LSTM(4, 5, bidirectional=True)
    tensors = torch.randn(3, 2, 4), torch.randn(2, 2, 5), torch.randn(2, 2, 5)
    assert_cases_match_eager([(lambda x, *state: lstm(x, state), *tensors)], "ndarray", **LOOSE)


def test_lstm_runs_without_gradients():
    assert_matches_eager(torch.no_grad()(nn.LSTM(4, 5)), torch.randn(3, 2, 4), device="ndarray")


def test_a_packed_sequence_is_refused_with_a_remedy():
    pack = compile_whole(nn.utils.rnn.pack_padded_sequence, device="ndarray")
    with pytest.raises(ws.errors.DataDependentShapeError, match="padded batch"):
        pack(torch.ones(3, 2, 4), torch.tensor([3, 2]))


def padding_mask():
    return torch.arange(5) >= torch.tensor([[5], [3]])


def test_transformer_trains_like_eager(lowered_device):
    assert_trains_like_eager(
        nn.Transformer(8, 2, 1, 1, 16, dropout=0, batch_first=True),
        torch.randn(2, 5, 8),
        torch.randn(2, 4, 8),
        tgt_mask=nn.Transformer.generate_square_subsequent_mask(4),
        tgt_is_causal=True,
        src_key_padding_mask=padding_mask(),
        device=lowered_device,
    )


MASKS = [
    (None, None),
    (None, padding_mask()),
    (None, padding_mask().flip(1)),
    (torch.ones(5, 5).triu(1).bool(), padding_mask()),
]


@pytest.mark.parametrize(("mask", "padding"), MASKS)
@pytest.mark.parametrize("norm_first", [False, True])
def test_encoder_inference_matches_eager_at_padded_places_too(mask, padding, norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8)).eval()
    run = torch.no_grad()(partial(encoder, is_causal=False))
    assert_matches_eager(run, torch.randn(2, 5, 8), mask, padding, device="ndarray", **LOOSE)


@pytest.mark.parametrize(("mask", "padding"), MASKS)
def test_attention_module_inference(mask, padding):
    attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()

    @torch.no_grad()
    def run(x, mask, padding):
        options = [{}, {"need_weights": False}, {"average_attn_weights": False}]
        return [attention(x, x, x, padding, attn_mask=mask, **chosen) for chosen in options]

    assert_matches_eager(run, torch.randn(2, 5, 8), mask, padding, device="ndarray")


def test_every_form_of_scaled_dot_product_attention(lowered_device):
    attend = F.scaled_dot_product_attention
    query, key, value = torch.randn(2, 4, 3, 8), torch.randn(2, 4, 5, 8), torch.randn(2, 4, 5, 8)
    allowed = torch.rand(3, 5) > 0.3
    allowed[1] = False
    bias = torch.randn(2, 1, 3, 5).masked_fill(~allowed, -math.inf)
    cases = [
        (attend, query, key, value, allowed),
        (attend, query, key, value, bias),
        (partial(attend, attn_mask=bias, scale=0.7), query, key, value),
        (partial(attend, is_causal=True, enable_gqa=True), query, key[:, :2], value[:, :2]),
        (attend, query[0], key[0], value[0, ..., :6], allowed),
        (partial(attend, dropout_p=1.0), query, key, value),
    ]
    assert_cases_match_eager(cases, lowered_device)
