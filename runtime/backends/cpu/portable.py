"""Code for a file, which may be loaded on a machine with other cores.

Any code runs on any number of threads, but a product's blocks and each kernel's tasks are sized
for one number. So a file holds the kernels at several, and the nearest is loaded.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence

from ....lowering.cpu.machine import Machine
from ....lowering.fusion.kernels import Plan
from ...cores import core_count, default_threads
from .code import Code, generate
from .llvm import compile_object

_SAVED_THREADS = (2, 8, 32)


def missing_threads(codes: Sequence[Code]) -> list[int]:
    """The numbers of threads that a file should have code for besides these."""
    return sorted({core_count(), *_SAVED_THREADS} - {code.threads for code in codes})


def generate_for(threads: Sequence[int], plan: Plan, machine: Machine) -> list[Code]:
    compile_once = functools.cache(compile_object)  # Small kernels are the same for any number.
    return [generate(plan, machine._replace(threads=count), compile_once) for count in threads]


def nearest(codes: Sequence[Code]) -> Code:
    """The one that was sized for most nearly this process's threads."""
    # torch's setting may change between calls, and is by default the number of cores.
    threads = default_threads() if sys.modules.get("torch") is None else core_count()
    return min(codes, key=lambda code: (abs(math.log2(code.threads / threads)), -code.threads))
