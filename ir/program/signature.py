"""The arguments that a program takes, and the words for how a call differs from them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from ..types import Shape
from .guards import MismatchError
from .origins import Slot
from .trees import ArrayArgument, Container, TensorArgument, TensorAt, Tree, leaves_of, map_tree

Structure: TypeAlias = tuple[list[Tree], list[tuple[str, Tree]]]
"""A call's positional and keyword arguments, but for the contents of their tensors."""


class Rebound(NamedTuple):
    """A slot that the step reads, and that it or its caller rebinds. It is one more argument."""

    slot: Slot
    tree: Tree


@dataclass(frozen=True, eq=False)
class Signature:
    structure: Structure
    names: Sequence[str] = ()
    """Names for the positional arguments, if a call may also give them as keywords."""
    rebound: Sequence[Rebound] = ()
    strides: Sequence[Shape] = ()
    """Those that each of the call's tensors had at capture."""
    needs_strides: bool = False
    """Whether a result or a write depends on how the arguments lie in memory."""
    fixed_objects: Mapping[int, Any] | None = None
    """Set if a call looks up objects. By id, those that the step reaches in any case.

    The two kinds must stay apart, or a write through one would be missed in the other."""

    @property
    def parameters(self) -> dict[str, Tree]:
        """Each argument by its name, the positional ones first."""
        positional, keywords = self.structure
        names = self.names or [f"arg{position}" for position in range(len(positional))]
        return dict([*zip(names, positional, strict=True), *keywords])

    def tensor_arguments(self) -> Iterator[TensorArgument]:
        """The distinct tensors among the arguments, in the order of their positions."""
        positional, keywords = self.structure
        for tree in (*positional, *(tree for _, tree in keywords)):
            yield from (leaf for leaf in leaves_of(tree) if isinstance(leaf, TensorArgument))

    def require_strides(
        self, tensors: Sequence[Any], strides: Sequence[Shape], any_order: bool
    ) -> None:
        """Raises MismatchError unless the program serves tensors that lie in memory like these."""
        if strides == self.strides or (any_order and not self.needs_strides):
            return
        triples = zip(tensors, strides, self.strides, strict=True)
        alike = (a == b or _layout(x.shape, a) == _layout(x.shape, b) for x, a, b in triples)
        if self.needs_strides or not all(alike):
            raise MismatchError("the strides of an argument changed")

    def with_shapes(self, shape_of: Callable[[TensorArgument], Shape]) -> Signature:
        def resized(leaf: Tree) -> Tree:
            return leaf._replace(shape=shape_of(leaf)) if isinstance(leaf, TensorArgument) else leaf

        positional, keywords = self.structure
        positional = [map_tree(tree, resized) for tree in positional]
        keywords = [(name, map_tree(tree, resized)) for name, tree in keywords]
        rebound = [Rebound(slot, resized(tree)) for slot, tree in self.rebound]
        return replace(self, structure=(positional, keywords), rebound=rebound)

    def __str__(self) -> str:
        names, count = list(self.parameters), len(self.structure[0])
        return ", ".join([*names[:count], *["*"] * (len(names) > count), *names[count:]])


def _layout(shape: Shape, strides: Shape) -> list[tuple[bool, bool]]:
    """All that PyTorch's ops make of strides: their order, and which axes follow on with no gap.

    It leaves out how wide a gap is, which changes with each `tokens[:, -8:]` of a growing text.
    """
    marks = (0, 1, *strides, *map(operator.mul, shape, strides))
    return [(stride < mark, stride == mark) for stride in strides for mark in marks]


class ArgumentMismatchError(MismatchError):
    """Takes the old and the new structure. It is worded lazily, as most lead to another variant."""

    def __str__(self) -> str:
        (old_args, old_kwargs), (new_args, new_kwargs) = self.args
        if len(old_args) != len(new_args):
            return f"the number of arguments changed from {len(old_args)} to {len(new_args)}"
        old_names, new_names = ([name for name, _ in x] for x in (old_kwargs, new_kwargs))
        if old_names != new_names:
            return f"the keyword arguments changed from {old_names} to {new_names}"
        old, new = [*enumerate(old_args), *old_kwargs], [*enumerate(new_args), *new_kwargs]
        pairs = ((key, a, b) for (key, a), (_, b) in zip(old, new, strict=True) if a != b)
        key, a, b = next(pairs)
        return difference(f"argument {key!r}", a, b)


def difference(label: str, old: Tree, new: Tree) -> str:
    """Names the first difference between two unequal trees of a signature."""
    if isinstance(old, TensorAt) or isinstance(new, TensorAt):
        negation = "" if isinstance(new, TensorAt) else "not "
        return f"{label} is now {negation}the same tensor as another"
    if isinstance(old, TensorArgument) and isinstance(new, TensorArgument):
        return _tensor_difference(label, old, new)
    if isinstance(old, Container) and isinstance(new, Container):
        if old.kind != new.kind or len(old.children) != len(new.children):
            return f"the type, keys or length of {label} changed"
        pairs = enumerate(zip(old.children, new.children, strict=True))
        return next(difference(f"{label}[{i}]", a, b) for i, (a, b) in pairs if a != b)
    if isinstance(old, ArrayArgument) and isinstance(new, ArrayArgument):
        return f"{label} changed"
    briefly = {TensorArgument: "a tensor", Container: "a container"}
    before, after = (briefly.get(type(tree), tree) for tree in (old, new))
    return f"{label} changed from {before} to {after}"


def _tensor_difference(label: str, old: TensorArgument, new: TensorArgument) -> str:
    for name in ("shape", "dtype", "device"):
        if (a := getattr(old, name)) != (b := getattr(new, name)):
            a, b = (tuple(x) if name == "shape" else x for x in (a, b))
            return f"the {name} of {label} changed from {a} to {b}"
    if old.autograd == new.autograd:
        return f"the class or the attributes of {label} changed"
    return f"requires_grad, the history or the hooks of {label} changed"
