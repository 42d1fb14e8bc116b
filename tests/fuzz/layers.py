"""Seeded random networks with their gradients, at sizes that reach kernels' tiles and threads.

These programs round. Ops with a kink are applied only in float64 or straight to an input, so that
rounding cannot put an element on the other side of one.
"""

import math

from fuzz.programs import Generator, Program, processor_for

SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 24, 31, 32, 33, 48, 64, 65, 96, 130, 257, 600)
WIDE = (32, 48, 64, 128)
"""Channels for which 3x3 convolutions have an algorithm of their own."""
MAX_ELEMENTS = 300_000
ROUNDING = {"float32": 2e-4, "float64": 1e-10}


def generate_layers(seed):
    return _Layers(seed, SIZES).program()


class _Layers(Generator):
    def accepts(self, x):
        return 0 < x.numel() <= MAX_ELEMENTS and x.ndim <= 5 and bool(x.abs().max() < 1e3)

    def program(self):
        self.dtype = self.pick(["float32", "float32", "float64"])
        self.differentiates = self.random.random() < 0.75
        self.attempt(self.body, f"t0 = {self.tensor(self.first_shape(), 'a')}")
        makers = [self.product, self.convolution, self.pointwise] * 3 + [self.movement] * 3
        makers += [self.reduction, self.norm, self.attention] * 2 + [self.pooling, self.indexing]
        for index in range(1, self.random.randint(3, 9)):
            names = self.live("t")
            name = self.pick([*names, *names[-1:] * 6])
            self.may_kink = self.dtype == "float64" or name == "t0"
            known = len(self.setup)
            text = self.pick(makers)(name, self.scope[name])
            if text is None or not self.attempt(self.body, f"t{index} = {text}"):
                for line in self.setup[known:]:
                    del self.scope[line.partition(" ")[0]]
                del self.setup[known:]
        names = self.live("t")
        chosen = [name for name in names if name == names[-1] or self.random.random() < 0.2]
        returned = [f"{name}.detach()" for name in chosen]
        if self.differentiates:
            leaves = self.live("as")
            weighed = (f"({x} * {self.tensor(self.scope[x].shape)}).sum()" for x in chosen)
            loss, given = " + ".join(weighed), ", ".join(leaves)
            line = f"grads = torch.autograd.grad({loss}, [{given}], materialize_grads=True)"
            if self.attempt(self.body, line, exact=False):
                returned += self.descend(leaves)
        parts = map(tuple, (self.setup, self.body, returned))
        return Program(self.seed, *parts, ROUNDING[self.dtype], processor_for(self.seed))

    def descend(self, leaves):
        """For each leaf, its gradient, or itself after an update in place."""
        share, results = self.pick([0, 0.5, 1]), []
        for position, name in enumerate(leaves):
            line = f"{name}.detach().mul_(0.5).sub_(grads[{position}])"
            updates = self.random.random() < share and self.attempt(self.body, line, exact=False)
            results.append(f"{name}.detach()" if updates else f"grads[{position}]")
        return results

    def first_shape(self):
        if self.random.random() < 0.12:
            return [self.pick([1, 2, 3]), self.pick(WIDE), *self.random.choices(range(3, 31), k=2)]
        while True:
            shape = [self.pick(SIZES) for _ in range(self.pick([1, 2, 2, 3, 3, 4, 4, 4, 4, 5]))]
            if len(shape) > 3:
                shape[0] = self.pick([1, 2, 3, 8])
            if math.prod(shape) <= MAX_ELEMENTS // 2:
                return shape

    def tensor(self, shape, prefix="s", summed=1):
        """Makes an argument or a weight, scaled for a sum over `summed` terms."""
        name, order = f"{prefix}{len(self.setup)}", list(range(len(shape)))
        if self.random.random() < 0.2:
            self.random.shuffle(order)
        stored = [shape[order.index(axis)] for axis in range(len(shape))]
        text = f"noise({self.seed + len(self.setup)}, torch.{self.dtype}, *{stored})"
        text += f".div({summed**0.5:.3f})" * (summed > 1) + f".permute({order})"
        self.attempt(self.setup, f"{name} = {text}.requires_grad_({self.differentiates})", False)
        return name

    def width(self, repeats):
        return self.pick([n for n in SIZES if n == 1 or n * repeats <= MAX_ELEMENTS])

    def product(self, name, x):
        if not x.ndim:
            return None
        inner = x.shape[-1]
        outer, form = self.width(max(x.numel() // inner, inner)), self.random.randrange(8)
        if form == 0:
            return f"{name}.mT @ {name} / {x.shape[-2]}" if x.ndim > 1 and inner < 700 else None
        if form == 1 and x.numel() * outer <= 4 * MAX_ELEMENTS:
            return f"{name} @ {self.tensor([*x.shape[:-2], inner, outer], summed=inner)}"
        if form == 2:
            return f"{name} @ {self.tensor([inner], summed=inner)}"
        if form == 3:
            gate, up = (self.tensor([outer, inner], summed=inner) for _ in range(2))
            return f"F.silu(F.linear({name}, {gate})) * F.linear({name}, {up})"
        if form == 4 and x.ndim > 1 and len(x) < 10 and inner < 300:
            weights = (self.tensor([inner, inner], summed=inner) for _ in range(2))
            return f"recur({name}, {', '.join(weights)})"
        bias = self.tensor([outer]) if self.pick([True, False]) else None
        return f"F.linear({name}, {self.tensor([outer, inner], summed=inner)}, {bias})"

    def per_axis(self, x, choices):
        same = self.pick(choices)
        return [same if self.random.random() < 0.8 else self.pick(choices) for _ in x.shape[2:]]

    def convolution(self, name, x):
        if x.ndim < 3 or x.shape[1] > 130:
            return None
        if x.ndim == 4 and x.shape[1] in WIDE and self.random.random() < 0.6:
            weight = self.tensor([self.pick(WIDE), x.shape[1], 3, 3], summed=9 * x.shape[1])
            return f"F.conv2d({name}, {weight}, padding={self.per_axis(x, [0, 1, 1, 2])})"
        channels, size = x.shape[1], self.per_axis(x, [1, 2, 3, 3, 3, 3, 4, 5])
        groups = self.pick([1, 1, 1, channels, math.gcd(channels, 4)])
        each = self.pick([1, 1, 2]) if groups > 4 else min(self.width(x.numel() // channels), 130)
        stride, dilation = self.per_axis(x, [1, 1, 1, 2, 3]), self.per_axis(x, [1] * 5 + [2])
        options = f"{stride=}, {dilation=}, padding={self.per_axis(x, [0, 1, 1, 2])}, {groups=}"
        summed, kind = channels // groups * math.prod(size), self.pick(["", "", "", "_transpose"])
        shape = [channels, each] if kind else [groups * each, channels // groups]
        weight = self.tensor([*shape, *size], summed=summed)
        bias = self.tensor([groups * each]) if self.pick([True, False]) else None
        return f"F.conv{kind}{x.ndim - 2}d({name}, {weight}, {bias}, {options})"

    def pooling(self, name, x):
        if x.ndim < 3:
            return None
        size, rank = self.per_axis(x, [2, 3, 3]), x.ndim - 2
        window = f"{size}, {self.per_axis(x, [1, 2, 2, 3])}, {self.pick([0, 1])}"
        window += f", ceil_mode={self.pick([False, False, True])}"
        mode = self.pick(["nearest", ["linear", "bilinear", "trilinear"][rank - 1]])
        return self.pick(
            [
                *[f"F.max_pool{rank}d({name}, {window})"] * 4 * self.may_kink,
                f"F.avg_pool{rank}d({name}, {window})",
                f"F.adaptive_avg_pool{rank}d({name}, {self.per_axis(x, [1, 1, 3, 7])})",
                f"F.interpolate({name}, scale_factor={self.pick([2, 0.5])}, {mode=})",
            ]
        )

    def pointwise(self, name, x):
        if self.random.random() < 0.4:
            kinked = ["relu", "hardswish", "leaky_relu"] * self.may_kink
            return (
                f"F.{self.pick(['gelu', 'silu', 'tanh', 'sigmoid', 'softplus', *kinked])}({name})"
            )
        alike = [other for other in self.live("t") if self.scope[other].shape == x.shape]
        shape = [self.pick([1, n, n]) for n in x.shape[self.random.randint(0, x.ndim) :]]
        other = self.pick(alike) if self.pick([True, False]) else self.tensor(shape)
        forms = ["{} + {}", "{} * {}", "{} / (1 + {} ** 2)", "{}.sin() - {}"]
        return self.pick(forms).format(name, other)

    def reduction(self, name, x):
        axes = sorted({self.axis(x) % max(x.ndim, 1) for _ in range(self.pick([1, 1, 2, 3]))})
        method = self.pick(["mean", "mean", "logsumexp", "var", *["amax"] * self.may_kink])
        options = ", correction=0" * (method == "var")
        return self.pick(
            [
                f"{name}.{method}({axes}, keepdim={self.pick([True, False])}{options})",
                f"{name} - {name}.{method}({axes}, keepdim=True{options})",
                f"{name}.{self.pick(['softmax', 'log_softmax'])}({self.axis(x)})",
                f"{name}.cumsum({self.axis(x)}) / 16",
                f"{name}.sort(dim={self.axis(x)}, stable=True)[0]" if self.may_kink else None,
                f"torch.fft.irfft(torch.fft.rfft({name}) * (1 + 0.5j), dim={self.axis(x)})",
            ]
        )

    def norm(self, name, x):
        if x.ndim < 2:
            return None
        form = self.pick(["layer", "rms", "batch", "group"])
        if form in ("layer", "rms"):
            shape = list(x.shape[-self.pick([1, 1, 2]) :])
            return f"F.{form}_norm({name}, {shape}, {self.tensor(shape)}, eps=0.1)"
        affine = f"{self.tensor(x.shape[1:2])}, {self.tensor(x.shape[1:2])}"
        if form == "batch":
            return f"F.batch_norm({name}, None, None, {affine}, True, eps=0.1)"
        return f"F.group_norm({name}.contiguous(), {math.gcd(x.shape[1], 4)}, {affine}, eps=0.1)"

    def attention(self, name, x):
        if x.ndim < 3 or x.shape[-2] > 300 or x.numel() * 65 > 20 * MAX_ELEMENTS:
            return None
        heads = math.gcd(x.shape[-3], self.pick([0, 1, 2]))
        shape = [*x.shape[:-3], heads, self.pick([1, 7, 32, 65, 257]), x.shape[-1]]
        keys = self.pick([name, self.tensor(shape)])
        values = self.pick([f"{keys}.cos()", f"{keys}[..., ::2]"])
        scores = [*x.shape[:-1], self.scope[keys].shape[-2]]
        bias = self.tensor([self.pick([1, n]) for n in scores[:-1]] + scores[-1:])
        mask = self.pick(["None", "is_causal=True", bias, f"{bias} > 0"])
        return f"F.scaled_dot_product_attention({name}, {keys}, {values}, {mask}, enable_gqa=True)"

    def movement(self, name, x):
        axis = self.axis(x)
        margins = [self.pick([0, 1, 2, -1]) for _ in range(2 * min(x.ndim, 2))]
        return self.pick(
            [
                *[self.plain_view(name, x)] * 4,
                f"{name}.reshape({self.factors(x)})",
                f"{name}.flatten({axis})",
                f"{name}.flip({axis})",
                f"{name}.roll(3, {axis})",
                f"{name}.tril()",
                f"{name}.unfold({axis}, 3, 2)",
                f"{name}.repeat_interleave(2, {axis})",
                f"torch.cat({name}.chunk(3, {axis})[::-1], {axis})",
                f"torch.{self.pick(['cat', 'stack'])}([{name}, {name}.cos()], {axis})",
                f"F.pad({name}, {margins}, '{self.pick(['constant', 'constant', 'reflect'])}')",
            ]
        )

    def indexing(self, name, x):
        if not x.ndim:
            return None
        axis = self.axis(x)
        size, count = x.shape[axis], self.width(x.numel() // x.shape[axis])

        def positions(limit, *shape):
            return f"(torch.arange({math.prod(shape)}) ** 2 % {limit}).view({list(shape)})"

        labels = positions(x.shape[1 % x.ndim], *x.shape[:1], *x.shape[2:])
        return self.pick(
            [
                f"{name}.index_select({axis}, {positions(size, count)})",
                f"{name}.gather({axis}, {positions(size, *x.shape)})",
                f"{name}.index_add({axis}, {positions(size, size)}, {name}.cos())",
                f"{name}.scatter_add({axis}, {positions(size, *x.shape)}, {name}.cos())",
                f"F.cross_entropy({name}, {labels})",
            ]
        )
