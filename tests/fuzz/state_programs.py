"""Seeded programs over Python state: where it is held, its type, who changes it and when.

A program is source text with three functions. `step` is compiled, `between` is the loop's own code,
and `observe` gives all the state. It is run twice in fresh namespaces, eagerly and compiled.
"""

import random
from typing import NamedTuple

PRELUDE = """
import collections, contextvars, dataclasses, functools, io, math, random, threading, types
import numpy as np
import torch

class Plain: pass
class Slotted: __slots__ = ("value",)
class Base: pass
class Derived(Base): pass
class Managed:
    value = property(lambda self: self._value, lambda self, new: setattr(self, "_value", new))
class Dotted(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__
class Intercepting:
    def __getattribute__(self, name): return object.__getattribute__(self, name)
    def __setattr__(self, name, new): self.__dict__[name] = new
@dataclasses.dataclass
class Record:
    value: object = None
def record(value):
    made = Plain(); made.size = value; return made
def in_thread(function):
    thread = threading.Thread(target=function); thread.start(); thread.join()
def double(x): return x * 2
def scaled(factor): return lambda x: x * factor
out, draws, feed = io.StringIO(), random.Random(7), iter(range(1000))
"""


class Holder(NamedTuple):
    """`N` stands for the variable's own name."""

    setup: str
    place: str
    is_argument: bool = False
    is_per_thread: bool = False
    store: str = "{place} = {new}"
    can_be_replaced: bool = True
    """Whether the loop may bind `N` to a new holder."""


HOLDERS = {
    "global": Holder("N = None", "N", can_be_replaced=False),
    "closure": Holder("N = None", "N", can_be_replaced=False),
    "dict": Holder("N = {}", "N['k']"),
    "ordered dict": Holder("N = collections.OrderedDict(a=0)", "N['k']"),
    "default dict": Holder("N = collections.defaultdict(int)", "N[3]"),
    "dotted dict": Holder("N = Dotted()", "N.value"),
    "list": Holder("N = [0, 0, 0]", "N[1]"),
    "list's end": Holder("N = [0, 0]", "N[-1]"),
    "deque": Holder("N = collections.deque([0, 0])", "N[0]"),
    "object": Holder("N = Plain()", "N.value"),
    "slots": Holder("N = Slotted()", "N.value"),
    "property": Holder("N = Managed()", "N.value"),
    "intercepted": Holder("N = Intercepting()", "N.value"),
    "by name": Holder("N = Plain()", "getattr(N, 'value')", store="setattr(N, 'value', {new})"),
    "through vars": Holder("N = Plain()", "vars(N)['value']"),
    "namespace": Holder("N = types.SimpleNamespace()", "N.value"),
    "nested": Holder("N = Plain(); N.parts = {'a': [0, Plain()]}", "N.parts['a'][1].value"),
    "class": Holder("N = type('Own', (), {})", "N.value"),
    "inherited": Holder("N = Derived()", "type(N).N_value", store="Base.N_value = {new}"),
    "module": Holder("N = torch.nn.Identity()", "N.value"),
    "Python module": Holder("N = types.ModuleType('settings')", "N.value"),
    "function": Holder("N = lambda: None", "N.value"),
    "parameter": Holder("N = torch.nn.Parameter(torch.ones(1))", "N.value"),
    "thread-local": Holder("N = threading.local()", "N.value", is_per_thread=True),
    "context": Holder("N = contextvars.ContextVar('v')", "N.get()", False, True, "N.set({new})"),
    "dict argument": Holder("N = {}", "N['k']", is_argument=True),
    "list argument": Holder("N = [0]", "N[0]", is_argument=True),
    "record argument": Holder("N = Record()", "N.value", is_argument=True),
    "object argument": Holder("N = Plain()", "N.value", is_argument=True),
}


class Kind(NamedTuple):
    """`V` stands for the variable's place, `y` is the step's tensor, and `i` the call's number."""

    start: str
    reads: list[str]
    by_step: list[str]
    """A statement, or after `= ` a new value."""
    by_loop: list[str]


