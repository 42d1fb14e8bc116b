"""The least time that a workload's products could take: their FLOPs over the machine's peak."""

from __future__ import annotations

import ctypes
import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llvmlite.binding as llvm
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from workloads import Workload

aten = torch.ops.aten
_CHAINS, _TURNS, _TRIALS = 12, 20_000_000, 15


class _FlopCounter(TorchDispatchMode):
    """torch's own counter refuses `autograd.grad`, and overcounts a depthwise weight gradient."""

    flops = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        packet = op.overloadpacket
        if packet in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):
            self.flops += 2 * result.numel() * args[-2].shape[-1]
        elif packet is aten.convolution:
            x, weight, transposed = args[0], args[1], args[6]
            self.flops += 2 * (x if transposed else result).numel() * math.prod(weight.shape[1:])
        elif packet is aten.convolution_backward:
            grad, x, weight, transposed, wanted = *args[:3], args[7], args[10]
            each = 2 * (x if transposed else grad).numel() * math.prod(weight.shape[1:])
            self.flops += each * sum(wanted[:2])
        return result


def count_flops(workload: Workload) -> int:
    """Of the matrix products and direct convolutions in one step. Attention counts as unmasked."""
    batch = workload.batch()
    with sdpa_kernel(SDPBackend.MATH), _FlopCounter() as counter:
        workload.step(*batch)
    return counter.flops


def _multiply_add_loop(lanes: int) -> str:
    """Independent chains of fused multiply-adds, all in registers."""
    vector, chains = f"<{lanes} x float>", range(_CHAINS)
    fma = f"{vector} @llvm.fmuladd.v{lanes}f32"
    lines = [
        f"declare {fma}({vector}, {vector}, {vector})",
        'define void @spin(ptr %data, i64 %turns) "min-legal-vector-width"="512" {',
        "entry:",
        *(f"%{x} = load volatile {vector}, ptr %data, align 4" for x in "ab"),
        *(f"%first{i} = load volatile {vector}, ptr %data, align 4" for i in chains),
        "br label %loop",
        "loop:",
        "%turn = phi i64 [0, %entry], [%next, %loop]",
        *(f"%old{i} = phi {vector} [%first{i}, %entry], [%new{i}, %loop]" for i in chains),
        *(f"%new{i} = call {fma}({vector} %a, {vector} %b, {vector} %old{i})" for i in chains),
        "%next = add i64 %turn, 1",
        "%again = icmp ult i64 %next, %turns",
        "br i1 %again, label %loop, label %done",
        "done:",
        *(f"store volatile {vector} %new{i}, ptr %data, align 4" for i in chains),
        "ret void }",
    ]
    return "\n".join(lines)


def peak_flops() -> float:
    """The best float32 rate that torch's number of threads reach with no memory traffic."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features.flatten()
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_multiply_add_loop(lanes)), machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    spin, threads = signature(engine.get_function_address("spin")), torch.get_num_threads()
    best = math.inf
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_TRIALS):
            start = time.perf_counter()
            list(pool.map(lambda _: spin((ctypes.c_float * lanes)(), _TURNS), range(threads)))
            best = min(best, time.perf_counter() - start)
    return 2 * lanes * _CHAINS * _TURNS * threads / best
