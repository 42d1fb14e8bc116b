"""Runs a graph on generated CPU kernels, with each buffer against a page that faults when touched.

Test data are small whole numbers, whose sums are exact in any order, so results must be equal.
"""

import ctypes
import mmap
import os

import numpy as np

from expansions import expanded
from wholestep.ir import ops
from wholestep.ir.graph import Graph, Input, Role
from wholestep.ir.interpreter import run_graph
from wholestep.ir.passes.partition import host_calls
from wholestep.ir.types import BOOL, FLOAT32, UINT8, is_complex, is_float
from wholestep.lowering.cpu.emit.scheduler import Call
from wholestep.lowering.cpu.machine import Machine
from wholestep.lowering.cpu.pipeline import plan_for_cpu, prepare
from wholestep.lowering.fusion.kernels import Space
from wholestep.runtime.backends.cpu.code import generate
from wholestep.runtime.backends.cpu.llvm import compile_object, host_machine
from wholestep.runtime.backends.cpu.loaded import Frame, Loaded

ROUNDS = int(os.environ.get("WHOLESTEP_KERNEL_ROUNDS", "1"))
"""Multiplies the number of random cases."""
HOST = host_machine()
# LLVM splits vectors that are wider than this processor's, so all of these run here.
MACHINES = [
    HOST._replace(
        vector_bytes=vector_bytes, registers=registers, threads=threads, features=frozenset()
    )
    for vector_bytes, registers, threads in (
        (32, 16, 2),
        (16, 16, 1),
        (64, 32, 8),
        (32, 16, 3),
        (16, 32, 64),
    )
]
_UNWRITTEN = 0xFF  # A NaN in each float type.
_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def seeds(count):
    return range(count * ROUNDS)


def machine_name(machine):
    if isinstance(machine, Machine):
        return f"{machine.vector_bytes}B-{machine.registers}r-{machine.threads}t"
    return None


def machine_for(multiplier):
    """One that has this instruction alone. It is expanded if this processor lacks it."""
    registers = 16 if "x86" in multiplier.intrinsic and multiplier.vector_bytes < 64 else 32
    sizes = {"vector_bytes": multiplier.vector_bytes, "registers": registers, "threads": 2}
    return HOST._replace(**sizes, features=frozenset([multiplier.feature]))


def multiplier_name(multiplier):
    return f"{multiplier.instruction}-{multiplier.feature}"


def whole_numbers(random, type, limit=4):
    if type.dtype == BOOL:
        return random.random(type.shape) < 0.5
    if is_complex(type.dtype):
        real, imag = random.integers(-limit, limit + 1, (2, *type.shape))
        return np.asarray(real + 1j * imag, type.dtype)
    low = 0 if type.dtype.kind == "u" else -limit
    return np.asarray(random.integers(low, limit + 1, type.shape).astype(type.dtype))


class Sketch:
    """Collects a graph's inputs, with data for each."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.inputs, self.data = [], []

    def given(self, array, role=Role.ARGUMENT):
        array = np.asarray(array)
        value = ops.placeholder(array.dtype, array.shape)
        self.inputs.append(Input(value, role, f"x{len(self.inputs)}"))
        self.data.append(array)
        return value

    def argument(self, shape, dtype=FLOAT32, role=Role.ARGUMENT, limit=4):
        type = ops.placeholder(dtype, map(int, shape)).type
        return self.given(whole_numbers(self.random, type, limit), role)

    def state(self, shape, dtype=FLOAT32):
        return self.argument(shape, dtype, Role.STATE)

    def choice(self, options):
        return options[self.random.integers(len(options))]

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def view(self, shape, dtype=FLOAT32):
        """An argument seen through a random transpose, stride, reversal or broadcast."""
        kinds = [self.choice(["plain"] * 5 + ["inner", "strided", "back", "same"]) for _ in shape]
        region = [
            (self.between(0, 2), size, self.between(2, 3) if kind == "strided" else 1)
            if kind in ("inner", "strided")
            else (0, 1 if kind == "same" else size, 1)
            for kind, size in zip(kinds, shape, strict=True)
        ]
        # No room after the last element, so that reading past it faults.
        held = [start + (count - 1) * step + 1 for start, count, step in region]
        order = self.random.permutation(len(shape)).tolist()
        x = ops.transpose(self.argument([held[a] for a in order], dtype), ops.inverse_order(order))
        x = ops.reverse(
            ops.slice_region(x, region), [a for a, k in enumerate(kinds) if k == "back"]
        )
        return ops.broadcast(x, shape)

    def graph(self, outputs=(), updates=None):
        return Graph(self.inputs, list(outputs), updates or {})

    def check(self, outputs=(), updates=None, machine=MACHINES[0], tolerance=0, spare=None):
        """Gives the plan. `tolerance` is relative to each result's largest element."""
        graph = self.graph(outputs, updates)
        program, expected = Program(graph, machine, spare), run_graph(graph, *self.data)
        for at_end in (True, False):
            assert_agree(program.run(*self.data, at_end=at_end), expected, tolerance)
        return program.plan


