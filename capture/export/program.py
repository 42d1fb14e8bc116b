"""From a captured graph to the contents of a file, with the state as it is now."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...ir import ops
from ...ir.errors import ArtifactError, GuardError
from ...ir.graph import Input, Role
from ...ir.passes import simplify
from ...ir.program.file_form.contents import SEED, Case, Contents, Parameter, Tree, tensor_names
from ...ir.sizes import named_dim
from ...ir.sizes.dimensions import Dimensions
from ..binding import effects
from ..binding.captured import CapturedGraph
from ..binding.modules import checkpoint
from ..binding.origins import Fixed, Leaf
from ..binding.slots import MismatchError
from ..binding.trees import map_leaves
from ..dtypes import ir_dtype
from ..frames import user_source
from .holdings import Holdings, random_state, shared_memory
from .trees import argument_tree, result_tree
from .wiring import Wiring
from .writes import ComputedNumber, Writes


class _Output(NamedTuple):
    position: int

    def item(self) -> ComputedNumber:
        return ComputedNumber(self.position)


def export(graph: CapturedGraph) -> tuple[Contents, dict[str, Tensor]]:
    """The program, and views of its tensors. Changes nothing."""
    cases: Sequence[tuple[CapturedGraph, Dimensions | None]]
    cases = [(x.captured, x.dimensions) for x in getattr(graph, "cases", ())] or [(graph, None)]
    captures = [captured for captured, _ in cases]
    try:
        with _optimizer_state_created(captures):
            return _export(cases, getattr(graph, "example_sizes", {}))
    except MismatchError as mismatch:
        raise GuardError(
            f"this graph no longer fits: {mismatch}. Undo that change, or trace it again.",
            user_source(),
        ) from None


@contextlib.contextmanager
def _optimizer_state_created(captures: Sequence[CapturedGraph]) -> Iterator[None]:
    """As a first call would create it. It is taken away again."""
    with contextlib.ExitStack() as stack, torch.inference_mode(False):
        for captured in captures:
            captured.assumptions.objects.require()
            for guard in captured.assumptions.optimizers:
                guard.match()
                stack.callback(guard.end_first_step, False)
        yield


def _export(
    cases: Sequence[tuple[CapturedGraph, Dimensions | None]], sizes: dict[str, int]
) -> tuple[Contents, dict[str, Tensor]]:
    captures = [captured for captured, _ in cases]
    first = captures[0]
    optimizers = [guard.optimizer for x in captures for guard in x.assumptions.optimizers]
    holdings = Holdings(checkpoint(first.modules), optimizers, _rebound_tensors(captures))
    parameters = _parameters(first)
    names = tensor_names(parameters)
    saved = [_case(captured, dimensions, holdings, names) for captured, dimensions in cases]

    graphs = [graph for case in saved for graph in (case.graph, case.conditions)]
    needed = {x.name for graph in graphs for x in graph.inputs if x.role is not Role.ARGUMENT}
    written = {x.name for graph in graphs for x in graph.inputs if x.value in graph.updates}
    holdings.require_separate(written)
    state_dict = holdings.state_dict | _loose_weights(first, holdings, written)
    needed |= {weight.tensor for weight in state_dict.values()}
    held = [x for x in holdings.tensors if x.name in needed]
    contents = Contents(
        parameters,
        saved,
        sizes,
        {x.name: x.type for x in held},
        state_dict,
        holdings.param_groups(),
        {name: place for name, place in holdings.hyperparameters.items() if name in needed},
        random_state() if SEED in needed else None,
        [index for index, described in enumerate(_argument_tensors(first)) if described[4]],
    )
    return contents, {x.name: x.stored for x in held}


def _rebound_tensors(captures: Sequence[CapturedGraph]) -> set[int]:
    """The ids of the tensors that the step puts others in place of."""
    found: list[Any] = []
    for effect in (effect for captured in captures for effect in captured.effects):
        if isinstance(effect, effects.SetSlot):
            map_leaves(effect.slot.get(), found.append)
        elif isinstance(effect, effects.SetOptimizerEntry):
            map_leaves(effect.entry.container().get(effect.entry.key), found.append)
    return {id(x) for x in found if isinstance(x, Tensor)}


def _loose_weights(
    captured: CapturedGraph, holdings: Holdings, written: set[str]
) -> dict[str, Any]:
    """Tensors of no module. Beside a model, only those that are trained join its keys."""
    listed, found = {weight.tensor for weight in holdings.state_dict.values()}, {}
    for tensor in captured.tensors:
        if isinstance(tensor.origin, Fixed):
            weight = holdings.weight(tensor.origin.tensor, tensor.name)
            is_trained = weight.tensor in written and tensor.traits.requires_grad
            if weight.tensor not in listed and (is_trained or not listed):
                found[weight.tensor] = weight
    return found


def _parameters(captured: CapturedGraph) -> list[Parameter]:
    (args, kwargs), positions = captured.assumptions.arguments, itertools.count()
    named = {x.origin.index: x.name for x in captured.tensors if isinstance(x.origin, Leaf)}
    parameters: list[Parameter] = []
    for position, structure in enumerate(args):
        tree = argument_tree(structure, positions)
        own = (named.get(index) for index in tensor_names([Parameter("", tree, False)]))
        taken = {*(x.name for x in parameters), *(name for name, _ in kwargs), None}
        name = next((name for name in own if name not in taken), None) or f"arg{position}"
        parameters.append(Parameter(name, tree, False))
    return parameters + [Parameter(name, argument_tree(x, positions), True) for name, x in kwargs]


def _tensors_in(structures: Iterable[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
    for structure in structures:
        if structure[0] == "container":
            yield from _tensors_in(structure[2])
        elif structure[0] == "tensor":
            yield structure


def _argument_tensors(captured: CapturedGraph) -> list[tuple[Any, ...]]:
    """What `Flattened.describe` gave for each, in the order of their positions."""
    args, kwargs = captured.assumptions.arguments
    return list(_tensors_in([*args, *(structure for _, structure in kwargs)]))


def _arguments(
    captured: CapturedGraph, dimensions: Dimensions | None, names: dict[int, str]
) -> list[Input]:
    described = _argument_tensors(captured)
    shapes = [list(x[1]) for x in described]
    if dimensions is not None:
        for position, axis, name, _ in dimensions.axes:
            shapes[position][axis] = named_dim(name, dimensions.example[name])
    return [
        Input(ops.placeholder(ir_dtype(x[2]), shapes[index]), Role.ARGUMENT, names[index])
        for index, x in enumerate(described)
    ]


def _case(
    captured: CapturedGraph,
    dimensions: Dimensions | None,
    holdings: Holdings,
    names: dict[int, str],
) -> Case:
    _require_no_shared_arguments(captured)
    wiring = Wiring(captured, holdings, _arguments(captured, dimensions, names))
    outputs: Any = list(map(_Output, range(len(captured.ir.outputs))))
    result, *values = captured.build(wiring.stand_ins, outputs)
    Writes(wiring).fold(values)

    def leaf(value: Any) -> Tree | None:
        if isinstance(value, ComputedNumber):
            return ["number", wiring.output(captured.ir.outputs[value])]
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return ["tensor", wiring.output(ops.constant(value))]
        return (
            ["tensor", wiring.output(wiring.value(value))] if id(value) in wiring.recipes else None
        )

    tree = result_tree(result, leaf)
    graph = wiring.graph() if dimensions else simplify(wiring.graph())
    return Case(graph, wiring.conditions(), tree, wiring.written, dimensions)


def _require_no_shared_arguments(captured: CapturedGraph) -> None:
    if captured.assumptions.pinned:
        raise ArtifactError(
            "one of the step's arguments is also a tensor that it reaches by itself, such as a "
            "parameter. Leave that argument out, and trace again."
        )
    for first, second, _ in captured.assumptions.overlaps:
        pair = captured.tensors[first], captured.tensors[second]
        if any(tensor.per_call for tensor in pair):
            raise shared_memory(pair[0].name, pair[1].name)