NUMBER_READS = [
    *("y = y * V", "y = y + V / 7", "y = y * min(1.0, V / 4)", "y = y * math.sqrt(abs(V))"),
    *("y = y + (1 if V > 3 else 2)", "y = y * 0.9 ** min(V, 20)", "y = y + torch.tensor(V)"),
    *("y = y + isinstance(V, float) + (type(V) is int)", "y = y.clamp(max=V)", "y = y + bool(V)"),
    "try:\n    y = y + 1 / (V - 2)\nexcept ZeroDivisionError:\n    y = -y",
]
KINDS = {
    "int": Kind(
        "1",
        [*NUMBER_READS, "if V % 3 == 0:\n    y = -y", "y = y + y[V % 2]", "y = y + V // 2"],
        ["= V + 1", "= (V * 5 + 1) % 7", "= 4", "= V - 1"],
        ["= i", "= V + 2", "= 3"],
    ),
    "float": Kind(
        "0.5",
        NUMBER_READS,
        ["= V * 0.9", "= V + y.sum().item() / 9", "= y.mean().item()", "= max(V / 1, y[0].item())"],
        ["= 1 / (i + 1)", "= V * 1.5", "= 2"],
    ),
    "bool": Kind(
        "False", ["y = y * 2 if V else y", "y = y + V"], ["= not V", "= True"], ["= not V"]
    ),
    "string": Kind(
        "'a'",
        ["y = y + len(V)", "y = y * {'a': 2, 'b': 3}.get(V, 4)"],
        ["= 'b'", "= 'a' if V == 'b' else 'b'"],
        ["= 'abc'[i % 3]"],
    ),
    "tensor": Kind(
        "torch.ones(3)",
        ["y = y + V", "y = y * V.mean()", "y = y + V.shape[0]"],
        ["= V * 0.5 + y", "= y", "V.add_(y, alpha=0.1)", "= V.flip(0)", "V.data = V.data * 2"],
        ["= torch.full((3,), i / 2)", "V.mul_(2)", "= V[[2, 0, 1]]"],
    ),
    "optional": Kind(
        "None",
        ["if V is not None:\n    y = y + V"],
        ["= y * 2", "= y + 1 if V is None else None"],
        ["= None", "= torch.full((3,), 1.0 + i)", "= 2.5"],
    ),
    "pair": Kind(
        "(1, 0.5)",
        ["y = y * V[0] + V[1]", "a, b = V\ny = y * a - b", "y = y * sum(V)"],
        ["= (V[0] + 1, V[1])", "= (V[0], y[0].item())"],
        ["= (i, 0.5)", "= (2, i / 3)"],
    ),
    "numbers": Kind(
        "[1.0, 2.0]",
        [
            "y = y * V[-1]",
            "y = y + len(V)",
            "y = y + V[0]",
            "y = y + sum(V[-2:])",
            "y = y + (not V)",
        ],
        [
            "V.append(y.sum().item())",
            "V[0] += 1",
            "V.reverse()",
            "V.extend([1.0])",
            "= [*V[1:], 3.0]",
        ],
        ["V.append(i / 2)", "V[-1] = i / 4", "= [3.0, i / 5]", "del V[2:]"],
    ),
    "tensors": Kind(
        "[torch.ones(3), torch.zeros(3)]",
        ["y = y + V[-1]", "y = y + torch.stack(V[:2]).sum(0)", "for t in V[:2]:\n    y = y - t"],
        ["V.append(y * 2)", "V[0] = y", "V.append(y + 1)\nV.pop(0)", "V.insert(0, V.pop())"],
        ["V[0] = torch.full((3,), i / 3)", "V.reverse()", "V.append(torch.ones(3) * i)"],
    ),
    "table": Kind(
        "{'a': 1, 'b': 2.0}",
        [
            "y = y * V['a']",
            "y = y + V.get('c', 5)",
            "y = y + sum(V.values())",
            "y = y + ('c' in V)",
        ],
        ["V['a'] += 1", "V['c'] = y[1].item()", "V.pop('c', None)", "V['a'] = V.pop('a')"],
        ["V['a'] = i", "V.update(c=1.5)", "V.pop('c', None)", "= {'b': 1.0, 'a': i}"],
    ),
    "set": Kind(
        "{1}",
        ["y = y + (2 in V)", "y = y * len(V)"],
        ["V.add(2)", "V.discard(2)"],
        ["V.add(i % 3)", "V.symmetric_difference_update({2})"],
    ),
    "object": Kind(
        "record(1.0)",
        ["y = y * V.size", "y = y + getattr(V, 'extra', 0)"],
        ["V.size += 1", "= record(V.size / 2)", "V.extra = y * 3"],
        ["= record(i / 2)", "V.size = 0.25 * i", "V.extra = 2", "vars(V).pop('extra', None)"],
    ),
    "function": Kind(
        "double",
        ["y = V(y)", "y = sum(map(V, [y, y]))"],
        ["= torch.tanh", "= torch.sin if V is double else double"],
        ["= scaled(i / 2)", "= torch.cos", "= functools.partial(torch.add, other=i)"],
    ),
    "array": Kind(
        "np.ones(3, 'float32')",
        ["y = y + torch.from_numpy(V)", "y = y * torch.tensor(V)", "y = y + float(V[1])"],
        ["torch.from_numpy(V).add_(1)"],
        ["V[:] = i", "= np.full(3, i, 'float32')"],
    ),
}
BRANCHES_ON_DATA = ["y.sum() > -50", "torch.isfinite(y).all()", "y[0].item() > 0", "(y > 9).any()"]
EFFECTS = [
    "print(round(y[0].item(), 1), file=out)",
    "y = y + draws.random()",
    "y = y + next(feed)",
    "y = y + len(y[y > 0].tolist())",
]


