"""Runs the tests of mock_gpu/ in a process whose CUDA is the mock. It needs gcc."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

from triton_support import IS_CHOSEN

MOCK = Path(__file__).with_name("mock_gpu")


@pytest.mark.skipif(not IS_CHOSEN, reason="make test-triton runs it")
@pytest.mark.skipif(not str(torch.version.cuda).startswith("13."), reason="it imitates CUDA 13")
def test_the_gpu_runtime_on_a_mock_gpu(tmp_path):
    headers = [
        Path(torch.__file__).parents[1] / "nvidia/cu13/include",
        Path(triton.__file__).parent / "backends/nvidia/include",
    ]
    library = tmp_path / "libcuda.so.1"
    options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", *(f"-I{x}" for x in headers)]
    subprocess.run(["gcc", *options, MOCK / "cuda.c", "-o", library], check=True)
    own = {"LD_PRELOAD": library, "TRITON_LIBCUDA_PATH": tmp_path, "TRITON_CACHE_DIR": tmp_path}
    own["PYTHONPATH"] = MOCK.parent
    files = [MOCK / name for name in ("scenarios.py", "costs.py", "collectives.py", "on_xla.py")]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "mock_gpu.fixtures",
        *files,
    ]
    subprocess.run(command, env=os.environ | own, check=True)
