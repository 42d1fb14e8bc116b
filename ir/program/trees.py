"""Nested Python values as data: a call's arguments, its result, and what its effects store.

The nodes are tuples because a call's arguments are compared with a signature on every call. So two
kinds of node that can stand in a signature must never have equal fields.
"""

from __future__ import annotations

import collections
import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..types import DType, Shape
from .origins import MISSING


class TensorAt(NamedTuple):
    """In a signature, a position among the call's tensors. Elsewhere, one among the recipes."""

    position: int

    def __str__(self) -> str:
        return f"tensor {self.position}"


class TensorArgument(NamedTuple):
    """The first mention of a tensor in a signature, with all that the graph assumes of it."""

    position: int
    shape: Shape
    dtype: Any
    device: Any
    autograd: object
    """False if it does not require grad. Else whether it is a leaf, and whether it has hooks."""
    attributes: dict[str, Any] | None

    def __str__(self) -> str:
        grad = " requiring grad" if self.autograd else ""
        return f"tensor {self.position} <{self.dtype}{list(self.shape)} on {self.device}{grad}>"


class ObjectAt(NamedTuple):
    """A position among the objects that each call looks up. Only their types are assumed."""

    position: int
    type: type

    def __str__(self) -> str:
        return f"any {self.type.__name__}"


class NumberAt(NamedTuple):
    """The graph's output at this position, as a Python number."""

    position: int
    numpy_type: type | None = None
    """Set if it is to be one of NumPy's scalars. A file has only plain numbers."""

    def __str__(self) -> str:
        return f"output {self.position}.item()"


class Constant(NamedTuple):
    """A value that is compared with `==`. Its type tells 1 from True."""

    type: type
    value: Any

    @staticmethod
    def of(value: Any) -> Constant:
        return Constant(type(value), value)

    def __str__(self) -> str:
        return repr(self.value)


class Copy(NamedTuple):
    """A mutable value, such as an array, of which each call makes a copy of its own."""

    value: Any

    def __str__(self) -> str:
        return f"a copy of a {type(self.value).__name__}"


class Spelled(NamedTuple):
    """A value that is compared by its text, which tells -0.0 from 0.0 and makes NaN equal NaN."""

    type: type | None
    text: str

    def __str__(self) -> str:
        return self.text


class ArrayArgument(NamedTuple):
    """A NumPy array, which is compared by its contents."""

    data: bytes
    """First, since a dtype that is compared with another node's field tries to parse it."""
    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return "a NumPy array"


class Identical:
    """An object, such as a module, that has to be this very one."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identical) and self.value is other.value

    def __str__(self) -> str:
        if self.value is MISSING:
            return "nothing"
        return f"the {type(self.value).__name__} at {id(self.value):#x}"


class Absorbed(NamedTuple):
    """An argument, such as a module, whose tensors have become a saved program's own state."""

    class_name: str

    def __str__(self) -> str:
        return f"None in place of a {self.class_name}"


class Container(NamedTuple):
    kind: Any
    """Equal for two containers exactly when they differ at most in their children."""
    children: Sequence[Any]
    rebuild: Callable[[list[Any]], Any]
    """Makes one from its children. A call's arguments have `list`, so that they can be equal."""

    def __str__(self) -> str:
        kind = self.kind.__name__ if isinstance(self.kind, type) else self.kind
        return f"{kind}({', '.join(map(str, self.children))})"


Tree: TypeAlias = (
    TensorAt
    | TensorArgument
    | ObjectAt
    | NumberAt
    | Constant
    | Copy
    | Spelled
    | ArrayArgument
    | Identical
    | Absorbed
    | Container
)
Builder: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], Any]
"""Makes a Python value from the tensors that a call has built and the graph's outputs.

For an ObjectAt, the call's objects follow the tensors, in reverse."""
_item = operator.methodcaller("item")


def leaves_of(tree: Tree) -> Iterator[Tree]:
    if isinstance(tree, Container):
        for child in tree.children:
            yield from leaves_of(child)
    else:
        yield tree


def map_tree(tree: Tree, change: Callable[[Tree], Tree]) -> Tree:
    if isinstance(tree, Container):
        return tree._replace(children=[map_tree(child, change) for child in tree.children])
    return change(tree)


def builder(tree: Tree, as_number: Callable[[Any], Any] = _item) -> Builder:
    """Walks the tree once, so that calls need not. `as_number` is used in place of `.item()`.

    A node that occurs twice in the tree gives one object, as the step did.
    """
    counts = collections.Counter(map(id, _made_anew(tree)))
    shared = {key for key, count in counts.items() if count > 1}
    build = _builder(tree, as_number, shared)
    return (lambda tensors, outputs: build(tensors, [*outputs, {}])) if shared else build


def _made_anew(tree: Tree) -> Iterator[Tree]:
    if isinstance(tree, Container | Copy):
        yield tree
    for child in tree.children if isinstance(tree, Container) else ():
        yield from _made_anew(child)


def _builder(tree: Tree, as_number: Callable[[Any], Any], shared: set[int]) -> Builder:
    if (key := id(tree)) in shared:
        build = _builder(tree, as_number, shared - {key})

        def once(tensors: Sequence[Any], outputs: Sequence[Any]) -> Any:
            built = outputs[-1]
            return built[key] if key in built else built.setdefault(key, build(tensors, outputs))

        return once
    match tree:
        case TensorAt(position):
            return lambda tensors, outputs: tensors[position]
        case ObjectAt(position, _):
            return lambda tensors, outputs: tensors[~position]
        case NumberAt(position, None):
            return lambda tensors, outputs: as_number(outputs[position])
        case NumberAt(position, type() as numpy_type):
            return lambda tensors, outputs: numpy_type(as_number(outputs[position]))
        case Constant(_, value):
            return lambda tensors, outputs: value
        case Copy(value):
            return lambda tensors, outputs: copy.copy(value)
        case Container(_, children, rebuild):
            parts = [_builder(child, as_number, shared) for child in children]
            return lambda tensors, outputs: rebuild([part(tensors, outputs) for part in parts])
    raise TypeError(f"{tree} can describe an argument, but cannot be built")
