"""Forward plus backward under eager autograd: the bytes kept between them, and their time.

    python benchmarks/autograd.py [WORKLOAD ...] [--device cpu] [--no-peer]

Each side's loss and gradients are checked first, as in agreement.py. Then the sides take turns.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import wholestep as ws
from agreement import SLACK
from workloads import WORKLOADS, Workload

Loss = Callable[..., Tensor]
DEFAULT_WORKLOADS = ("train_mlp", "train_gpt2", "train_llama")
SECONDS_PER_TURN = 0.3


class Side:
    def __init__(self, workload: Workload, wrap: Callable[[Loss], Loss]) -> None:
        assert workload.loss is not None
        self.model, self.loss = workload.model, wrap(workload.loss)
        self.times: list[float] = []

    def step(self, batch: Sequence[Tensor]) -> Tensor:
        self.model.zero_grad()
        loss = self.loss(*batch)
        loss.backward()
        return loss.detach()

    def results(self, batch: Sequence[Tensor]) -> list[Tensor]:
        loss = self.step(batch)
        return [
            loss.double(),
            torch.cat([p.grad.flatten() for p in self.model.parameters()]).double(),
        ]

    def bytes_kept(self, batch: Sequence[Tensor]) -> int:
        """The memory that autograd holds for the backward pass, the model and the batch aside."""
        storages = {}

        def note(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            storages[storage.data_ptr()] = storage
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.loss(*batch)
        for tensor in (*self.model.parameters(), *self.model.buffers(), *batch):
            storages.pop(tensor.untyped_storage().data_ptr(), None)
        return sum(storage.nbytes() for storage in storages.values())

    def take_turn(self, batch: Sequence[Tensor]) -> None:
        """The first call is left out: the other side's threads still spin."""
        times, end = [], time.perf_counter() + SECONDS_PER_TURN
        while len(times) < 3 or time.perf_counter() < end:
            start = time.perf_counter()
            self.step(batch)
            times.append(time.perf_counter() - start)
        self.times.append(statistics.median(times[1:]))


def _require_agreement(name: str, sides: dict[str, Side], batch: Sequence[Tensor]) -> None:
    wide = Side(WORKLOADS[name](), lambda loss: loss)
    wide.model.double()
    exact = wide.results([x.double() if x.is_floating_point() else x for x in batch])
    errors = {
        label: [
            ((found - wanted).abs().max() / wanted.abs().max()).item()
            for found, wanted in zip(side.results(batch), exact, strict=True)
        ]
        for label, side in sides.items()
    }
    for label, found in errors.items():
        for what, error, eager in zip(("loss", "gradient"), found, errors["eager"], strict=True):
            if not error <= SLACK * (eager + torch.finfo(torch.float32).eps):
                raise SystemExit(f"{name}: the {what} of {label} is off by {error:.2g}")


def measure(name: str, device: str, with_peer: bool, rounds: int) -> None:
    wrappers: dict[str, Callable[[Loss], Loss]] = {
        "eager": lambda loss: loss,
        **({"torch.compile": torch.compile} if with_peer else {}),
        "disabled": ws.compile(
            device=ws.Autodiff(device, "disabled"), options=ws.Options(whole=True)
        ),
        "balanced": ws.compile(
            device=ws.Autodiff(device, "balanced"), options=ws.Options(whole=True)
        ),
    }
    sides = {label: Side(WORKLOADS[name](), wrap) for label, wrap in wrappers.items()}
    batch = WORKLOADS[name]().batch()
    _require_agreement(name, sides, batch)
    kept = {label: side.bytes_kept(batch) for label, side in sides.items()}
    for _ in range(rounds):
        for side in sides.values():
            side.take_turn(batch)
    for label, side in sides.items():
        pairs = zip(side.times, sides["disabled"].times, strict=True)
        ratios = [ours / theirs for ours, theirs in pairs]
        print(
            f"| {name} | {label} | {kept[label] / 1e6:.2f} | {kept[label] / kept['disabled']:.2f} "
            f"| {statistics.median(side.times) * 1e3:.2f} "
            f"| {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=DEFAULT_WORKLOADS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--no-peer", action="store_true", help="leave torch.compile out")
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    print("| workload | side | MB kept | over disabled | ms | over disabled (range) |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in given.workloads:
        measure(name, given.device, not given.no_peer, given.rounds)


if __name__ == "__main__":
    main()
