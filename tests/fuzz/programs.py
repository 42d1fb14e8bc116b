"""Seeded random programs of views, in-place ops, broadcasting and mixed dtypes.

A program is Python text, so a fault can be cut down line by line and pasted into a test. Its values
stay small multiples of 1/64, on which arithmetic is exact, so no comparison or cast can turn a
rounding difference into a false alarm. Ops that round come last, and nothing reads them.
"""

import functools
import math
import random
import re
from dataclasses import dataclass, replace

import numpy as np
import torch

FLOATS = ["float32"] * 4 + ["float64", "bfloat16", "float16"]
DTYPES = [*FLOATS, "int64", "int64", "int32", "int16", "uint8", "bool"]
LIMIT = 256
MAX_ELEMENTS = 20_000


def noise(seed, dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def data(seed, dtype, *shape):
    values = torch.randint(-6, 7, shape, generator=torch.Generator().manual_seed(seed))
    if dtype.is_floating_point:
        return (values / 2).to(dtype)
    return (
        values > 0
        if dtype == torch.bool
        else (values if dtype.is_signed else abs(values)).to(dtype)
    )


def recur(steps, from_input, from_state):
    states = [steps[0].tanh()]
    for x in steps[1:]:
        states.append((x @ from_input + states[-1] @ from_state).tanh())
    return torch.stack(states)


_NAMES = {"torch": torch, "F": torch.nn.functional, "data": data, "noise": noise, "recur": recur}


@dataclass(frozen=True)
class Program:
    seed: int
    setup: tuple[str, ...]
    """Makes the buffers b0, b1, ..., and on them the arguments a0, ... and the state s0, ..."""
    body: tuple[str, ...]
    returned: tuple[str, ...]
    rounding: float = 0.0
    """How far a result may be from eager's, as a share of its largest element or of 1."""
    processor: tuple[int, int, int] | None = None
    """Vector bytes, registers and threads that `cpu` writes code for, if not this machine's."""

    def instantiate(self):
        """The function, its arguments, and the buffers under all that it can reach."""
        scope = dict(_NAMES)
        exec(self.code, scope)
        arguments, buffers = ([scope[x] for x in self.names(prefix)] for prefix in "ab")
        return scope["program"], arguments, buffers

    @functools.cached_property
    def code(self):
        return compile(str(self), "<program>", "exec")

    def names(self, prefix):
        return [line.partition(" ")[0] for line in self.setup if line.startswith(prefix)]

    def __str__(self):
        body = [*self.body, f"return [{', '.join(self.returned)}]"]
        header = f"def program({', '.join(self.names('a'))}):"
        note = [f"# processor={self.processor}"] if self.processor else []
        return "\n".join([*note, *self.setup, header, *(f"    {line}" for line in body)])


def generate(seed):
    return Generator(seed).program()


def generate_wide(seed):
    """With axes on both sides of a vector's width, and tensors that several threads share."""
    program = Generator(seed, sizes=(1, 2, 3, 7, 8, 9, 16, 17, 33, 64, 70, 300)).program()
    return replace(program, processor=processor_for(seed))


def processor_for(seed):
    """LLVM splits vectors that are too wide, so code for any of these runs anywhere."""
    return [None, (64, 32, 48), (16, 32, 10), (32, 16, 7), (16, 16, 1)][seed % 5]


def repeats_elements(x):
    if x.is_contiguous():
        return False
    offsets = np.ix_(*(np.arange(n) * step for n, step in zip(x.shape, x.stride(), strict=True)))
    return len(np.unique(sum(offsets))) < x.numel()


def _overlap(x, y):
    def bits(tensor):
        return tensor.detach().view(getattr(torch, f"int{8 * tensor.element_size()}")).numpy()

    return np.shares_memory(bits(x), bits(y))


def _is_exact(x):
    scaled = np.abs(x.detach().double().numpy()) * 64
    return (
        scaled.size < MAX_ELEMENTS and ((scaled == np.rint(scaled)) & (scaled <= 64 * LIMIT)).all()
    )


class Generator:
    """Runs each line in eager as it is written, and drops those that eager refuses."""

    def __init__(self, seed, sizes=(1, 2, 2, 3, 3, 4, 4, 6)):
        self.seed, self.random, self.sizes = seed, random.Random(seed), sizes
        self.pick = self.random.choice
        self.setup, self.body = [], []
        self.restart()

    def restart(self):
        self.scope = dict(_NAMES)
        exec("\n".join(self.setup + self.body), self.scope)

    def live(self, prefixes="ast"):
        return [name for name in self.scope if re.fullmatch(rf"[{prefixes}]\d+", name)]

    def accepts(self, x):
        return _is_exact(x)

    def attempt(self, lines, line, exact=True):
        """`line` either defines a name, or writes in place."""
        name = line.partition(" = ")[0]
        defines = name.isidentifier()
        try:
            exec(line, self.scope)
            changed = [name] if defines else re.findall(r"\b[ast]\d+\b", line)
            accepted = not exact or all(self.accepts(self.scope[x]) for x in changed)
        except (RuntimeError, IndexError, TypeError, ValueError):
            accepted = False
        if accepted:
            lines.append(line)
        elif defines:
            self.scope.pop(name, None)
        else:
            self.restart()
        return accepted

    def program(self):
        for index in range(self.random.randint(1, 3)):
            self.buffer(index)
        if not self.live():  # Each view was expanded beyond the limit.
            self.attempt(self.setup, f"a{len(self.setup)} = b0")
        differentiates = self.random.random() < 0.2
        prefixes = "t" if differentiates else "ast"
        if differentiates:
            for index, name in enumerate(self.live()):
                self.attempt(self.body, f"w{index} = {name}.float().clone().requires_grad_()")
                self.attempt(self.body, f"t{100 + index} = w{index} * 1")
        makers = [self.view] * 4 + [self.compute] * 3 + [self.write] * 3
        for index in range(self.random.randint(4, 16)):
            self.candidates = self.live(prefixes)
            name, maker = self.pick(self.candidates + self.candidates[-2:]), self.pick(makers)
            text = maker(name, self.scope[name])
            if text is not None:
                self.attempt(self.body, text if maker == self.write else f"t{index} = {text}")
        names = self.live(prefixes)
        returned = [name for name in names if name == names[-1] or self.random.random() < 0.5]
        if differentiates:
            loss = " + ".join(f"({name}.float() ** 2).sum()" for name in returned)
            leaves = ", ".join(self.live("w"))
            line = f"grads = torch.autograd.grad({loss}, [{leaves}], materialize_grads=True)"
            returned = [f"{name}.detach()" for name in returned]
            if self.attempt(self.body, line, exact=False):
                returned.append("*(grad.flatten().clone() for grad in grads)")
        elif self.attempt(self.body, f"last = {self.pick(names)}{self.rounding()}", exact=False):
            returned.append("last")
        return Program(self.seed, tuple(self.setup), tuple(self.body), tuple(returned))

    def buffer(self, index):
        shape = [self.pick(self.sizes) for _ in range(self.pick([0, 1, 2, 2, 3, 3]))]
        while math.prod(shape) >= MAX_ELEMENTS:
            shape.pop()
        if self.random.random() < 0.04:
            shape = [48, 48]  # Large tensors take other routes into a back end.
        made = f"data({self.seed + index}, torch.{self.pick(DTYPES)}, *{shape})"
        self.attempt(self.setup, f"b{index} = {made}")
        for _ in range(self.pick([1, 1, 2])):
            text = f"b{index}"
            for _ in range(self.pick([0, 0, 1, 2])):
                try:
                    viewed = self.plain_view(text, eval(text, self.scope))
                    eval(viewed, self.scope)
                except (RuntimeError, IndexError):
                    continue
                text = viewed
            self.attempt(self.setup, f"{self.pick('aas')}{len(self.setup)} = {text}")

    def axis(self, x):
        return self.random.randrange(-x.ndim, x.ndim) if x.ndim else 0

    def scalar(self):
        return self.pick([0, 1, 2, 3, -1, -2, 0.5, 2.0, -1.5, True])

    def subscript(self, x):
        def item(size):
            start = self.random.randrange(size) if size else 0
            ranges = [":", f"{start}:", f":{start + 1}", "::2", f"{start}::3", f"{start}:-1"]
            return self.pick([*ranges, str(start), str(start - size), "None, :"])

        return ", ".join(map(item, x.shape[: self.random.randint(1, 3)])) or "..."

    def factors(self, x):
        rest, shape = x.numel(), []
        for _ in range(self.random.randint(0, 2)):
            shape.append(self.pick([n for n in range(1, 7) if rest % n == 0]))
            rest //= shape[-1]
        return [*shape, rest]

    def indices(self, size, count=None, distinct=False):
        count = self.random.randint(1, 3) if count is None else count
        choices = range(max(size, 1))
        if distinct:
            return f"torch.tensor({self.random.sample(choices, min(count, len(choices)))})"
        return f"torch.tensor({self.random.choices(choices, k=count)})"

    def plain_view(self, name, x):
        first, second = self.axis(x), self.axis(x)
        return name + self.pick(
            [
                *[f"[{self.subscript(x)}]"] * 4,
                f".transpose({first}, {second})",
                f".permute({self.random.sample(range(x.ndim), x.ndim)})",
                f".view({self.factors(x)})",
                f".unsqueeze({first})",
                f".diagonal({self.pick([-1, 0, 0, 1])}, {first}, {second})",
                f".expand({[2, *(3 if n == 1 else n for n in x.shape)]})",
            ]
        )

    def view(self, name, x):
        if self.random.random() < 0.55:
            return self.plain_view(name, x)
        axis = self.axis(x)
        strided = f".as_strided((2, 2), ({self.pick([1, 2, 3])}, {self.pick([1, 2])}))"
        return name + self.pick(
            [
                f".reshape({self.factors(x)})",
                f".unfold({axis}, 2, {self.pick([1, 2, 3])})",
                f".chunk(2, {axis})[-1]",
                f".split(1, {axis})[0]",
                f".unbind({axis})[-1]",
                f".movedim({axis}, 0)",
                f".to(torch.{self.safe_dtype(x)})",
                strided if x.is_contiguous() and x.numel() > 5 else ".squeeze()",
                *(".flatten()", ".squeeze()", ".contiguous()", ".detach()", ".mT"),
            ]
        )

    def safe_dtype(self, x):
        """C++ leaves the cast of a negative float to an unsigned type undefined."""
        return self.pick([y for y in DTYPES if y != "uint8" or not x.is_floating_point()])

    def partner(self, x, written=False):
        """An operand that broadcasts with `x`, or to it if `x` is `written`."""
        fitting = []
        for name in self.candidates:
            other = self.scope[name]
            pairs = list(zip(reversed(x.shape), reversed(other.shape), strict=False))
            if not written:
                fitting += [name] * all(1 in pair or pair[0] == pair[1] for pair in pairs)
            elif other.ndim <= x.ndim and all(theirs in (1, ours) for ours, theirs in pairs):
                # Eager's result is undefined where it reads what it has just written.
                fitting.append(f"{name}.clone()" if _overlap(x, other) else name)
                if x.dtype == torch.uint8 and other.is_floating_point():
                    fitting[-1] += ".abs()"
        if fitting and self.random.random() < 0.8:
            return self.pick(fitting)
        shape = [self.pick([1, n]) for n in x.shape[self.random.randint(0, x.ndim) :]]
        return f"torch.arange({math.prod(shape)}).remainder(5).view({shape})"

    def compute(self, name, x):
        other, axis, scalar = self.partner(x), self.axis(x), self.scalar()
        size, either = x.shape[axis] if x.ndim else 1, self.pick([other, other, scalar])
        return self.pick(
            [
                *(f"{name} {operator} {either}" for operator in ("+", "-", "*", "*")),
                # As operators, Python may swap their sides; docs/contract.md lists the effect.
                *(f"{name}.{method}({either})" for method in ("gt", "eq")),
                f"{scalar} - {name}",
                f"{name} {self.pick(['//', '%', '/'])} {self.pick([2, -2, 4, 0.5])}",
                f"{name} {self.pick('&|^')} {other}",
                f"torch.{self.pick(['maximum', 'minimum', 'logical_and'])}({name}, {other})",
                f"torch.add({name}, {other}, alpha=2)",
                f"torch.where({name} > 0, {name}, {either})",
                f"{name}.masked_fill({self.partner(x, True)} > 0, {abs(scalar)})",
                f"{name}.{self.pick(['clone', 'neg', 'abs', 'sign', 'floor', 'relu', 'tril'])}()",
                f"{name}.clamp({self.pick([0, -1, 0.5])}, 2)",
                f"{name}.{self.pick(['sum', 'amax', 'any'])}({axis}, {self.pick([True, False])})",
                f"{name}.{self.pick(['cumsum', 'argmax', 'flip'])}({axis})",
                f"{name}.sort(dim={axis}, stable=True, descending={scalar > 0})[{self.pick('01')}]",
                f"{name}.roll(1, {axis})",
                f"{name}.repeat({[self.pick([1, 2]) for _ in x.shape]})",
                f"{name}.index_select({axis}, {self.indices(size)})",
                f"{name}[..., {self.indices(x.shape[-1] if x.ndim else 1)} - 1]",
                f"torch.{self.pick(['cat', 'stack'])}([{name}, {other}], {axis})",
                f"torch.{self.pick(['zeros', 'ones'])}_like({name})",
                f"{name} @ {name}.mT",
                f"{name} * {name}.sum().item()" if not x.requires_grad else f"{name}.sum()",
            ]
        )

    def write(self, name, x):
        if repeats_elements(x):
            return None
        other, axis, scalar = self.partner(x, written=True), self.axis(x), self.scalar()
        scalar = abs(scalar) if x.dtype == torch.uint8 else scalar
        size, either = x.shape[axis] if x.ndim else 1, self.pick([other, other, scalar])
        rows = x.shape[0] if x.ndim else 1
        options = [
            *(f"{name}.{method}_({either})" for method in ("add", "add", "sub", "mul")),
            *[f"{name}.copy_({other})"] * 2,
            f"{name}.{self.pick(['add', 'mul'])}_({name})",
            f"{name}.{self.pick(['zero', 'neg', 'abs', 'relu', 'logical_not'])}_()",
            f"{name}.fill_({scalar})",
            f"{name}.clamp_(max=2)",
            f"{name}.addcmul_({other}, {self.partner(x, written=True)}, value=2)",
            f"{name}.masked_fill_({other} > 0, {scalar})",
            f"{name}.index_fill_({axis}, {self.indices(size)}, {scalar})",
            f"{name}.index_add_({axis}, {self.indices(size, size)}, {name}.clone())",
            f"{name}.index_put_(({self.indices(rows)},), {name}[0].clone(), accumulate=True)",
            f"{name}[{self.subscript(x)}] = {scalar}",
            f"{name}[{self.subscript(x)}] += {scalar}",
            f"{name}[{self.indices(rows, distinct=True)}] = {scalar}",
            f"{name}[{name} > 1] = {scalar}" if x.ndim else f"{name}.zero_()",
            f"torch.mul({name}.clone(), {other}, out={name})",
        ]
        if x.untyped_storage().data_ptr() not in self.outer_memory():
            options.append(f"{name}.{self.pick(['t_()', 'unsqueeze_(0)', 'squeeze_()'])}")
        return self.pick(options)

    def outer_memory(self):
        return {self.scope[name].untyped_storage().data_ptr() for name in self.live("b")}

    def rounding(self):
        return self.pick([".sin()", ".div(3)", ".sigmoid()", ".mean()", ".softmax(-1)", ".tanh()"])
