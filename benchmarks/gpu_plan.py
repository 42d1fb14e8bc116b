"""Counts each workload's GPU launches and bytes beside eager's, and compiles its kernels.

It needs no GPU. It fails if a kernel does not compile, spills on sm_90, or multiplies 16-bit floats
without tensor cores. Compiling already fails if a kernel takes too much shared memory.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import re
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import wholestep as ws
from gpu_check import WORKLOADS as NINE
from gpu_workloads import build
from wholestep.lowering.triton.pipeline import Program, lower
from wholestep.lowering.triton.program import (
    Call,
    Choice,
    KernelCall,
    Settings,
    with_bodies,
)
from wholestep.lowering.triton.target import Target
from wholestep.runtime.backends.triton import binaries, internals
from wholestep.runtime.call.checked import graph_for
from workloads import WORKLOADS, Workload

TARGETS = ("cuda:sm_80", "cuda:sm_90", "rocm:gfx942")
NO_SPILLS = "cuda:sm_90"
aten = torch.ops.aten
# These are no views by their schemas, and launch nothing either.
_FREE = {aten._unsafe_view, aten._local_scalar_dense, aten.empty, aten.empty_like, aten.new_empty}
_FREE |= {aten.empty_strided, aten.new_empty_strided, aten.lift_fresh}
_READ_ONLY_WHAT_THEY_GIVE = {aten.embedding, aten.index_select, aten.gather, aten.index}


def _bytes(tensor: Tensor) -> int:
    """What an expanded tensor repeats counts once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.itemsize


class EagerCount(TorchDispatchMode):
    """Each ATen call that is not a view, with the bytes of its distinct operands and results."""

    def __init__(self) -> None:
        super().__init__()
        self.launches = self.bytes_moved = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        is_view = op.is_view or torch.Tag.inplace_view in op.tags
        if op.namespace == "aten" and not is_view and op.overloadpacket not in _FREE:
            read = {id(x): x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
            written = sum(_bytes(x) for x in tree_leaves(result) if isinstance(x, Tensor))
            limit = written if op.overloadpacket in _READ_ONLY_WHAT_THEY_GIVE else math.inf
            self.launches += 1
            self.bytes_moved += written + sum(min(_bytes(x), limit) for x in read.values())
        return result


def count_eager(workload: Workload) -> EagerCount:
    """Of the second step, since the first also creates the optimizer's state."""
    batch = workload.batch()
    workload.step(*batch)
    with EagerCount() as count:
        workload.step(*batch)
    return count


def graph_of(workload: Workload, dtype: torch.dtype = torch.float32):
    """As a back end gets it. Any other type than float32 is by autocast."""
    narrow = dtype != torch.float32
    with torch.autocast("cpu", dtype) if narrow else contextlib.nullcontext():
        return graph_for(ws.trace(workload.step, *workload.batch()).ir, makes_checks=True)


def kernels_of(program: Program, every_form: bool) -> list[KernelCall]:
    calls: list[Call] = program.calls({})
    for step in program.steps if every_form else ():
        calls += (
            [x for form in step.forms.values() for x in form] if isinstance(step, Choice) else []
        )
    return list(
        {x.code.digest: x for x in with_bodies(calls) if isinstance(x, KernelCall)}.values()
    )


class Resources(NamedTuple):
    shared_bytes: int
    spilled_bytes: int
    """Per thread."""
    tensor_cores: bool


def resources(kernel: Any) -> Resources:
    """What a compiled kernel uses of the GPU."""
    if "amdgcn" in kernel.asm:
        sizes = re.findall(r"\.private_segment_fixed_size:\s+(\d+)", kernel.asm["amdgcn"])
        spilled = max(map(int, sizes))
        matrix_ops = re.search(r"\bv_(mfma|wmma)_", kernel.asm["amdgcn"])
    else:
        spilled = internals.spilled_on_nvidia(kernel)
        matrix_ops = re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", kernel.asm["ptx"])
    return Resources(internals.shared_bytes(kernel), spilled, matrix_ops is not None)


def faults_of(calls: list[KernelCall], target: Target) -> tuple[list[str], str]:
    """What is wrong with the compiled kernels, and a line about them."""
    kernels = binaries.build((call.code for call in calls), target)
    found = [resources(kernels[call.code.digest]) for call in calls]
    faults = []
    for call, used in zip(calls, found, strict=True):
        if used.spilled_bytes and str(target) == NO_SPILLS:
            faults.append(f"{call.code.name} spills {used.spilled_bytes} bytes")
        factor = next((dtype for _, dtype in call.code.parameters if dtype.kind in "fV"), None)
        if "tl.dot(" in call.code.body and factor.itemsize == 2 and not used.tensor_cores:
            faults.append(f"{call.code.name} does not use tensor cores")
    return faults, (
        f"{len(calls)} kernels, {sum(x.tensor_cores for x in found)} on tensor cores, "
        f"{sum(x.spilled_bytes > 0 for x in found)} spill, at most "
        f"{max(x.shared_bytes for x in found) // 1024} of {target.shared_bytes // 1024} KB shared"
    )


def print_counts(name: str, eager: EagerCount, program: Program) -> None:
    calls = program.calls({})
    moved = sum(call.work.bytes_moved for call in calls)
    library = sum(not isinstance(call, KernelCall) for call in calls)
    print(
        f"| {name} | {eager.launches} | {len(calls)} | {len(calls) / eager.launches:.2f} "
        f"| {library} | {eager.bytes_moved / 1e6:.1f} | {moved / 1e6:.1f} "
        f"| {moved / eager.bytes_moved:.2f} |",
        flush=True,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=NINE)
    parser.add_argument("--compile", action="store_true", help="in place of counting")
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"], help="to compile")
    parser.add_argument("--every-form", action="store_true", help="also those that tuning may pick")
    parser.add_argument("--gpu-sized", action="store_true", help="compile those of gpu_check.py")
    options = parser.parse_args()
    if not options.compile:
        print("| workload | eager launches | ours | ratio | library | eager MB | ours | ratio |")
        print("| --- " * 8 + "|")
        for name in options.workloads:
            workload = WORKLOADS[name]()
            eager = count_eager(workload)
            print_counts(name, eager, lower(graph_of(workload), Settings(Target.named(NO_SPILLS))))
        return 0
    failed = False
    for name in options.workloads:
        for dtype in options.dtypes:
            if options.gpu_sized:
                graph = graph_of(build(name, small=False, bfloat16=dtype == "bfloat16"))
            else:
                graph = graph_of(WORKLOADS[name](), getattr(torch, dtype))
            for target in map(Target.named, options.targets):
                calls = kernels_of(lower(graph, Settings(target)), options.every_form)
                faults, summary = faults_of(calls, target)
                print(
                    f"{name}, {dtype}, {target}: {summary}", *faults, sep="\n  FAULT: ", flush=True
                )
                failed |= bool(faults)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