class Program(NamedTuple):
    source: str
    branches_on_data: bool
    has_effects: bool
    may_raise: bool


def _indented(text, depth=1):
    return "\n".join("    " * depth + line for line in text.split("\n"))


def _statement(form, holder, name):
    place = holder.place.replace("N", name)
    form = form.replace("V", place)
    if not form.startswith("= "):
        return form
    return holder.store.replace("N", name).format(place=place, new=form[2:])


def generate(seed):
    rng = random.Random(seed)
    lines, loop, setups, seen, arguments, variables = [], [], [], [], [], {"global": [], "": []}
    for name in ("v0", "v1", "v2")[: rng.randint(1, 3)]:
        where, kind = rng.choice([*HOLDERS]), KINDS[rng.choice([*KINDS])]
        holder = HOLDERS[where]
        setup = f"{holder.setup.replace('N =', f'{name} =').replace('N.', f'{name}.')}\n"
        setups.append(setup + _statement(f"= {kind.start}", holder, name))
        is_global = where == "global" or (where != "closure" and rng.random() < 0.5)
        variables["global" if is_global else ""].append(name)
        arguments += [name] * holder.is_argument
        seen.append(holder.place.replace("N", name))
        for forms in (kind.reads, kind.by_step):
            count = rng.choice([0, 1, 1, 2])
            lines += [_statement(form, holder, name) for form in rng.choices(forms, k=count)]
        if rng.random() < 0.7:
            change = _statement(rng.choice(kind.by_loop), holder, name)
            if holder.can_be_replaced and rng.random() < 0.2:
                change = f"kept = {seen[-1]}\n{setup}{_statement('= kept', holder, name)}\n{change}"
            when = rng.choice(["True", "i == 3", "i % 3 == 1", "i > 6"])
            loop.append((f"if {when}:\n{_indented(change)}", holder.is_per_thread))
    rng.shuffle(lines)
    branches, effects, raises = (rng.random() < share for share in (0.15, 0.15, 0.05))
    extras = [rng.choice(EFFECTS)] * effects + ["if x[0] > 1:\n    raise KeyError('no')"] * raises
    for extra in extras:
        lines.insert(rng.randint(0, len(lines)), extra)
    if branches and lines:
        position = rng.randrange(len(lines))
        lines[position] = f"if {rng.choice(BRANCHES_ON_DATA)}:\n{_indented(lines[position])}"

    def declared(skipped=()):
        scopes = (("global", variables["global"]), ("nonlocal", variables[""]))
        return [f"{word} {name}" for word, names in scopes for name in names if name not in skipped]

    elsewhere = rng.random() < 0.2
    here = [change for change, is_per_thread in loop if is_per_thread or not elsewhere]
    there = [change for change, is_per_thread in loop if elsewhere and not is_per_thread]
    parts = [
        *(f"global {name}" for name in variables["global"]),
        *setups,
        f"def step({', '.join(['x', *arguments])}):",
        _indented("\n".join([*declared(arguments), "y = x * 1", *lines, "return y + x"])),
        "def on_other_thread(i):",
        _indented("\n".join([*declared(), *there, "pass"])),
        "def between(i):",
        _indented("\n".join([*declared(), *here, "in_thread(lambda: on_other_thread(i))"])),
        f"return step, between, lambda: [{', '.join(arguments)}], lambda: [{', '.join(seen)}]",
    ]
    source = f"{PRELUDE}\ndef build():\n{_indented(chr(10).join(parts))}\n"
    return Program(source, branches or raises, effects, raises)
