"""Compiles kernels for a target, which needs no GPU, and stores and inspects the binaries."""

from __future__ import annotations

import base64
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ....ir.errors import DeviceError
from ....lowering.triton.code import Code
from ....lowering.triton.target import Target
from . import internals
from .loading import define, language_lock

Stored = Mapping[str, Mapping[str, str]]
"""By a kernel's digest and a file's suffix, the file in base 64."""
_MAX_THREADS = 16
_MAX_REGISTERS = 255


def _source(code: Code) -> Any:
    return internals.kernel_source(define(code, internals.JitFunction, tl, libdevice), code)


def _compile(code: Code, source: Any, target: Target) -> Any:
    # Were a * b + c to round once, x * s - max(x * s) could be positive, and its exp infinite.
    options = {"num_warps": code.warps, "enable_fp_fusion": False}
    if target.platform == "cuda":
        options["enable_reflect_ftz"] = False  # PyTorch keeps denormals.
    # Each stage of a pipelined loop holds its own tiles in shared memory.
    for stages in range(code.stages, 0, -1):
        options["num_stages"] = stages
        kernel = triton.compile(source, internals.gpu_target(target), options)
        if (shared := internals.shared_bytes(kernel)) > target.shared_bytes:
            continue
        if target.platform == "cuda" and _spilled_on_nvidia(kernel):
            # Unless it is told a limit, ptxas spills to fit more blocks on a multiprocessor.
            options["maxnreg"] = _MAX_REGISTERS
            return triton.compile(source, internals.gpu_target(target), options)
        return kernel
    raise DeviceError(
        f"the generated kernel {code.name} needs {shared} bytes of shared memory, "
        f"and {target} has {target.shared_bytes}. Use device='xla:cuda', and please report this."
    )


def _restore(code: Code, source: Any, files: Mapping[str, str]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        paths = {}
        for suffix in files.keys() & internals.BINARY_SUFFIXES:
            path = Path(folder, code.name + suffix)
            path.write_bytes(base64.b64decode(files[suffix]))
            paths[path.name] = str(path)
        return internals.kernel_from_files(source, paths, code.digest)


def build(codes: Iterable[Code], target: Target, stored: Stored | None = None) -> dict[str, Any]:
    """Triton's compiled kernels, by digest. Triton keeps them on disk for later processes."""
    distinct = {code.digest: code for code in codes}

    def one(code: Code, source: Any) -> Any:
        files = (stored or {}).get(code.digest)
        return _compile(code, source, target) if files is None else _restore(code, source, files)

    threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
    with language_lock:
        sources = list(map(_source, distinct.values()))
        pool = ThreadPoolExecutor(threads)
        try:
            return dict(zip(distinct, pool.map(one, distinct.values(), sources), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)


def store(kernels: Mapping[str, Any]) -> Stored:
    return {
        digest: {
            suffix: base64.b64encode(Path(path).read_bytes()).decode()
            for suffix, path in internals.files_of(kernel).items()
            if suffix in internals.BINARY_SUFFIXES
        }
        for digest, kernel in kernels.items()
    }


class Resources(NamedTuple):
    shared_bytes: int
    spilled_bytes: int
    """Per thread."""
    tensor_cores: bool


def _largest(pattern: str, text: str) -> int:
    return max(map(int, re.findall(pattern, text)))


def _spilled_on_nvidia(kernel: Any) -> int:
    def output(*command: str) -> str:
        done = subprocess.run(command, check=True, capture_output=True, text=True)
        return done.stdout + done.stderr

    files = internals.files_of(kernel)
    stack = _largest(r"STACK:(\d+)", output(internals.cuobjdump(), "-res-usage", files[".cubin"]))
    if not stack or ".ptx" not in files:
        return stack
    # A stack may also hold an array, as for the sine of a huge angle. Only ptxas can tell.
    report = output(*internals.ptxas_command(kernel), "-v", files[".ptx"], "-o", os.devnull)
    return _largest(r"(\d+) bytes spill stores", report)


def resources(kernel: Any) -> Resources:
    """What a kernel uses of the GPU. It must have been compiled here, and not restored."""
    assembly = internals.assembly(kernel)
    if "amdgcn" in assembly:
        spilled = _largest(r"\.private_segment_fixed_size:\s+(\d+)", assembly["amdgcn"])
        matrix_ops = re.search(r"\bv_(mfma|wmma)_", assembly["amdgcn"])
    else:
        spilled = _spilled_on_nvidia(kernel)
        matrix_ops = re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", assembly["ptx"])
    return Resources(internals.shared_bytes(kernel), spilled, matrix_ops is not None)
