"""Seeded random programs with two named dimensions, run at random sizes against unreadable pages.

python tests/fuzz/sizes.py [--count N] [--first-seed N] [--seeds N...] [--devices NAME...]

Values stay small whole numbers, so results and gradients must equal eager's in any order of sums.
"""

import argparse
import collections
import pathlib
import random
import sys
import warnings

import numpy as np
import torch
import torch.nn.functional as F

sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))

from range_support import RangeProgram

import wholestep as ws
from kernel_support import MACHINES
from wholestep.ir.sizes.dimensions import choose
from wholestep.lowering.ranges.ops import UnservedError

DYNAMIC = {0: {0: "b", 1: "n"}, 1: {0: "n"}, 2: {0: "b", 1: "n"}}
RANGES = [(2, 5), (2, 16), (3, 12), (17, 32), (33, 70), (65, 128)]
_MOST = 300_000
# In each step, `x` is an earlier value, `y` another, `a` and `c` axes of `x`, and `k` a small int.
STEPS = """
x + like(y, x)
x * like(y, x)
torch.where(x > 0, x, like(y, x))
x + torch.arange(x.shape[a]).view([-1 if i == a else 1 for i in range(x.ndim)])
x - n + b * k
x.transpose(a, c)
x.transpose(a, c).contiguous()
x.flatten()
x.flatten(min(a, c), max(a, c))
x.flatten(0, 1).view(x.shape)
x.transpose(a, c).reshape(x.shape)
x.reshape(b, -1)
x.reshape(n, -1)
x.unflatten(a, (-1, 2))
x.unsqueeze(a).expand(*x.shape[:a], (k, b, n)[k % 3], *x.shape[a:])
x.repeat([2 if i == a else 1 for i in range(x.ndim)])
x.narrow(a, 1, x.shape[a] - 1)
x.narrow(a, 0, x.shape[a] - 1)
x.narrow(a, x.shape[a] // 2, x.shape[a] - x.shape[a] // 2)
x[(slice(None),) * a + (slice(k % 2, None, 2),)]
x.select(a, 0)
x.select(a, -1)
x.diagonal(0, a, c)
x.unfold(a, 2, 1)
x.flip(a)
x.roll(1, a)
x.tril()
table[:n] + like(y, table[:n])
table[b : b + n]
torch.cat([x, x * 2], a)
torch.cat([x.narrow(a, 0, 1), x, x.narrow(a, 1, 1)], a)
torch.stack([x, like(y, x)], a)
F.pad(x, (k % 2, k), value=3.0)
F.pad(x, (b, 1))
F.pad(x, (0, -x.shape[-1] % 4))
written(x, (slice(None),) * a + (slice(1, None),), y)
written(x, (slice(None),) * a + (slice(None, -1),), y)
written(x, (slice(None),) * a + (-1,), y)
written(x, (slice(None),) * a + (slice(None, None, 2),), y)
written(table, slice(0, n), x)
x.sum(a)
x.sum((a, c), keepdim=True)
x.sum()
x - x.amax(a, keepdim=True).detach()
x.min(a).values
x + x.argmax(a, keepdim=True)
x * (x > -3).all(a, keepdim=True)
x.cumsum(a)
x.sort(dim=a, stable=True).values
x @ weight(x.shape[-1], (5, 24, 70, 130)[k])
F.linear(x, weight((5, 24, 70, 130)[k], x.shape[-1])).relu()
weight(20, x.shape[-2]) @ x
x @ like(y, x).mT
x.mT @ like(y, x)
x.flatten(0, -2).T @ like(y, x).flatten(0, -2)
F.embedding(ids, table)
x.index_select(a, ids[0] % x.shape[a])
x.gather(a, like(y, x).long() % x.shape[a])
x.scatter_add(a, like(y, x).long() % x.shape[a], x)
table.index_add(0, ids.flatten(), like(x, table[ids.flatten()]))
table.index_copy(0, torch.arange(n) + k, like(x, table[:n]))
F.conv1d(x.mT, weight(6, x.shape[-1], 3), None, 1 + k % 2, 1)
F.conv2d(x[:, None], weight(4, 1, 3, 3), None, 1 + k % 2, k // 2)
F.conv2d(x.movedim(-1, 0)[None], weight(4, x.shape[-1], 3, 3), None, 1, 1)
F.max_pool2d(x, 2 + k % 2, 2, 1)
F.avg_pool1d(x.mT, 2) * 2
x.bfloat16().float()
x.double().sum(a).float()
""".strip().splitlines()


def _data(seed, *shape):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed)).float()


def _like(y, x):
    return y if y.ndim == x.ndim and _LAYOUTS.same(y, x) else x * 2 - 1


class _Layouts:
    """Whether two values have one shape at all sizes, as the example's distinct primes tell."""

    def __init__(self):
        self.answers, self.replayed = [], None

    def same(self, y, x):
        if self.replayed is not None:
            return next(self.replayed)
        self.answers.append(y.shape == x.shape)
        return self.answers[-1]


_LAYOUTS = _Layouts()


def _written(x, where, y):
    x = x.clone()
    x[where] = _like(y, x[where])
    return x


