"""`wholestep demo`: one training step, run eagerly and compiled, on twin language models."""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from ..entry_points import compile
from ..report import explain

CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 32, 48, 4, 3, 8
# The two runs alternate after this many steps, so that a busy machine slows both alike.
_STEPS_PER_TURN = 25
_CHART_ROWS, _CHART_COLUMNS = 12, 60


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary))

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.blocks(self.characters(ids) + self.positions))


@dataclass
class Run:
    step: Callable[[Tensor], float]
    scheduler: torch.optim.lr_scheduler.LRScheduler
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    def train_on(self, windows: Tensor) -> None:
        start = time.perf_counter()
        self.losses.append(self.step(windows))
        self.seconds.append(time.perf_counter() - start)
        self.scheduler.step()


def _training_run(model: nn.Module, steps: int) -> Run:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def step(windows: Tensor) -> float:
        optimizer.zero_grad()
        logits = model(windows[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return Run(step, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps))


def _chart(eager: Sequence[float], compiled: Sequence[float]) -> str:
    columns = min(_CHART_COLUMNS, len(eager))
    edges = [len(eager) * column // columns for column in range(columns + 1)]
    curves = [
        [statistics.fmean(losses[edges[i] : edges[i + 1]]) for i in range(columns)]
        for losses in (eager, compiled)
    ]
    high = max(map(max, curves))
    per_row = (high - min(map(min, curves))) / (_CHART_ROWS - 1) or 1
    grid = [[" "] * columns for _ in range(_CHART_ROWS)]
    for column, losses in enumerate(zip(*curves, strict=True)):
        eager_row, compiled_row = (round((high - loss) / per_row) for loss in losses)
        grid[eager_row][column] = "e"
        grid[compiled_row][column] = "*" if compiled_row == eager_row else "c"
    rows = [
        f"{high - row * per_row:6.2f} |{''.join(line)}".rstrip() for row, line in enumerate(grid)
    ]
    return "\n".join(["  loss   e eager, c compiled, * both", *rows, f"       +{'-' * columns}"])


def _table(eager: Sequence[float], compiled: Sequence[float]) -> str:
    shown = sorted({round(i * (len(eager) - 1) / 6) for i in range(7)})
    rows = [f"{step + 1:6} {eager[step]:9.4f} {compiled[step]:9.4f}" for step in shown]
    return "\n".join(["  step     eager  compiled", *rows])


def demo(arguments: argparse.Namespace) -> None:
    steps = arguments.steps
    text = " ".join(" ".join(topics.values()).split())
    alphabet = {character: index for index, character in enumerate(sorted(set(text)))}
    windows = torch.tensor([alphabet[character] for character in text]).unfold(0, CONTEXT + 1, 1)
    torch.manual_seed(0)
    model = LanguageModel(len(alphabet))
    eager, compiled = _training_run(copy.deepcopy(model), steps), _training_run(model, steps)
    compiled.step = compile(compiled.step, device=arguments.device)
    print(
        f"Training a {LAYERS}-layer transformer ({sum(p.numel() for p in model.parameters()):,} "
        f"parameters) on Python's language reference ({len(text):,} characters).",
        flush=True,
    )

    batches = torch.randint(len(windows), (steps, BATCH))
    with tqdm(total=2 * steps, unit="step") as progress:
        for turn in batches.split(_STEPS_PER_TURN):
            for name, run in (("eager", eager), ("compiled", compiled)):
                for starts in turn:
                    compiling = run is compiled and not run.losses
                    progress.set_description("compiling" if compiling else name, refresh=compiling)
                    run.train_on(windows[starts])
                    progress.update()

    eager_ms, compiled_ms = (statistics.median(run.seconds[1:]) * 1e3 for run in (eager, compiled))
    print(f"\n{_chart(eager.losses, compiled.losses)}\n\n{_table(eager.losses, compiled.losses)}\n")
    print(f"eager:    {eager_ms:.2f} ms a step")
    print(
        f"compiled: {compiled_ms:.2f} ms a step on '{explain(compiled.step).device}', after "
        f"{compiled.seconds[0]:.1f} s for the first"
    )
    print(f"speed-up: {eager_ms / compiled_ms:.2f}x")
