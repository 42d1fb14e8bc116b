"""All that this package takes from Triton beyond its documented interface. Tried on 3.6 and 3.8."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import linecache
import os
import re
import subprocess
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import compiler as nvidia
from triton.compiler import ASTSource, CompiledKernel
from triton.language.extra import libdevice
from triton.runtime import interpreter

from ....ir.types import BFLOAT16, Array
from ....lowering.triton.code import Code, definitions
from ....lowering.triton.target import Target

BINARY_SUFFIXES = (".json", ".cubin", ".hsaco")
"""The files that `kernel_from_files` needs."""
_builder, _Handle = interpreter.interpreter_builder, interpreter.TensorHandle
language_lock = threading.RLock()
"""Held while interpreting, which patches `triton.language`, and while compiling, which reads it."""


def define(code: Code, jit: Callable[[Any], Any], language: Any, libdevice: Any) -> Any:
    text, file = definitions([code]), f"<wholestep {code.digest}>"
    # Triton reads a function's source through `inspect`, and tracebacks show it the same way.
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    names = {"triton": SimpleNamespace(jit=jit), "tl": language, "libdevice": libdevice}
    names["__name__"] = __name__
    exec(compile(text, file, "exec", dont_inherit=True), names)
    return names[code.name]


class _JitFunction(triton.JITFunction):
    _parsing = threading.Lock()

    def parse(self) -> Any:
        with self._parsing:  # In Python 3.11 and 3.12, two threads in `ast.parse` can break it.
            return super().parse()


def gpu_target(target: Target) -> Any:
    if target.platform == "cuda":
        return GPUTarget("cuda", target.capability, target.warp_size)
    return GPUTarget("hip", target.arch, target.warp_size)


def kernel_source(code: Code) -> Any:
    function = define(code, _JitFunction, tl, libdevice)
    aligned = (i for i, name in enumerate(code.signature) if name not in code.unaligned)
    return ASTSource(
        function, code.signature, {}, {(i,): [["tt.divisibility", 16]] for i in aligned}
    )


def files_of(kernel: Any) -> dict[str, str]:
    """The paths of a compiled kernel's files, by their suffix."""
    return {Path(name).suffix: path for name, path in kernel.metadata_group.items()}


def shared_bytes(kernel: Any) -> int:
    return int(kernel.metadata.shared)


def kernel_from_files(source: Any, paths: dict[str, str], digest: str) -> Any:
    return CompiledKernel(source, paths, digest)


def _largest_reported(pattern: str, *command: str) -> int:
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    return max(map(int, re.findall(pattern, done.stdout + done.stderr)))


def spilled_on_nvidia(kernel: Any) -> int:
    """The bytes that each thread spills from its registers."""
    files, cuobjdump = files_of(kernel), triton.knobs.nvidia.cuobjdump.path
    stack = _largest_reported(r"STACK:(\d+)", cuobjdump, "-res-usage", files[".cubin"])
    if not stack or ".ptx" not in files:
        return stack
    # A stack may also hold an array, as for the sine of a huge angle. Only ptxas can tell, given
    # those of Triton's options that affect registers.
    capability = kernel.metadata.target.arch
    ptxas, arch = nvidia.get_ptxas(capability).path, nvidia.sm_arch_from_capability(capability)
    options = "-lineinfo", "--fmad=false", "--regAllocOptLevel=2", f"--gpu-name={arch}"
    command = ptxas, *options, "-v", files[".ptx"], "-o", os.devnull
    return _largest_reported(r"(\d+) bytes spill stores", *command)


def block(data: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    """An array as a value of the interpreter, which holds a scalar as an array of one element."""
    if not shape:
        return tl.tensor(_Handle(data.reshape(1), dtype), dtype)
    return tl.tensor(_Handle(data.reshape(shape), dtype), tl.block_type(dtype, list(shape)))


def contents(value: Any) -> Array:
    return value.handle.data


def pointer(address: int, signature: str) -> Any:
    return block(np.array([address], np.uint64), tl.str_to_ty(signature, None), ())


def _numbers(handle: Any) -> Array:
    """The interpreter keeps a bfloat16 as its bits."""
    is_bits = handle.dtype.scalar == tl.bfloat16
    return handle.data.view(BFLOAT16).astype(np.float32) if is_bits else handle.data


def _cast(source: Any, type: Any, *_: Any) -> Any:
    if type.scalar == tl.bfloat16:
        return _Handle(_numbers(source).astype(BFLOAT16).view(np.uint16), tl.bfloat16)
    return _Handle(_numbers(source).astype(interpreter._get_np_dtype(type)), type.scalar)


def _binary(a: Any, b: Any, op: Callable[..., Array]) -> Any:
    result = op(a.data, b.data)
    if result.dtype == np.bool_:  # The original would label it with its operands' type.
        return _Handle(result, tl.int1)
    return _Handle(result.astype(a.data.dtype, copy=False), a.dtype.scalar)


def _dot(a: Any, b: Any, total: Any, *_: Any) -> Any:
    product = np.matmul(_numbers(a), _numbers(b), dtype=total.data.dtype)
    return _Handle(product + total.data, total.dtype.scalar)


# The builder's methods that access memory, and which of their arguments are pointers and mask.
_ACCESSES = {
    "load": ("create_masked_load", 0, 1),
    "store": ("create_masked_store", 0, 2),
    "atomic": ("create_atomic_rmw", 1, 3),
}


def _checked(check: Callable[[Array, str], None], access: str, *arguments: Any) -> Any:
    method, pointers, mask = _ACCESSES[access]
    check(arguments[pointers].data[arguments[mask].data], access)
    return getattr(type(_builder), method)(_builder, *arguments)


def run_programs(function: Callable[[], None], programs: int) -> None:
    _builder.set_grid_dim(programs, 1, 1)
    for program in range(programs):
        _builder.set_grid_idx(program, 0, 0)
        function()


@functools.cache
def _interpreted_language() -> list[tuple[Any, str, Any]]:
    """What the interpreter replaces in `triton.language`. Finding that out takes milliseconds."""
    scope = interpreter._patch_lang(_interpreted_language.__wrapped__)
    changes = [(owner, name, vars(owner)[name]) for owner, name, _ in scope._changes]
    scope.restore()
    return changes


@contextlib.contextmanager
def interpreting(check: Callable[[Array, str], None]) -> Iterator[None]:
    """Makes Triton's language run on NumPy, in all threads. `check` sees each access's addresses.

    It also mends the interpreter, which truncates to bfloat16 and cannot multiply that type.
    """
    overrides: dict[str, Any] = {"cast_impl": _cast, "create_fp_to_fp": _cast}
    overrides |= {"binary_op": _binary, "create_dot": _dot}
    overrides |= {x[0]: functools.partial(_checked, check, name) for name, x in _ACCESSES.items()}
    overrides["options"] = dataclasses.replace(_builder.options, sanitize_overflow=False)
    own = [(_builder, name, new) for name, new in overrides.items()]
    # Triton 3.6's `__index__` needs a conversion that NumPy 2.4 has dropped.
    own.append((tl.tensor, "__index__", lambda x: int(x.handle.data.item())))
    scope = interpreter._LangPatchScope()
    try:
        for change in (*_interpreted_language(), *own):
            scope.set_attr(*change)
        yield
    finally:
        scope.restore()