def assert_agree(actual, expected, tolerance=0):
    for number, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        if is_complex(found.dtype):
            found, wanted = (np.stack([x.real, x.imag]) for x in (found, wanted))
        if is_float(found.dtype):
            found, wanted = found.astype(float), wanted.astype(float)
        if tolerance and is_float(found.dtype):
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(
                found, wanted, 0, tolerance * scale, err_msg=f"root {number}"
            )
        elif not np.array_equal(found, wanted):
            np.testing.assert_array_equal(found, wanted, f"root {number}")


class _Fenced:
    """Bytes that touch an unreadable page at one end, and have a pattern beyond the other."""

    def __init__(self, nbytes, at_end):
        page = mmap.PAGESIZE
        room = -(-nbytes // page) * page
        whole = np.frombuffer(mmap.mmap(-1, room + 2 * page), UINT8)
        self._room, start = whole[page : page + room], page + (room - nbytes) * at_end
        self._room[:] = _UNWRITTEN
        self.address, self.bytes = whole.ctypes.data + start, whole[start : start + nbytes]
        self._slack = self._room[: room - nbytes] if at_end else self._room[nbytes:]
        for fence in (0, page + room):
            assert _libc.mprotect(whole.ctypes.data + fence, page, 0) == 0

    def fill(self, array, is_writable):
        self.bytes[:] = np.frombuffer(array.tobytes(), UINT8)
        if not is_writable and self._room.size:
            assert _libc.mprotect(self._room.ctypes.data, self._room.size, mmap.PROT_READ) == 0
        return self

    def contents(self, type):
        return self.bytes.copy().view(type.dtype).reshape(type.shape)

    def is_intact(self):
        return (self._slack == _UNWRITTEN).all()


class Program:
    def __init__(self, graph, machine=MACHINES[0], spare=None):
        prepared = prepare(graph, machine, spare)
        assert host_calls(prepared) == []
        self.graph, self.plan = graph, plan_for_cpu(prepared, machine, spare)
        self.code = generate(self.plan, machine, lambda text, _: compile_object(expanded(text)))
        self._loaded = Loaded(graph, self.code)

    def run(self, *data, at_end=True, output_types=None):
        """The outputs, then the updates. With `at_end` on one thread, and otherwise on several.

        With sizes at run time, arguments and `output_types` may be smaller than the graph's.
        """
        graph, code = self.graph, self.code
        arrays = dict(zip((entry.value for entry in graph.inputs), data, strict=True))
        held = {
            x: _Fenced(arrays[x].nbytes, at_end).fill(arrays[x], x in graph.updates)
            for x in (*graph.inputs_of(Role.ARGUMENT), *graph.inputs_of(Role.STATE))
        }
        output_types = output_types or [x.type for x in graph.outputs]
        outputs = [_Fenced(type.nbytes, at_end) for type in output_types]
        threads = 1 if at_end else self._loaded.max_threads
        per_thread = code.thread_scratch_bytes if at_end else self._loaded.per_thread
        scratch, own = _Fenced(code.scratch_bytes, at_end), _Fenced(threads * per_thread, at_end)
        constants = _Fenced(len(code.constants), at_end)
        constants.fill(np.frombuffer(code.constants, UINT8), is_writable=False)
        sizes = sorted(buffer[:2] for job in code.jobs for buffer in job.buffers)
        kept = [_Fenced(nbytes, at_end) for _, nbytes in sizes]
        frame = Frame(self._loaded, [held[x].address for x in graph.inputs_of(Role.STATE)])
        frame.words[Call.THREAD_SCRATCH] = own.address
        for space, buffers in (
            (Space.ARGUMENT, [held[x] for x in graph.inputs_of(Role.ARGUMENT)]),
            (Space.OUTPUT, outputs),
            (Space.SCRATCH, [scratch]),
            (Space.CONSTANT, [constants]),
            (Space.KEPT, kept),
        ):
            for word, buffer in enumerate(buffers, self._loaded.first[space]):
                frame.words[word] = buffer.address
        numbers = [arrays[x].item() for x in graph.inputs_of(Role.NUMBER)]
        for first, count in ((len(code.steps), len(code.setup)), (0, len(code.steps))):
            if count:
                frame.words[Call.STEPS] = self._loaded.step_addresses[first]
                frame.words[Call.STEP_COUNT] = count
                frame.call(numbers, threads)
        assert all(x.is_intact() for x in (*held.values(), *outputs, *kept, scratch, own))
        results = [
            *zip(outputs, output_types, strict=True),
            *((held[x], x.type) for x in graph.updates),
        ]
        return [buffer.contents(type) for buffer, type in results]
