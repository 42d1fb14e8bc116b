"""Real architectures, small, with every axis of their input named."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import wholestep as ws
from support import assert_close

TEXT = {0: "batch", 1: "length"}
SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}


def assert_serves(function, make, dynamic, sizes):
    program = ws.compile(ws.trace(function, *make(*sizes[0]), dynamic=dynamic), "tch")
    for args in (make(*size) for size in sizes[1:]):
        assert_close(program(*args), function(*args), atol=1e-4, rtol=1e-4)
    return program


def with_gradients(model, loss):
    def step(*args):
        value = loss(*args)
        return value.detach(), torch.autograd.grad(value, list(model.parameters()))

    return step


def tokens(count, length):
    mask = torch.arange(length) < torch.randint(1, length + 1, (count, 1))
    return torch.randint(50, (count, length)), mask.long()


@torch.no_grad()
def test_bert_serves_any_batch_up_to_its_longest_sequence():
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(**SMALL, intermediate_size=8, max_position_embeddings=32)).eval()
    sizes = [(2, 5), (1, 1), (1, 32), (3, 1), (4, 4)]
    program = assert_serves(model, tokens, {0: TEXT, "attention_mask": TEXT}, sizes)
    with pytest.raises(ws.errors.GuardError, match=r"'length' is 33, but .* length <= 32"):
        program(*tokens(2, 33))


@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_a_language_model_and_its_gradients(family):
    import transformers

    options = {
        "num_key_value_heads": 2,
        "intermediate_size": 8,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    config = getattr(transformers, f"{family}Config")(**SMALL, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()

    def loss(ids, mask):
        logits = model(ids, attention_mask=mask, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten())

    sizes = [(2, 5), (1, 1), (1, 7), (4, 16)]
    assert_serves(with_gradients(model, loss), tokens, {0: TEXT, 1: TEXT}, sizes)


def test_a_residual_network_serves_any_image_size():
    import timm

    model = timm.create_model("resnet10t", channels=(4, 4, 4, 4), num_classes=3).eval()
    step = with_gradients(model, lambda x: model(x).square().mean())
    dynamic = {0: {0: "batch", 2: "height", 3: "width"}}
    sizes = [(1, 32, 32), (2, 33, 47), (1, 1, 1)]
    assert_serves(step, lambda n, h, w: [torch.randn(n, 3, h, w)], dynamic, sizes)


def test_a_skip_connection_needs_an_even_size():
    down, up = nn.Conv2d(2, 2, 3, 2, 1), nn.Conv2d(4, 2, 3, 1, 1)

    def network(x):
        return up(torch.cat([x, F.interpolate(down(x), scale_factor=2)], 1)).square().mean()

    step = with_gradients(nn.ModuleList([down, up]), network)
    dynamic = {0: {2: "side", 3: "side"}}
    program = assert_serves(step, lambda n: [torch.randn(1, 2, n, n)], dynamic, [[8], [2], [14]])
    with pytest.raises(ws.errors.GuardError, match="'side' is 7"):
        program(torch.randn(1, 2, 7, 7))


@pytest.mark.parametrize("training", [False, True])
def test_stock_transformer_layers(training):
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True).train(training)

    def make(count, length):
        return torch.randn(count, length, 8), tokens(count, length)[1] == 0

    def forward(x, padding):
        return layer(x, src_key_padding_mask=padding)[:, 0].square().mean()

    function = with_gradients(layer, forward) if training else torch.no_grad()(forward)
    assert_serves(function, make, {0: TEXT, 1: TEXT}, [(2, 5), (1, 1), (3, 4)])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"batch_first": True}),
        (nn.LSTM, {"proj_size": 2, "bias": False, "bidirectional": True}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_a_recurrent_layer_serves_any_batch(kind, options):
    layer, axis = kind(3, 4, **options), 0 if options.get("batch_first") else 1

    def loss(x):
        return sum(y.flatten().cumsum(0).sin().mean() for y in tree_leaves(layer(x)))

    def make(count):
        return [torch.randn(2, count, 3).movedim(1, axis).contiguous()]

    assert_serves(with_gradients(layer, loss), make, {0: {axis: "batch"}}, [[3], [1], [5]])
