"""Captures PyTorch's OpInfo samples with a named dimension, and runs them at other sizes.

python tests/capture/dynamic/opinfo_sizes.py [--gradients] [--samples N] [--device NAME] [NAME...]
"""

import argparse
import collections
import concurrent.futures
import multiprocessing
import pathlib
import sys
import warnings

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import wholestep as ws

sys.path.insert(0, str(pathlib.Path(__file__).parents[2] / "conformance"))
import opinfo_entries

STATUSES = ("untested", "carried", "per shape", "limited", "fixed", "WRONG")
"""From best to worst. `limited` serves some of the other sizes that eager takes, `fixed` none.
`per shape` serves them all, with no code that takes sizes at run time."""


class Resizable:
    """A sample in which every axis of one size, and every int that equals it, is the dimension."""

    def __init__(self, entry, sample, gradients, turn):
        self.entry, self.gradients = entry, gradients
        self.leaves, self.structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = [x for x in self.leaves if isinstance(x, torch.Tensor)]
        sizes = [size for x in self.tensors[:1] for size in x.shape if size > 1]
        self.size = sizes[turn % len(sizes)] if sizes else None
        self.axes = [[i for i, n in enumerate(x.shape) if n == self.size] for x in self.tensors]
        self.elements = sum(x.numel() for x in self.tensors)

    def at(self, size):
        def resized(x, axes):
            for axis in axes:
                x = x.index_select(axis, torch.arange(size) % self.size)
            return x + torch.rand_like(x) / 64 if x.is_floating_point() and axes else x

        return [resized(x.detach(), axes) for x, axes in zip(self.tensors, self.axes, strict=True)]

    def __call__(self, *tensors):
        size = tensors[0].shape[self.axes[0][0]]
        pairs = zip(tensors, self.tensors, strict=True)
        inputs = [x.clone().requires_grad_(given.requires_grad) for x, given in pairs]
        rest = iter(inputs)
        leaves = [
            next(rest) if isinstance(x, torch.Tensor) else size if self._is_size(x) else x
            for x in self.leaves
        ]
        first, args, kwargs = tree_unflatten(leaves, self.structure)
        results = tree_leaves(self.entry.op(first, *args, **kwargs))
        if not self.gradients:
            return results
        results = [y for y in results if getattr(y, "requires_grad", False)]
        tangents = [torch.arange(y.numel()).cos().view(y.shape).to(y.dtype) for y in results]
        wanted = [x for x in inputs if x.requires_grad]
        return torch.autograd.grad(results, wanted, tangents, allow_unused=True)

    def _is_size(self, leaf):
        return type(leaf) is int and leaf == self.size > 3  # A smaller one is likely an axis.


def outcome(function, tensors):
    torch.manual_seed(0)
    try:
        return function(*tensors)
    except Exception as error:
        return error


def agree(ours, theirs):
    if isinstance(ours, Exception) or isinstance(theirs, Exception):
        return isinstance(ours, Exception) and isinstance(theirs, Exception)
    try:
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3, equal_nan=True)
    except (AssertionError, TypeError):
        return False
    return True


def judge_sample(sample, device):
    def static(*tensors):
        return ws.compile(ws.trace(sample, *tensors), device)(*tensors)

    example = sample.at(sample.size)
    if isinstance(outcome(sample, example), Exception):
        return "untested", ""
    dynamic = {index: dict.fromkeys(axes, "n") for index, axes in enumerate(sample.axes)}
    try:
        graph = ws.trace(sample, *example, dynamic=dynamic)
        program = ws.compile(graph, device)
    except Exception as error:
        return "untested" if agree(error, outcome(static, example)) else "WRONG", repr(error)
    served, refused, obstacle = 0, [], ""
    larger = {sample.size + 3, *[sample.size + 30] * (sample.elements < 2000)}
    for size in sorted({1, 2, *larger} - {sample.size}):
        tensors = sample.at(size)
        ours, theirs = outcome(program, tensors), outcome(sample, tensors)
        if isinstance(ours, ws.errors.GuardError) and "'n'" in str(ours):
            refused += [] if isinstance(theirs, Exception) else [size]
        # Random draws, ties and rounding may differ from eager, but not from a static capture.
        elif agree(ours, theirs) or agree(ours, outcome(static, tensors)):
            served += not isinstance(ours, Exception)
            if size > 1 and program.whole.device.backend.takes_sizes:
                note = program.variants.callers[0].executable.sizing.note
                obstacle = obstacle or note.partition("since ")[2]
        else:
            shapes = [tuple(x.shape) for x in tensors]
            return "WRONG", f"n={size} {shapes}: {ours!r:.200} for {theirs!r:.200}"
    if not refused:
        return "untested" if not served else "per shape" if obstacle else "carried", obstacle
    assumed = "; ".join(map(str, graph.cases[0].program.dimensions.constraints))
    return "limited" if served else "fixed", f"not {refused}: {assumed}"


def judge(name, gradients=False, samples=2, device="tch"):
    entry = opinfo_entries.entries()[name]
    if not entry.supports_dtype(torch.float32, "cpu") or (
        gradients and not entry.supports_autograd
    ):
        return "untested", ""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = opinfo_entries.shuffled_samples(entry, torch.float32, gradients, 0)
        usable = (Resizable(entry, x, gradients, turn) for turn, x in enumerate(found))
        usable = [x for x in usable if x.size and all(y.layout == torch.strided for y in x.tensors)]
        verdicts = [judge_sample(sample, device) for sample in usable[:samples]]
    return max(verdicts, key=lambda x: STATUSES.index(x[0]), default=("untested", ""))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    names = options.names or sorted(
        opinfo_entries.entries().keys() - opinfo_entries.EXCLUDED.keys()
    )
    judge("sum", options.gradients)  # Imports all that the workers need.
    counts, pool = collections.Counter(), None
    for name in names:
        # A resized index can take one of PyTorch's unchecked kernels out of bounds.
        pool = pool or concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("fork")
        )
        try:
            settings = options.gradients, options.samples, options.device
            status, detail = pool.submit(judge, name, *settings).result()
        except concurrent.futures.BrokenExecutor:
            status, detail, pool = "WRONG", "the process died", None
        counts[status] += 1
        if status not in ("carried", "untested"):
            print(status, name, " ".join(detail.split())[:300], flush=True)
    print(", ".join(f"{counts[status]} {status}" for status in STATUSES))
    return counts["WRONG"] > 0


if __name__ == "__main__":
    sys.exit(main())
