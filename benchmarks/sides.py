"""The ways to run a workload: ours, and each peer."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from workloads import Workload

Step = Callable[..., Tensor]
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
        yield _onnx_session(workload)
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


class _Exportable(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.model, self.step = workload.model, workload.step

    def forward(self, *batch: Tensor) -> Tensor:
        return self.step(*batch)


def _onnx_session(workload: Workload) -> Step:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        path = f"{folder}/model.onnx"
        with torch.no_grad():
            torch.onnx.export(_Exportable(workload).eval(), workload.batch(), path, verbose=False)
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]

    def step(*batch: Tensor) -> Tensor:
        feed = {name: x.numpy() for name, x in zip(names, batch, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return step
