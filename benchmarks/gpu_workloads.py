"""The nine workloads at two other sizes: small enough for Triton's interpreter, and for a GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads import Workload, burgers_loss, inference, training

_BUILDERS: dict[str, Callable[[bool], Workload]] = {}


def _sized(builder: Callable[[bool], Workload]) -> Callable[[bool], Workload]:
    _BUILDERS[builder.__name__] = builder
    return builder


def build(name: str, small: bool, place: str = "cpu", bfloat16: bool = False) -> Workload:
    """Two calls give identical twins. bfloat16 is autocast in training, and a cast otherwise."""
    torch.manual_seed(0)
    built = _BUILDERS[name](small)
    model, trains = built.model.to(place), built.optimizer is not None
    dtype = torch.bfloat16 if bfloat16 and not trains else torch.float32

    def batch() -> tuple[Tensor, ...]:
        return tuple(x.to(place, dtype if x.is_floating_point() else None) for x in built.batch())

    if not trains:
        return inference(model.to(dtype), built.step, batch)

    def loss(*arguments: Tensor) -> Tensor:
        with torch.autocast(place, torch.bfloat16) if bfloat16 else contextlib.nullcontext():
            return built.loss(*arguments)

    clip = 1.0 if name in ("train_gpt2", "train_llama") else None
    return training(model, loss, built.optimizer, batch, clip)


def _classifier(model: nn.Module, optimizer: torch.optim.Optimizer, *shape: int) -> Workload:
    def batch() -> tuple[Tensor, Tensor]:
        return torch.randn(shape), torch.randint(10, shape[:1])

    return training(model, lambda x, y: F.cross_entropy(model(x), y), optimizer, batch)


def _language_model(model: nn.Module, *shape: int) -> Workload:
    return training(
        model,
        lambda ids: model(input_ids=ids, labels=ids, use_cache=False).loss,
        torch.optim.AdamW(model.parameters(), 3e-4),
        lambda: (torch.randint(model.config.vocab_size, shape),),
    )


@_sized
def train_mlp(small: bool) -> Workload:
    rows, inputs, width = (8, 20, 24) if small else (8192, 784, 2048)
    layers = nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, width), nn.GELU()
    model = nn.Sequential(*layers, nn.Linear(width, 10))
    return _classifier(model, torch.optim.AdamW(model.parameters(), 1e-3), rows, inputs)


@_sized
def train_pinn(small: bool) -> Workload:
    count, width, depth = (12, 8, 1) if small else (65536, 128, 3)
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())]
    model = nn.Sequential(nn.Linear(2, width), nn.Tanh(), *hidden, nn.Linear(width, 1))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    return training(model, burgers_loss(model), optimizer, lambda: (torch.rand(count, 2),))


class _Recurrent(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.cell, self.head = nn.GRUCell(inputs, width), nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        state = x.new_zeros(x.shape[0], self.cell.hidden_size)
        for frame in x.unbind(1):
            state = self.cell(frame, state)
        return self.head(state)


@_sized
def train_gru(small: bool) -> Workload:
    rows, frames, inputs, width = (4, 4, 6, 8) if small else (256, 32, 256, 512)
    model = _Recurrent(inputs, width)
    return _classifier(model, torch.optim.Adam(model.parameters(), 1e-3), rows, frames, inputs)


@_sized
def train_gpt2(small: bool) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    words, length, width, layers, heads = (50, 12, 16, 2, 2) if small else (50304, 1024, 768, 6, 12)
    config = GPT2Config(
        vocab_size=words, n_positions=length, n_embd=width, n_layer=layers, n_head=heads,
        attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    return _language_model(GPT2LMHeadModel(config), 2 if small else 4, length)


@_sized
def train_llama(small: bool) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    words, length, width, layers, heads = (
        (50, 12, 16, 2, 4) if small else (32000, 1024, 1024, 4, 16)
    )
    config = LlamaConfig(
        vocab_size=words, hidden_size=width, intermediate_size=width * 11 // 4,
        num_hidden_layers=layers, num_attention_heads=heads, num_key_value_heads=heads // 2,
        max_position_embeddings=length,
    )  # fmt: skip
    return _language_model(LlamaForCausalLM(config), 2 if small else 4, length)


def _resnet18(small: bool, **options: object) -> nn.Module:
    import timm

    narrow = {"channels": (4, 4, 8, 8), "stem_type": "deep", "stem_width": 2} if small else {}
    return timm.create_model("resnet18", zero_init_last=False, **narrow, **options)


@_sized
def train_resnet18(small: bool) -> Workload:
    model, (rows, edge) = _resnet18(small, num_classes=10), (4, 40) if small else (64, 224)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)
    return _classifier(model, optimizer, rows, 3, edge, edge)


@_sized
def infer_minilm(small: bool) -> Workload:
    from transformers import BertConfig, BertModel

    rows, length, width, layers, heads = (2, 12, 16, 2, 2) if small else (64, 256, 384, 6, 12)
    config = BertConfig(
        hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers,
        num_attention_heads=heads,
    )  # fmt: skip
    model = BertModel(config)

    def batch() -> tuple[Tensor, Tensor]:
        mask = torch.arange(length) < torch.randint(length // 4, length, (rows, 1))
        return torch.randint(config.vocab_size, (rows, length)), mask.long()

    def forward(ids: Tensor, mask: Tensor) -> Tensor:
        return model(input_ids=ids, attention_mask=mask).last_hidden_state

    return inference(model, forward, batch)


@_sized
def infer_resnet18(small: bool) -> Workload:
    model, shape = _resnet18(small), (1, 3, 40, 40) if small else (64, 3, 224, 224)
    return inference(model, lambda x: model(x), lambda: (torch.randn(shape),))


@_sized
def infer_vit(small: bool) -> Workload:
    import timm

    narrow = {"img_size": 48, "embed_dim": 24, "num_heads": 3, "depth": 2} if small else {}
    model = timm.create_model("vit_base_patch16_224", **narrow)
    shape = (2, 3, 48, 48) if small else (32, 3, 224, 224)
    return inference(model, lambda x: model(x), lambda: (torch.randn(shape),))
