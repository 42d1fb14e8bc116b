"""The ways to run a workload: ours, and each peer."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

import engines
from engines import Step
from workloads import Workload

EAGER, OURS, ONNX = "eager", "wholestep", "onnxruntime"
COMPILE, TUNED = "torch.compile", "torch.compile+"
"""The second has cpp_wrapper and trace_autograd_ops, and for inference, freezing."""
SIDES = (EAGER, OURS, COMPILE, TUNED, ONNX)


@contextlib.contextmanager
def compiling(side: str, workload: Workload, cache: Path) -> Iterator[Step]:
    """The side's step, which has to make its first calls inside the block. `cache` is its own."""
    if side == EAGER:
        yield workload.step
    elif side == OURS:
        import wholestep as ws

        os.environ["WHOLESTEP_CACHE_DIR"] = str(cache)
        yield ws.compile(workload.step, device="cpu", options=ws.Options(whole=True))
    elif side == ONNX:
        with engines.exported(workload) as path:
            step = engines.onnx_runtime(path)
        yield step
    else:
        with _inductor_settings(side == TUNED, workload.optimizer is None, cache) as options:
            yield torch.compile(workload.step, options=options)


@contextlib.contextmanager
def _inductor_settings(tuned: bool, infers: bool, cache: Path) -> Iterator[dict[str, bool] | None]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    # Dynamo keeps each side's code apart by its options, but counts both against one limit.
    with (
        dynamo.patch(trace_autograd_ops=tuned, recompile_limit=2 * dynamo.recompile_limit),
        inductor.patch(freezing=tuned and infers),
    ):
        yield {"cpp_wrapper": True} if tuned else None
