"""torch's `cond`, `while_loop` and `scan`, as the IR's own branch and loops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...ir import ops
from ...ir.errors import CaptureError, UnsupportedOpError
from ...ir.ops import LoopInputs
from ...ir.ops.strided import Geometry
from ...ir.types import BOOL
from ...ir.value import Value
from .. import internals
from ..binding.trees import map_leaves
from ..dispatch.fallback import all_passed
from ..frames import user_source
from ..recording.recorder import Recorder
from ..scalars.numbers import SYMBOLIC, Number, own_number
from ..tensors.memory import TensorMemory, current_memory
from ..tracking.trackers import current_trackers
from .gradients import attached, gradients
from .regions import Enclosure, Region, as_graphs, have_same_types, refusing_draws, require_checks
from .scan import Tensors, scan

Function = Callable[..., Any]
_OWN_BACKEND = object()


def own_backend(_: Any) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext(_OWN_BACKEND)


def compile_or_record(original: Function, *args: Any, **options: Any) -> Any:
    """With `own_backend`, this leads to `record` where each op calls torch.compile by itself."""
    if options.get("backend") is not _OWN_BACKEND:
        return original(*args, **options)
    return lambda *operands, **kwargs: record(original, args[0], operands, kwargs)


def record(_: Any, operator: Function, args: Sequence[Any], kwargs: Any = None) -> Any:
    """Takes the place of the call to Dynamo that PyTorch makes for each higher-order op."""
    memory = current_memory()
    memory.recorder.begin_op()
    name = internals.higher_order_name(operator)
    if name == "cond":
        return _cond(memory, *args)
    if name == "while_loop":
        return _while_loop(memory, *args[:3])
    if name == "scan":
        return _scan(memory, *args)
    raise UnsupportedOpError(
        f"the higher-order op {name} cannot be captured. Write it as a Python loop, which is "
        "unrolled, or with torch.cond, torch.while_loop or scan.",
        user_source(),
    )


def _cond(
    memory: TensorMemory, predicate: Any, true_fn: Function, false_fn: Function, operands: Any
) -> Any:
    recorder, chosen = memory.recorder, _flag(memory, predicate)
    if (known := recorder.host_values.constant(chosen)) is not None:
        return (true_fn if known else false_fn)(*operands)
    enclosure = Enclosure(memory, current_trackers().python, "torch.cond")
    operands = map_leaves(operands, enclosure.stand_in)
    regions, returned, trees = [Region(), Region()], [], []
    for region, function in zip(regions, (true_fn, false_fn), strict=True):
        with region.recording(recorder):
            result = enclosure.run(function, operands)
            returned.append(_leaves(result))
            region.outputs = [_value(memory, x) for x in returned[-1]]
        trees.append(result)
    if not _agree(memory, *trees):
        first, second = (_describe(memory, x) for x in trees)
        raise CaptureError(
            f"the branches of torch.cond return {first} and {second}. "
            "Make them agree in structure, shape and dtype.",
            user_source(),
        )
    values = _choose(recorder, chosen, regions)
    results = [_like(memory, x, value) for x, value in zip(returned[0], values, strict=True)]
    sources = enclosure.sources_of([*returned[0], *returned[1]])

    def backward(grads: Sequence[Tensor | None]) -> list[Tensor]:
        derived = [Region(list(region.spans)) for region in regions]
        for region, outputs in zip(derived, returned, strict=True):
            with region.recording(recorder):
                found = gradients(outputs, [leaf for _, leaf in sources], grads)
                region.outputs = list(map(memory.read, found))
        pairs = zip(sources, _choose(recorder, chosen, derived), strict=True)
        return [_like(memory, leaf, value) for (_, leaf), value in pairs]

    needs_grad = [any(map(_requires_grad, pair)) for pair in zip(*returned, strict=True)]
    tied = iter(attached(results, needs_grad, [outer for outer, _ in sources], backward))
    return map_leaves(result, lambda x: None if x is None else next(tied))


def _choose(recorder: Recorder, chosen: Value, regions: Sequence[Region]) -> Sequence[Value]:
    """The outputs of one of two regions. The checks of the other one count as passed."""
    count = len(regions[0].outputs)
    checks = [(region, check) for region in regions for check in region.checks]
    if not count and not checks:
        return []
    whole = []
    for region in regions:
        flags = [check.passed if owner is region else ops.constant(True) for owner, check in checks]
        whole.append(replace(region, outputs=[*region.outputs, *flags]))
    operands, graphs = as_graphs(whole)
    values = ops.cond(chosen, operands, *graphs)
    require_checks(recorder, [check for _, check in checks], values[count:])
    return values[:count]


def _while_loop(
    memory: TensorMemory, cond_fn: Function, body_fn: Function, initial: Sequence[Any]
) -> tuple[Any, ...]:
    recorder = memory.recorder
    # After a failed check the values are meaningless, and the loop might never end on them.
    enter = _flag(memory, cond_fn(*initial)) & all_passed(recorder.checks)
    first = [_value(memory, x) for x in initial]
    carried = [ops.placeholder(value.dtype, value.shape) for value in first]
    body = Region()
    with body.recording(recorder), refusing_draws(recorder, "torch.while_loop"):
        given = [_like(memory, x, value) for x, value in zip(initial, carried, strict=True)]
        enclosure = Enclosure(memory, current_trackers().python, "torch.while_loop")
        returned = _leaves(enclosure.run(body_fn, given))
        if not _agree(memory, [*initial], returned):
            before, after = (_describe(memory, x) for x in ([*initial], returned))
            raise CaptureError(
                f"the body of torch.while_loop takes {before} and returns {after}. "
                "Make them agree in number, shape and dtype.",
                user_source(),
            )
        body.outputs = [_value(memory, x) for x in returned]
        again = _flag(memory, enclosure.run(cond_fn, returned))
    with body.recording(recorder):
        flags = [check.passed for check in body.checks]
        body.outputs = [again & all_passed(body.checks), *body.outputs, *flags]
    unread = [ops.placeholder(BOOL) for _ in range(1 + len(flags))]
    operands, (graph,) = as_graphs([body], [unread[0], *carried, *unread[1:]])
    _, *values = ops.while_loop(
        [enter, *first, *[ops.constant(True)] * len(flags), *operands], graph
    )
    require_checks(recorder, body.checks, values[len(first) :])

    source = user_source()

    def backward(_: Sequence[Tensor | None]) -> list[Tensor]:
        raise UnsupportedOpError(
            "a gradient cannot be taken through torch.while_loop. Use a Python loop of fixed "
            "length, with torch.where to stop early, or detach the loop's results.",
            source,
        )

    results = [_like(memory, x, value) for x, value in zip(initial, values, strict=False)]
    sources = [*filter(_requires_grad, initial), *(x for x, _ in enclosure.sources_of(returned))]
    floats = [isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex()) for x in results]
    return tuple(attached(results, floats, sources, backward))


def _scan(
    memory: TensorMemory, combine: Function, initial: list[Tensor], sequences: list[Tensor]
) -> Any:
    trees: list[Any] = []

    def step(carried: Tensors, rows: Tensors, _: Tensors) -> Tensors:
        carry, output = combine(*carried, *rows)
        trees.extend(map_leaves(tree, lambda x: x is not None) for tree in (carry, output))
        leaves = _leaves((carry, output))
        if len(_leaves(carry)) != len(carried) or not all(isinstance(x, Tensor) for x in leaves):
            raise CaptureError(
                "the function given to scan has to return a carry like the one that it takes, "
                "and an output, both made of tensors.",
                user_source(),
            )
        return leaves

    found = iter(scan(memory, step, LoopInputs(initial, sequences, [])))
    return map_leaves(tuple(trees), lambda is_tensor: next(found) if is_tensor else None)


def _requires_grad(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.requires_grad


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(tree, found.append)
    return [leaf for leaf in found if leaf is not None]


def _value(memory: TensorMemory, leaf: Any) -> Value:
    if isinstance(leaf, Tensor):
        return memory.read(leaf)
    if isinstance(leaf, SYMBOLIC):
        return own_number(leaf, memory.recorder).value
    if isinstance(leaf, int | float):
        return ops.constant(leaf)
    raise CaptureError(
        f"torch.cond and torch.while_loop cannot carry a {type(leaf).__name__}. "
        "Use only tensors and numbers.",
        user_source(),
    )


def _agree(memory: TensorMemory, *trees: Any) -> bool:
    """Whether the two have one structure, and tensors and numbers of the same types."""
    kinds = [map_leaves(x, lambda x: (x is None, isinstance(x, Tensor))) for x in trees]
    values = ([_value(memory, leaf) for leaf in _leaves(x)] for x in trees)
    return kinds[0] == kinds[1] and have_same_types(*values)


def _describe(memory: TensorMemory, tree: Any) -> Any:
    def describe(leaf: Any) -> str | None:
        suffix = "" if isinstance(leaf, Tensor) else " number"
        return None if leaf is None else f"{_value(memory, leaf).type}{suffix}"

    return map_leaves(tree, describe)


def _flag(memory: TensorMemory, predicate: Any) -> Value:
    value = _value(memory, predicate)
    if value.size != 1:
        raise RuntimeError(f"a predicate has to have one element, but has shape {value.shape}")
    return ops.cast(ops.reshape(value, ()), BOOL)


def _like(memory: TensorMemory, example: Any, value: Value) -> Any:
    """`value` as a tensor or a number, whichever `example` is."""
    if not isinstance(example, Tensor):
        return Number(value, memory.recorder, next(memory.recorder.ids)).symbolic()
    view = Geometry.contiguous(value.shape, memory.place(example).view.memory_order())
    return memory.new_tensor(value, view, example.device)
