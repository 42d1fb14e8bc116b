"""Code for a file, which may be loaded on a machine with other cores."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

from ...cores import core_count, default_threads
from .code import Code


def nearest(codes: Sequence[Code]) -> Code:
    """The one that was sized for most nearly this process's threads."""
    # torch's setting may change between calls, and is by default the number of cores.
    threads = default_threads() if sys.modules.get("torch") is None else core_count()
    return min(codes, key=lambda code: (abs(math.log2(code.threads / threads)), -code.threads))
