"""Finds where gradients enter a captured call, and where they leave it."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...ir.errors import CaptureError
from ...ir.program.tensors import TensorRecipe
from ...ir.types import Order
from .. import internals
from ..binding.trees import plain_attributes
from ..frames import user_source
from ..tensors.captured import CapturedTensor
from ..tensors.cells import External
from ..tensors.memory import TensorMemory
from ..tracking.gradients import Gradients
from .captured import Kind, Root, View


class _FromOutside(torch.autograd.Function):
    """Gives a stand-in a history, so that it may be written in place as the argument may."""

    @staticmethod
    def forward(ctx: Any, leaf: CapturedTensor, memory: TensorMemory) -> Tensor:
        return memory.tensor_at(leaf.place)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return *gradients, None


class GradientBoundary:
    """Refers to each tensor by its index in `recipes`, and appends recipes for inputs."""

    def __init__(self, memory: TensorMemory, gradients: Gradients) -> None:
        self._memory, self._gradients = memory, gradients
        self.first_node = internals.forward_sequence_number() + 1
        self.recipes: list[TensorRecipe] = []
        self.roots: list[tuple[Tensor, Root]] = []
        self.views: list[View] = []
        self.written_state: list[int] = []
        self._given: dict[External, tuple[Tensor, Any]] = {}
        """What the step got for each argument, and its `grad_fn` at that time."""
        self._returned_leaves: dict[int, int] = {}
        self._fetched: dict[External, int] = {}

    def argument(self, external: External, stand_in: CapturedTensor) -> Tensor:
        given = stand_in
        if external.had_history:
            assert external.real is not None
            with torch.inference_mode(False), torch.enable_grad():
                given = _FromOutside.apply(stand_in, self._memory)
            vars(given).update(plain_attributes(external.real) | vars(given))
        self._given[external] = given, given.grad_fn
        return given

    def find_roots(self, results: Sequence[Tensor], recipes: Sequence[TensorRecipe]) -> None:
        self.recipes = list(recipes)
        self._find_results(results)
        self._find_written()

    def target(self, source: Tensor) -> tuple[int, Order] | None:
        """The recipe and the memory order of a tensor that wants its gradient."""
        if not source.requires_grad:  # The step has frozen it since.
            return None
        if id(source) in self._returned_leaves:
            return self._returned_leaves[id(source)], None
        external = self._gradients.find_owner(source)
        return None if external is None else (self._fetch(external), external.order)

    def all_that_require_grad(self) -> list[int]:
        """All possible targets. A refusal needs an edge to each, or `autograd.grad` skips it."""
        found = [x for x in self._memory.externals.all if self._enters_with_grad(x)]
        return [*map(self._fetch, found), *self._returned_leaves.values()]

    def require_separate_writes(self) -> None:
        """Refuses a write to memory that two inputs share, since autograd cannot see that."""
        externals = self._memory.externals
        for external in [x for x in externals.all if x.written]:
            sharing = [external, *externals.note_write(external)]
            tensors = [x for x in map(self._tensor_of, sharing) if x is not None]
            if len(sharing) > 1 and any(x.grad_fn is not None for x in tensors):
                raise CaptureError(
                    "the compiled code writes to memory that two of its inputs share, and one of "
                    "them has a grad_fn. Pass in the base, and take the views inside.",
                    user_source(),
                )

    def _enters_with_grad(self, external: External) -> bool:
        tensor = self._tensor_of(external)
        if tensor is None or not tensor.requires_grad:
            return False
        return tensor.is_leaf or external.had_history

    def _tensor_of(self, external: External) -> Tensor | None:
        """The tensor whose history autograd has followed."""
        return self._given[external][0] if external in self._given else external.real

    def _fetch(self, external: External) -> int:
        if external not in self._fetched:
            self._fetched[external] = len(self.recipes)
            self.recipes.append(TensorRecipe(external.origin, autograd="base's"))
        return self._fetched[external]

    def _find_results(self, results: Sequence[Tensor]) -> None:
        found = []
        for index, (tensor, recipe) in enumerate(zip(results, self.recipes, strict=True)):
            is_new = isinstance(recipe.base, int)
            if recipe.autograd == "leaf":
                self._returned_leaves[id(tensor)] = index
            if recipe.autograd not in ("refuses", "base's") or (recipe.view is None and not is_new):
                continue
            place = self._memory.place(tensor)
            external = None if is_new else place.cell.external
            base = None if external is None else self._tensor_of(external)
            if base is not None and _is_plain_view(tensor, base):
                self.recipes[index] = replace(recipe, autograd="base's")
            else:
                self.recipes[index] = replace(recipe, autograd="none")
                found.append((index, tensor, place, is_new))
        sharing = collections.defaultdict(list)
        for index, tensor, place, _ in found:
            sharing[place.cell].append((index, tensor))
        for index, tensor, place, is_new in found:
            sharers = sharing[place.cell]
            if is_new and len(sharers) > 1 and index == sharers[0][0]:
                self._find_views(sharers, [x for _, x, _, _ in found])
            if not any(index in view for view in self.views):
                kind = Kind.RESULT if is_new and len(sharers) == 1 else Kind.ALIAS
                self.roots.append((tensor, Root(index, kind, place.view.memory_order())))

    def _find_views(self, sharers: list[tuple[int, Tensor]], results: list[Tensor]) -> None:
        """If these results are plain views of one tensor, makes that the root in their place."""
        first, tensor = sharers[0]
        base = internals.base_of(tensor) if internals.is_view(tensor) else tensor
        views = [(index, x) for index, x in sharers if x is not base]
        recipe = self.recipes[first]
        if base is None or base.grad_fn is None or recipe.view is None or base.is_conj():
            return
        if not all(_is_plain_view(x, base) and _is_alike(x, base) for _, x in views):
            return
        # The gradient of such a view would lack the part from its uses inside the call.
        if _any_is_used([x for _, x in views], results, self.first_node):
            return
        geometry = self._memory.place(base).view
        root = next((index for index, x in sharers if x is base), len(self.recipes))
        if root == len(self.recipes):
            self.recipes.append(replace(recipe, view=geometry))
        self.roots.append((base, Root(root, Kind.RESULT, geometry.memory_order())))
        self.views += [View(index, root) for index, _ in views]

    def _find_written(self) -> None:
        """Finds the inputs to which an in-place op has given a new `grad_fn`."""
        for external in self._memory.externals.all:
            tensor = self._tensor_of(external) if external.written else None
            if tensor is None or tensor.grad_fn is None:
                continue
            if not self._gradients.awaits_backward(tensor):
                continue
            if external not in self._given:
                if internals.sequence_number(tensor.grad_fn) >= self.first_node:
                    self.written_state.append(self._fetch(external))
            elif tensor.grad_fn is not self._given[external][1]:
                root = Root(self._fetch(external), Kind.WRITTEN_ARGUMENT, external.order)
                self.roots.append((tensor, root))


def _is_alike(view: Tensor, base: Tensor) -> bool:
    return view.dtype == base.dtype and not view.is_conj()


def _any_is_used(tensors: Sequence[Tensor], results: Sequence[Tensor], first_node: int) -> bool:
    """Whether any result is computed from one of these tensors."""
    edges = {(x.grad_fn, x.output_nr) for x in tensors}
    pending: list[Any] = [x.grad_fn for x in results]
    seen = set(pending)
    for node in pending:
        if not edges.isdisjoint(node.next_functions):
            return True
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                pending += [child] * (internals.sequence_number(child) >= first_node)
    return False


def _is_plain_view(tensor: Tensor, base: Tensor) -> bool:
    """Whether its gradient is that of a view of `base`, with no custom function or hook between."""
    if internals.base_of(tensor) is not base or internals.has_hooks(tensor) or tensor.retains_grad:
        return False
    node: Any = tensor.grad_fn
    while node is not base.grad_fn and internals.accumulated_leaf(node) is not base:
        if isinstance(node, torch.autograd.function.BackwardCFunction) or not node.next_functions:
            return False
        node = node.next_functions[0][0]
    return True
