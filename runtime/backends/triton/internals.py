"""All that this package takes from Triton beyond its documented interface. Tried on 3.6 and 3.8."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import compiler as nvidia
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime import interpreter

from ....lowering.triton.code import Code
from ....lowering.triton.target import Target

builder = interpreter.interpreter_builder
Handle = interpreter.TensorHandle
numpy_type: Callable[[Any], Any] = interpreter._get_np_dtype


def gpu_target(target: Target) -> Any:
    if target.platform == "cuda":
        return GPUTarget("cuda", target.capability, target.warp_size)
    return GPUTarget("hip", target.arch, target.warp_size)


def kernel_source(function: Any, code: Code) -> Any:
    aligned = (i for i, name in enumerate(code.signature) if name not in code.unaligned)
    return ASTSource(
        function, code.signature, {}, {(i,): [["tt.divisibility", 16]] for i in aligned}
    )


def binary_files(kernel: Any) -> dict[str, str]:
    """By name, the paths of the files that `kernel_from_files` needs."""
    kept = (".json", ".cubin", ".hsaco")
    return {name: path for name, path in kernel.metadata_group.items() if name.endswith(kept)}


def kernel_from_files(source: Any, paths: dict[str, str], digest: str) -> Any:
    return CompiledKernel(source, paths, digest)


def cuobjdump() -> str:
    return str(triton.knobs.nvidia.cuobjdump.path)


def ptxas_command(kernel: Any) -> list[str]:
    """With the options of Triton's own that bear on registers."""
    capability = kernel.metadata.target.arch
    options = ["-lineinfo", "--fmad=false", "--regAllocOptLevel=2"]
    arch = nvidia.sm_arch_from_capability(capability)
    return [nvidia.get_ptxas(capability).path, *options, f"--gpu-name={arch}"]


def block(data: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    """An interpreter's value. It holds a scalar as an array of one element."""
    if not shape:
        return tl.tensor(Handle(data.reshape(1), dtype), dtype)
    return tl.tensor(Handle(data.reshape(shape), dtype), tl.block_type(dtype, list(shape)))


def pointer(address: int, signature: str) -> Any:
    return block(np.array([address], np.uint64), tl.str_to_ty(signature, None), ())


@functools.cache
def _interpreted_language() -> list[tuple[Any, str, Any]]:
    """What the interpreter replaces in `triton.language`. Finding that out takes milliseconds."""
    scope = interpreter._patch_lang(_interpreted_language.__wrapped__)
    changes = [(owner, name, vars(owner)[name]) for owner, name, _ in scope._changes]
    scope.restore()
    return changes


@contextlib.contextmanager
def interpreting(overrides: dict[str, Any]) -> Iterator[None]:
    """Turns Triton's language, for all threads, to NumPy. `overrides` replace builder methods."""
    unchecked = dataclasses.replace(builder.options, sanitize_overflow=False)
    own = [(builder, name, new) for name, new in (overrides | {"options": unchecked}).items()]
    # The one of Triton 3.6 needs a conversion that NumPy 2.4 has dropped.
    own.append((tl.tensor, "__index__", lambda x: int(x.handle.data.item())))
    scope = interpreter._LangPatchScope()
    try:
        for change in (*_interpreted_language(), *own):
            scope.set_attr(*change)
        yield
    finally:
        scope.restore()
