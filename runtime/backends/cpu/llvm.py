"""Compiles LLVM IR for this processor, and loads object code. All use of llvmlite is here."""

from __future__ import annotations

import functools
import os
import threading

import llvmlite.binding as llvm  # type: ignore[import-untyped]

from ....lowering.cpu.machine import Machine

# llvmlite has one context for the process.
_lock = threading.Lock()
# A fork waits for a compilation, whose locks would stay held in the child.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@functools.cache
def _features() -> llvm.targets.FeatureMap:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_features()


@functools.cache
def host_machine() -> Machine:
    has, is_x86 = _features().get, llvm.get_process_triple().startswith("x86")
    threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if not is_x86:
        return Machine(16, 32, threads or 1, is_x86=False)
    width = 64 if has("avx512vl") else 32 if has("avx") else 16
    return Machine(width, 32 if width == 64 else 16, threads or 1, has_half=bool(has("f16c")))


def version() -> str:
    return "LLVM " + ".".join(map(str, llvm.llvm_version_info))


def _target_machine() -> llvm.TargetMachine:
    features, target = _features().flatten(), llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(
        llvm.get_host_cpu_name(), features, opt=2, reloc="pic", codemodel="small", jit=True
    )


def compile_object(text: str) -> bytes:
    """The generator has done the vectorizing and hoisting, so only LLVM's code generator runs."""
    with _lock:
        machine, context = _target_machine(), llvm.create_context()
        with llvm.parse_assembly(text, context) as module:
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            return machine.emit_object(module)


class Library:
    """Object code, loaded. The addresses of its functions are valid while this object lives."""

    def __init__(self, object_code: bytes) -> None:
        with _lock:
            # llvmlite's own memory manager keeps code and its constants within reach of each other.
            empty = llvm.parse_assembly("")
            self._engine = llvm.create_mcjit_compiler(empty, _target_machine(), use_lmm=True)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        return self._engine.get_function_address(name)
