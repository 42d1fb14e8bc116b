"""Compiles kernels for a target, which needs no GPU, and stores and inspects the binaries."""

from __future__ import annotations

import base64
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ...ir.errors import DeviceError
from ...lowering.triton.code import Code
from ...lowering.triton.target import Target
from . import internals
from .loading import define, language_lock

Stored = Mapping[str, Mapping[str, str]]
"""By a kernel's digest and a file's suffix, the file in base 64."""
_MAX_THREADS = 16


class _Function(triton.JITFunction):
    _parsing = threading.Lock()

    def parse(self) -> Any:
        with self._parsing:  # In Python 3.11 and 3.12, two threads in `ast.parse` can break it.
            return super().parse()


def _source(code: Code) -> Any:
    return internals.kernel_source(define(code, _Function, tl, libdevice), code)


def _compile(code: Code, source: Any, target: Target) -> Any:
    # Were a * b + c to round once, x * s - max(x * s) could be positive, and its exp infinite.
    options = {"num_warps": code.warps, "enable_fp_fusion": False}
    if target.platform == "cuda":
        options["enable_reflect_ftz"] = False  # PyTorch keeps denormals.
    # Each stage of a pipelined loop holds its own tiles in shared memory.
    for stages in range(code.stages, 0, -1):
        kernel = triton.compile(
            source, internals.gpu_target(target), options | {"num_stages": stages}
        )
        if kernel.metadata.shared <= target.shared_bytes:
            return kernel
    raise DeviceError(
        f"the generated kernel {code.name} needs {kernel.metadata.shared} bytes of shared memory, "
        f"and {target} has {target.shared_bytes}. Use device='xla:cuda', and please report this."
    )


def _restore(code: Code, source: Any, files: Mapping[str, str]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        paths = {}
        for suffix in files.keys() & {".json", ".cubin", ".hsaco"}:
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
            Path(name).suffix: base64.b64encode(Path(path).read_bytes()).decode()
            for name, path in internals.binary_files(kernel).items()
        }
        for digest, kernel in kernels.items()
    }


class Resources(NamedTuple):
    shared_bytes: int
    registers: int
    spilled_bytes: int
    """Per thread. On NVIDIA this is the whole stack frame, spilled or not."""
    tensor_cores: bool


def resources(kernel: Any) -> Resources:
    """Of a kernel that was compiled here."""
    if "amdgcn" in kernel.asm:
        text = kernel.asm["amdgcn"]
        patterns = r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)"
        matrix_ops = re.search(r"\bv_(mfma|wmma)_", text)
    else:
        (cubin,) = (x for x in internals.binary_files(kernel).values() if x.endswith(".cubin"))
        command = [internals.cuobjdump(), "-res-usage", cubin]
        text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
        matrix_ops = re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", kernel.asm["ptx"])
    registers, spilled = (max(map(int, re.findall(pattern, text))) for pattern in patterns)
    return Resources(kernel.metadata.shared, registers, spilled, matrix_ops is not None)
