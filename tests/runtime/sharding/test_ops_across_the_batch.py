"""Ops that move data along the split axis, where the partitioner's padding must not show."""

import os

import pytest
import torch
import torch.nn.functional as F

import wholestep as ws

pytestmark = pytest.mark.skipif(
    not os.environ.get("WHOLESTEP_TEST_SHARDING"), reason="`make test-long` runs it"
)
FAMILIES = {
    "reductions": lambda x, i, w: [
        *((-x.abs()).amax(0), x.abs().amin(), x.prod(0), x.var(0, correction=0), x.log().sum(0)),
        *((-x.abs()).argmax(0), x.abs().argmin(), (x != 0).all(0), (x == 0).any(), x.softmax(0)),
        *(x.logsumexp(0), (1 / x).mean(), (-w.abs()).max(), (1 / w).norm(), i.sum(), i.min()),
    ],
    "scans_and_sorts": lambda x, i, w: [
        *(x.cumsum(0), x.cumprod(0), *x.cummax(0), *x.sort(0), *x.topk(1, 0), x.median()),
        *(x.flatten().argsort(), w.cumsum(0), w.sort(1).values, *x.abs().topk(2, 1, False)),
    ],
    "movement": lambda x, i, w: [
        *(x.flip(0), x.roll(1, 0), x[1:], x[::2], x[-1], torch.cat([x, x[:1], w]), x.repeat(2, 1)),
        *(
            x.reshape(5, -1),
            x.T.flatten(),
            F.pad(x, (1, 0, 2, 3), value=7),
            x.diff(dim=0),
            x.tril(),
        ),
        *(x.diagonal(), w.flip(0, 1), w.T.reshape(-1, 5), x.repeat_interleave(3, 0)),
        x.slice_scatter(-x[1::2], 0, 1, step=2),
        x.slice_scatter(w[:1], 0, len(x) - 1),
    ],
    "indexing": lambda x, i, w: [
        *(x[i], w[i % 6], x.gather(0, i[:, None].expand(-1, 5)), x.gather(1, i[:, None] % 5)),
        *(x.index_add(0, i, x), w.index_add(0, i % 6, x + 1), x.index_fill(0, i, 3)),
        *(w.scatter_reduce(0, i[:, None] % 6, x, kind) for kind in ("prod", "amax", "amin")),
        *(w.index_fill(0, i[:1] * 0 + 5, 9), x.scatter(1, i[:, None] % 5, 2.0), F.one_hot(i, 11)),
        torch.ones(11, 5).index_copy(0, torch.arange(len(x)) + 1, x),
    ],
    "products": lambda x, i, w: [
        *(x @ w.T, (1 / x).T @ x, x @ x.T, w @ x.T, (1 / w).T @ w, torch.cdist(x, w)),
        F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
        F.conv1d(x.T[None], w[:, :, None].expand(-1, -1, 3), padding=2, stride=2),
        F.conv_transpose1d(x[None], x[:, :, None], stride=2),
        F.avg_pool1d(x.T, 2, 1, 1),
        *(torch.fft.rfft(x, dim=0), torch.fft.fft(x), torch.linalg.inv(x.T @ x + torch.eye(5))),
    ],
    "fills": lambda x, i, w: [
        *(F.pad(x, (0, 0, 3, 1), value=fill) for fill in (0, 1, 2)),
        *(F.pad(w, (1, 1, 1, 1), value=fill) for fill in (3, 0, 4)),
        *(F.max_pool1d(x.T, 3, 1, 1), F.avg_pool1d(x.T, 3, 1, 1), x.logcumsumexp(0)),
    ],
    "control_flow": lambda x, i, w: [
        torch.cond(i.sum() > 0, lambda x: x.cumprod(0) + x.cummax(0)[0], lambda x: -x, (x,)),
        torch.cond(x.sum() > 0, lambda x: x.cumsum(0), lambda x: x.flip(0) * 2, (x,)),
        torch.cond(x.sum() < 0, lambda x: x.cumsum(0), lambda x: x.flip(0) * 2, (x,)),
    ],
}


@pytest.mark.parametrize(("shard", "size"), [*(("fsdp", x) for x in (2, 7, 8, 9)), ("data", 8)])
@pytest.mark.parametrize("family", FAMILIES)
def test_ops_match_eager(family, shard, size):
    weight = torch.randn(6, 5)

    def function(x, index):
        return FAMILIES[family](x, index, weight)

    x, index = torch.randn(size, 5), torch.randint(1, size, (size,))
    actual = ws.compile(function, device="xla:cpu", shard=shard)(x, index)
    pairs = enumerate(zip(actual, function(x, index), strict=True))
    assert [
        position
        for position, (ours, eager) in pairs
        if ours.shape != eager.shape or not torch.allclose(ours, eager, 1e-4, 1e-5, equal_nan=True)
    ] == []
