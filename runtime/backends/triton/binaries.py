"""Compiles kernels for a target, which needs no GPU, and stores the binaries."""

from __future__ import annotations

import base64
import tempfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import triton

from ....ir.errors import DeviceError
from ....lowering.triton.code import Code
from ....lowering.triton.target import Target
from ...cores import shared_cores
from . import internals

Stored = Mapping[str, Mapping[str, str]]
"""By a kernel's digest and a file's suffix, the file in base 64."""
_MAX_THREADS = 16
_MAX_REGISTERS = 255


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
        if target.platform == "cuda" and internals.spilled_on_nvidia(kernel):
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

    threads = min(shared_cores(), _MAX_THREADS)
    with internals.language_lock:
        sources = list(map(internals.kernel_source, distinct.values()))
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
