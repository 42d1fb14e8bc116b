"""A saved program for others to run: as StableHLO, and as part of the caller's JAX function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ...ir.errors import DeviceError, GuardError
from ...ir.graph import Check, Graph, Input, Role
from ...ir.passes.checks import ALL_PASSED, gate_on_checks
from ...ir.program.file_form.trees import Record
from ...ir.program.program import Program
from ...ir.program.trees import builder
from ...ir.types import Array, DType
from ...lowering.xla import jax_function, prepare
from .conversion import from_array

jax.tree_util.register_pytree_node(
    Record,
    lambda record: (list(record.values()), tuple(record)),
    lambda keys, values: Record(zip(keys, values, strict=True)),
)


def _exported(graph: Graph, read: Callable[[str], Array] | None) -> tuple[Any, list[Input]]:
    """The program and its parameters. With `read`, state that is never written is a constant.

    It returns the outputs, a status if the graph has checks, and the new contents of written state.
    """
    function = jax_function(prepare(gate_on_checks(graph) if graph.checks else graph, "xla"))
    constants = {
        entry: np.array(read(entry.name))
        for entry in graph.inputs
        if read is not None and entry.role is Role.STATE and entry.value not in graph.updates
    }
    parameters = [x for role in Role for x in graph.inputs if x.role is role and x not in constants]

    def main(*arrays: Any) -> list[Any]:
        found = dict(zip(parameters, arrays, strict=True))
        found |= {entry: jax.numpy.asarray(array) for entry, array in constants.items()}
        return function(*(found[entry] for entry in graph.inputs))

    types = [jax.ShapeDtypeStruct(x.value.shape, x.value.dtype) for x in parameters]
    with jax.enable_x64(True):
        return jax.export.export(jax.jit(main, keep_unused=True))(*types), parameters


def portable_stablehlo(graph: Graph) -> bytes:
    """Versioned bytecode. All state is among its parameters, since the file holds it already."""
    return bytes(_exported(graph, None)[0].mlir_module_serialized)


def stablehlo_text(graph: Graph, read: Callable[[str], Array]) -> str:
    exported, parameters = _exported(graph, read)
    names = {entry.value: entry.name for entry in graph.inputs}
    results = [f"output {index}" for index in range(len(graph.outputs))]
    results += ["status"] * bool(graph.checks) + [f"new {names[x]}" for x in graph.updates]
    return (
        f"// parameters: {', '.join(entry.name for entry in parameters)}\n"
        f"// results: {', '.join(results)}\n{exported.mlir_module()}"
    )


def call_under_jax(program: Program, values: Sequence[Any], read: Callable[[str], Array]) -> Any:
    """Exported first, so that 64-bit values within it stay wide under any setting of JAX."""
    graph = program.graph
    if graph.updates or program.write_backs or graph.inputs_of(Role.NUMBER):
        raise DeviceError(
            "this program updates state, writes an argument or draws random numbers, which under "
            "jax.jit would happen only once. Call it outside, or save a model in eval() mode."
        )
    arguments = [entry for entry in graph.inputs if entry.role is Role.ARGUMENT]
    for entry in arguments:
        _require_wide_enough(entry.value.dtype, f"argument {entry.name}")
    for index, output in enumerate(graph.outputs):
        _require_wide_enough(output.dtype, f"output {index}")
    outputs = list(_exported(graph, read)[0].call(*map(_conformed, values, arguments)))
    if graph.checks:
        jax.debug.callback(functools.partial(_raise_if_failed, graph.checks), outputs.pop())
    return builder(program.result, as_number=lambda x: x.reshape(()))(outputs, outputs)


def _require_wide_enough(dtype: DType, what: str) -> None:
    if (narrowed := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        raise DeviceError(
            f"the program needs 64 bits: {what} is {dtype}, which this JAX would narrow to "
            f"{narrowed}. Call the jitted function under `with jax.enable_x64(True):`, or set "
            "jax_enable_x64."
        )


def _conformed(value: Any, entry: Input) -> Any:
    dtype = entry.value.dtype
    if not isinstance(value, jax.core.Tracer):
        return from_array(value, dtype, entry.name)
    if value.dtype.kind != dtype.kind or not np.can_cast(value.dtype, dtype):
        raise GuardError(
            f"the dtype of argument {entry.name} changed from {dtype} to {value.dtype}. "
            f"Convert it with .astype('{dtype}')."
        )
    return value.astype(dtype)


def _raise_if_failed(checks: Sequence[Check], status: Any) -> None:
    if int(status) != ALL_PASSED:
        raise checks[int(status)].error()