class SizedProgram:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        pick = self.random.choice
        self.width, self.has_gradients = pick([3, 8, 20, 48]), pick([False, True])
        self.ranges = {"b": pick(RANGES[:3]), "n": pick(RANGES)}
        self.example = {"b": 7, "n": pick([11, 22])}
        self._weights, self._table = {}, _data(seed, 200, self.width)
        self.lines, self._answers = [], []
        for _ in range(self.random.randint(1, 9)):
            self._add_line()

    def _add_line(self):
        """Keeps a step if eager takes it, and its result stays small, at each end of the range."""
        pick, values = self.random.choice, self._values(*self.arguments(self.example))
        names = [*values]
        x = pick(names[-2:] if self.random.random() < 0.7 else names)
        a, c = (self.random.randrange(max(values[x].ndim, 1)) for _ in range(2))
        self.lines.append((pick(STEPS), x, pick(names), a, c, self.random.randrange(4)))
        answers = self._answers
        try:
            self._values(*self.arguments(self.example), is_recording=True)
            largest = {name: high for name, (_, high) in self.ranges.items()}
            self._values(*self.arguments(largest))
        except (RuntimeError, IndexError, ValueError):
            self.lines.pop()
            self._answers = answers

    def arguments(self, sizes):
        b, n = sizes["b"], sizes["n"]
        ids = torch.randint(0, 200, (b, n), generator=torch.Generator().manual_seed(b * n))
        return _data(b + n, b, n, self.width), _data(n, n, self.width), ids

    def _weight(self, *shape):
        if any(not isinstance(size, int) or size % 7 == 0 or size % 11 == 0 for size in shape):
            raise ValueError("a weight has a static shape")
        if self._weights.setdefault(len(self._used), shape) != shape:
            raise ValueError("a weight has a static shape")
        self._used.append(shape)
        return (torch.arange(int(np.prod(shape))) * 7 % 5 - 2.0).view(shape)

    def _values(self, first, second, ids, is_recording=False):
        _LAYOUTS.answers, _LAYOUTS.replayed = [], None if is_recording else iter(self._answers)
        self._weights, self._used = {} if is_recording else self._weights, []
        scope = {"torch": torch, "F": F, "like": _like, "written": _written, "ids": ids}
        scope |= {"weight": self._weight, "table": self._table}
        scope |= {"b": first.shape[0], "n": first.shape[1]}
        values = {"v0": second, "v1": first}
        for step, x, y, a, c, k in self.lines:
            new = eval(step, scope | {"x": values[x], "y": values[y], "a": a, "c": c, "k": k})
            if type(new) is torch.Tensor and not 0 < new.numel() <= _MOST:
                raise ValueError("too large")
            is_view = new._base is not None
            values[f"v{len(values)}"] = new if is_view else new.clamp(-9, 9)
        if is_recording:
            self._answers = _LAYOUTS.answers
        return values

    def __call__(self, first, second, ids):
        inputs = [x.clone().requires_grad_(self.has_gradients) for x in (first, second)]
        results = [*self._values(*inputs, ids).values()][-2:]
        if wanting := [x for x in results if x.requires_grad]:
            loss = sum((x * x.detach().clamp(-1, 2)).sum() for x in wanting)
            results += torch.autograd.grad(loss, inputs, allow_unused=True)
        return [x.detach().clone() for x in results if x is not None]

    def __str__(self):
        lines = [
            f"v{number} = {step}  # x={x} y={y} a={a} c={c} k={k}"
            for number, (step, x, y, a, c, k) in enumerate(self.lines, 2)
        ]
        head = f"# seed {self.seed}: {self.ranges} width={self.width} grad={self.has_gradients}"
        return "\n".join([head, *lines])


def check(seed, device="cpu"):
    """Raises for a wrong value. Returns what became of each size that was tried."""
    program = SizedProgram(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ws.errors.WholestepWarning)
        case = ws.trace(program, *program.arguments(program.example), dynamic=DYNAMIC).cases[0]
    try:
        code = RangeProgram(case.ir, program.ranges, device, MACHINES[seed % len(MACHINES)])
    except UnservedError as error:
        return [f"unserved: {str(error).partition(' at ')[0]}"]
    outcomes = []
    for turn in range(5):
        sizes = {
            name: ends[turn] if turn < 2 else program.random.randint(*ends)
            for name, ends in program.ranges.items()
        }
        arguments = program.arguments(sizes)
        try:
            expected = program(*arguments)
            choose([case.program.dimensions], sizes)
        except (RuntimeError, IndexError, ValueError, ws.errors.GuardError):
            outcomes.append("outside the capture")
            continue
        try:
            found = code.run_case(case, sizes, arguments, at_end=turn % 2 == 0)
        except UnservedError:
            outcomes.append("compiled for its size")
            continue
        try:
            torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{program}\n{sizes}") from None
        outcomes.append("equal")
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, nargs="+", help="run only these")
    parser.add_argument("--devices", nargs="+", default=["cpu"], help="or ndarray, or Triton's")
    options = parser.parse_args()
    torch.set_num_threads(1)
    counts = collections.Counter()
    for seed in options.seeds or range(options.first_seed, options.first_seed + options.count):
        for device in options.devices:
            print(f"seed {seed}", end="\r", file=sys.stderr)  # A stray access ends the process.
            try:
                counts.update(check(seed, device))
            except Exception as error:
                counts["WRONG"] += 1
                detail = "" if isinstance(error, AssertionError) else SizedProgram(seed)
                print(f"WRONG on {device}: {error!r:.100}\n{error}\n{detail}\n", flush=True)
    print("\n".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return counts["WRONG"] > 0


if __name__ == "__main__":
    sys.exit(main())
