"""Workloads of other kinds and sizes, which show whether the gains on the reference ones carry."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import workloads
from workloads import Workload, classifier, inference, training

OTHER_WORKLOADS: dict[str, Callable[[], Workload]] = {}


def workload(build: Callable[[], Workload]) -> Callable[[], Workload]:
    def seeded() -> Workload:
        torch.manual_seed(0)
        return build()

    OTHER_WORKLOADS[build.__name__] = seeded
    return seeded


@workload
def train_efficientnet() -> Workload:
    """Depthwise convolutions. In MobileNetV2, ReLU6 amplifies rounding past any useful check."""
    import timm

    model = timm.create_model("efficientnet_b0", num_classes=10)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, weight_decay=1e-5)
    return replace(classifier(model, optimizer, (16, 3, 64, 64)), checked_calls=4)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...], classes: int) -> None:
        super().__init__()
        rising = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.down = nn.ModuleList(map(self.block, (3, *widths), widths))
        self.widen = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, stride=2) for a, b in rising)
        self.up = nn.ModuleList(self.block(2 * b, b) for _, b in rising)
        self.head = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def block(before: int, after: int) -> nn.Module:
        return nn.Sequential(
            *(nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(8, after), nn.SiLU()),
            *(nn.Conv2d(after, after, 3, padding=1), nn.GroupNorm(8, after), nn.SiLU()),
        )

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for widen, block in zip(self.widen, self.up, strict=True):
            x = block(torch.cat([skips.pop(), widen(x)], 1))
        return self.head(x)


@workload
def train_unet() -> Workload:
    model = UNet((16, 32, 64, 128), classes=4)
    segmenter = training(
        model,
        lambda x, y: F.cross_entropy(model(x), y),
        torch.optim.Adam(model.parameters(), 1e-3),
        lambda: (torch.randn(4, 3, 64, 64), torch.randint(4, (4, 64, 64))),
    )
    return replace(segmenter, checked_calls=10)


@workload
def decode_llama() -> Workload:
    """One token a call, with a static cache of 128 positions that starts again when it is full."""
    from transformers import StaticCache

    model = workloads.train_llama().model
    config, positions = model.config, 128
    cache = StaticCache(config=config, max_cache_len=positions)
    cache.early_initialization(1, config.num_key_value_heads, config.head_dim, model.dtype, "cpu")

    def next_logits(token: Tensor) -> Tensor:
        logits = model(token, past_key_values=cache).logits
        for layer in cache.layers:
            layer.cumulative_length.remainder_(positions)
        return logits

    decoder = inference(model, next_logits, lambda: (torch.randint(config.vocab_size, (1, 1)),))
    caches = [x for layer in cache.layers for x in (layer.keys, layer.values)]
    return replace(decoder, caches=caches, checked_calls=positions + 8)


@workload
def train_llama_10x() -> Workload:
    """train_llama at ten times the tokens."""
    llama = workloads.train_llama()
    return replace(llama, batch=lambda: (torch.randint(4096, (40, 128)),), checked_calls=4)


ALL_WORKLOADS = workloads.WORKLOADS | OTHER_WORKLOADS
