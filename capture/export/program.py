"""From a captured graph to the contents of a file, with the state as it is now."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ir import ops
from ...ir.errors import ArtifactError, GuardError
from ...ir.graph import Input, Role
from ...ir.passes import simplify
from ...ir.program.effects import Store
from ...ir.program.file_form.contents import SEED, Contents, Weight, saved_program, tensor_names
from ...ir.program.file_form.trees import tensors_in
from ...ir.program.guards import Guard, IsState, MismatchError, require
from ...ir.program.origins import Attribute, Fixed, Leaf
from ...ir.program.program import Program
from ...ir.program.signature import Signature
from ...ir.sizes import named_dim
from ..binding.captured import CapturedGraph
from ..binding.modules import checkpoint
from ..binding.optimizers import optimizer_guards
from ..binding.trees import map_leaves
from ..dtypes import ir_dtype
from ..dynamic.graph import DynamicGraph
from ..frames import user_source
from .effects import EffectsAsUpdates
from .named_state import NamedState, random_state, shared_memory
from .saved_graph import SavedGraph, current_leaves
from .trees import saved_argument, saved_result


def export(graph: CapturedGraph) -> tuple[Contents, dict[str, Tensor]]:
    """The file's contents, and views of its tensors. Changes nothing."""
    cases, sizes = [graph], dict[str, int]()
    if isinstance(graph, DynamicGraph):
        cases, sizes = list(graph.cases), dict(graph.example_sizes)
    try:
        with contextlib.ExitStack() as undo:
            for case in cases:
                require(_object_guards(case), current_leaves(case.program))
                # The file starts with the optimizer state that a first call would create.
                for guard in optimizer_guards(case.program):
                    guard.begin_step()
                    undo.callback(guard.end_first_step, completed=False)
            with torch.inference_mode(False):
                return _export(cases, sizes)
    except MismatchError as mismatch:
        raise GuardError(
            f"this graph no longer fits: {mismatch}. Undo that change, or trace it again.",
            user_source(),
        ) from None


def _object_guards(case: CapturedGraph) -> list[Guard]:
    """A file needs none of these: if they hold now and its effects keep them, they always will."""
    return [guard for guard in case.batched_guards if guard.is_about_objects]


def _export(
    cases: Sequence[CapturedGraph], sizes: dict[str, int]
) -> tuple[Contents, dict[str, Tensor]]:
    programs, first = [case.program for case in cases], cases[0].program
    optimizers = [guard.optimizer for x in programs for guard in optimizer_guards(x)]
    state = NamedState(checkpoint(cases[0].modules), optimizers, _rebound_tensors(programs))
    signature = _saved_signature(first)
    saved = [_saved_program(case, signature, state) for case in cases]

    graphs = [graph for case in saved for graph in (case.graph, case.conditions.graph)]
    needed = {x.name for graph in graphs for x in graph.inputs if x.role is not Role.ARGUMENT}
    written = {x.name for graph in graphs for x in graph.inputs if x.value in graph.updates}
    state.require_separate(written)
    state_dict = state.state_dict | _loose_weights(first, state, written)
    needed |= {weight.tensor for weight in state_dict.values()}
    kept = [x for x in state.tensors.values() if x.name in needed]
    contents = Contents(
        saved,
        sizes,
        {x.name: x.type for x in kept},
        state_dict,
        state.param_groups(),
        {name: place for place, name in state.hyperparameters.items() if name in needed},
        random_state() if SEED in needed else None,
        [x.position for x in first.signature.tensor_arguments() if x.autograd],
    )
    return contents, {x.name: x.stored for x in kept}


def _rebound_tensors(programs: Sequence[Program]) -> set[int]:
    """The ids of the tensors that the step replaces by others."""
    found: list[Any] = []
    for program in programs:
        leaves = current_leaves(program)
        for effect in program.effects:
            if isinstance(effect, Store) and not isinstance(effect.target, Attribute):
                map_leaves(effect.target.fetch(leaves), found.append)
    return {id(x) for x in found if isinstance(x, Tensor)}


def _loose_weights(program: Program, state: NamedState, written: set[str]) -> dict[str, Weight]:
    """The `state_dict` entries of tensors in no module. Beside a model, only trained ones count."""
    listed, found = {weight.tensor for weight in state.state_dict.values()}, {}
    for tensor in program.tensors:
        if isinstance(tensor.origin, Fixed):
            weight = state.weight(tensor.origin.tensor, tensor.name)
            is_trained = weight.tensor in written and tensor.metadata.requires_grad
            if weight.tensor not in listed and (is_trained or not listed):
                found[weight.tensor] = weight
    return found


def _saved_signature(program: Program) -> Signature:
    """A positional argument is named after the first of its tensors whose name is still free."""
    args, kwargs = program.signature.structure
    positional = [*map(saved_argument, args)]
    keywords = [(name, saved_argument(tree)) for name, tree in kwargs]
    named = {x.origin.index: x.name for x in program.tensors if isinstance(x.origin, Leaf)}
    names: list[str] = []
    for position, tree in enumerate(positional):
        own = (named[index] for _, index in tensors_in(tree, "") if index in named)
        numbered = (f"arg{position}" + "_" * count for count in itertools.count())
        taken = {*names, *dict(keywords)}
        names.append(next(name for name in itertools.chain(own, numbered) if name not in taken))
    return Signature((positional, keywords), names)


def _arguments(program: Program, names: dict[int, str]) -> list[Input]:
    tensors, dimensions = list(program.signature.tensor_arguments()), program.dimensions
    shapes = [list(x.shape) for x in tensors]
    if dimensions is not None:
        for position, axis, name, _ in dimensions.axes:
            shapes[position][axis] = named_dim(name, dimensions.example[name])
    return [
        Input(ops.placeholder(ir_dtype(x.dtype), shape), Role.ARGUMENT, names[x.position])
        for x, shape in zip(tensors, shapes, strict=True)
    ]


def _saved_program(case: CapturedGraph, signature: Signature, state: NamedState) -> Program:
    program = case.program
    _require_no_shared_arguments(program)
    saved = SavedGraph(program, state, _arguments(program, tensor_names(signature)))
    EffectsAsUpdates(saved, _object_guards(case)).add_all()
    result = saved_result(program.result, saved)
    graph = saved.graph() if program.dimensions else simplify(saved.graph())
    return saved_program(
        signature, graph, saved.conditions(), result, saved.write_backs, program.dimensions
    )


def _require_no_shared_arguments(program: Program) -> None:
    if any(isinstance(guard, IsState) for guard in program.guards):
        raise ArtifactError(
            "one of the step's arguments is also a tensor that it reaches by itself, such as a "
            "parameter. Leave that argument out, and trace again."
        )
    for first, second, _ in program.overlaps:
        pair = program.tensors[first], program.tensors[second]
        if any(tensor.per_call for tensor in pair):
            raise shared_memory(pair[0].name, pair[1].name)
