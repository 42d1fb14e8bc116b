"""Compiles LLVM IR for a processor, and loads object code. All public use of llvmlite is here."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import llvmlite.binding as llvm  # type: ignore[import-untyped]

from ....ir.forks import on_fork
from ....ir.interrupts import Uninterrupted
from ....lowering.cpu.machine import Machine
from ...cores import core_count
from .internals import emit_object, llvmlite_lock
from .workers import Workers

# One program at a time is compiled or loaded. Compiling one takes all the cores.
# It is reentrant for a signal's handler, which may save a program or fork.
_lock = threading.RLock()
# A fork waits for both locks, which would stay held in the child. It takes the last one first.
for _held in llvmlite_lock(), _lock:
    on_fork(before=_held.acquire, after_in_parent=_held.release, after_in_child=_held.release)


class _InstructionSet(NamedTuple):
    architecture: str
    processor: str
    """LLVM's name for a processor that has just these instructions."""
    features: str


_V2 = "cx16 popcnt sahf sse2 sse3 sse4.1 sse4.2 ssse3"
_V3 = f"{_V2} avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"
_V4 = f"{_V3} avx512bw avx512cd avx512dq avx512f avx512vl"
INSTRUCTION_SETS = {
    "x86-64-v4": _InstructionSet("x86_64", "x86-64-v4", _V4),
    "x86-64-v3": _InstructionSet("x86_64", "x86-64-v3", _V3),
    "x86-64-v2": _InstructionSet("x86_64", "x86-64-v2", _V2),
    "aarch64": _InstructionSet("aarch64", "generic", ""),
}
"""Those that code can be saved for, the fastest first."""
_ARM_CAPABILITIES = {"dotprod": (16, 20), "bf16": (26, 14)}
"""Linux's word, which is AT_HWCAP or AT_HWCAP2, and the bit in it."""


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """A handler's error within llvmlite can leave its lock held, or have it free a string twice."""
    with Uninterrupted():
        yield


@functools.cache
@_uninterrupted()
def _features() -> llvm.targets.FeatureMap:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM may not list them on ARM, where the processor's name implies them.
        features = llvm.targets.FeatureMap()
    features.update(
        dict.fromkeys(_arm_products() if _host_architecture() == "aarch64" else (), True)
    )
    return features


def _arm_products() -> list[str]:
    """LLVM's list of an ARM processor's features lacks these. All of Apple's have the first."""
    if sys.platform != "linux":
        return ["dotprod"] * (sys.platform == "darwin")
    capabilities = ctypes.CDLL(None).getauxval
    capabilities.restype = ctypes.c_ulong
    return [
        name for name, (word, bit) in _ARM_CAPABILITIES.items() if capabilities(word) >> bit & 1
    ]


@functools.cache
@_uninterrupted()
def _host_architecture() -> str:
    return llvm.get_process_triple().partition("-")[0].replace("arm64", "aarch64")


def _machine(architecture: str, features: set[str]) -> Machine:
    if not architecture.startswith("x86"):
        return Machine(16, 32, core_count(), is_x86=False, features=frozenset(features))
    width = 64 if "avx512vl" in features else 32 if "avx" in features else 16
    machine = Machine(width, 32 if width == 64 else 16, core_count(), has_half="f16c" in features)
    # Only AMD's processors have sse4a. On Intel's, vdpbf16ps is no faster than float32.
    slow = () if "sse4a" in features else ["avx512bf16"]
    return machine._replace(features=frozenset(features.difference(slow)))


@functools.cache
def host_machine() -> Machine:
    return _machine(_host_architecture(), {name for name, has in _features().items() if has})


def named_machine(instruction_set: str) -> Machine:
    architecture, _, features = INSTRUCTION_SETS[instruction_set]
    return _machine(architecture, set(features.split()))._replace(instruction_set=instruction_set)


def host_instruction_sets() -> list[str]:
    """The named ones that this processor runs."""
    return [
        name
        for name, (architecture, _, features) in INSTRUCTION_SETS.items()
        if architecture == _host_architecture() and all(map(_features().get, features.split()))
    ]


def version() -> str:
    return "LLVM " + ".".join(map(str, llvm.llvm_version_info))


def _target_machine(instruction_set: str | None = None) -> llvm.TargetMachine:
    features, processor = _features().flatten(), llvm.get_host_cpu_name()
    triple = llvm.get_process_triple()
    if instruction_set is not None:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        architecture, processor, _ = INSTRUCTION_SETS[instruction_set]
        triple, features = f"{architecture}-{triple.partition('-')[2]}", ""
    return llvm.Target.from_triple(triple).create_target_machine(
        processor, features, opt=2, reloc="pic", codemodel="small", jit=True
    )


@_uninterrupted()
def compile_object(text: str, instruction_set: str | None = None) -> bytes:
    """The generator has done the vectorizing and hoisting, so only LLVM's code generator runs."""
    machine, context = _target_machine(instruction_set), llvm.create_context()
    with llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        return emit_object(machine, module)


@contextlib.contextmanager
def compiling(compile: Callable[[str], bytes]) -> Iterator[Workers]:
    _features()  # LLVM's targets are registered before any thread looks one up.
    with _lock, Workers(compile) as workers:
        yield workers


@functools.cache
def _link_system_functions() -> None:
    """The scheduler calls two functions that have other names on Windows."""
    if sys.platform == "win32":
        for name, function in (
            ("sched_yield", ctypes.CDLL("kernel32")["SwitchToThread"]),
            ("timespec_get", ctypes.CDLL("ucrtbase")["_timespec64_get"]),
        ):
            llvm.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)


class Library:
    """Object code, loaded. The addresses of its functions are valid while this object lives."""

    @_uninterrupted()
    def __init__(self, objects: Sequence[bytes]) -> None:
        with _lock:
            _link_system_functions()
            # llvmlite's own memory manager keeps code and its constants within reach of each other.
            empty = llvm.parse_assembly("")
            self._engine = llvm.create_mcjit_compiler(empty, _target_machine(), use_lmm=True)
            for code in objects:
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    @_uninterrupted()
    def address(self, name: str) -> int:
        return self._engine.get_function_address(name)
