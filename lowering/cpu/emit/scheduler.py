"""The native code that runs a program's steps in order, on a team of threads.

The leader announces a step, and every thread claims tasks until none is left. Nobody waits for a
thread that has claimed nothing, so one that wakes late, or never, costs only its share.
"""

from __future__ import annotations

from enum import IntEnum

from ..machine import MAX_TASKS
from .builder import Function, Module, Register

_LINE_WORDS = 16
_SPINS_BEFORE_YIELDING = 4096
_TIME_UTC = 1
LEADS = 0
"""In place of a number of tasks: the kernel has steps of its own, and its scratch is the call."""


class Call(IntEnum):
    """The 64-bit words that `run` takes a pointer to. The buffers' addresses follow them.

    A step is its kernel, its tasks, its number of parameters, and for each of those a word of the
    call and an offset in bytes.
    """

    STEPS = 0
    STEP_COUNT = 1
    BOARD = 2
    THREADS = 3
    THREAD_SCRATCH = 4
    THREAD_SCRATCH_BYTES = 5
    START_TEAM = 6
    """OpenMP's `GOMP_parallel`, or 0 if the caller has started the other threads on `help`."""
    THREAD_NUMBER = 7
    TIMES = 8
    """If not 0, where a `timespec` is written at the start and after each step."""
    POLL = 9
    """A function that a `while` loop calls now and then. It may set `STOPPED`."""
    WORK = 10
    """What such loops have done since the last poll."""
    STOPPED = 11
    """If not 0, no further step runs."""
    BUFFERS = 12


class Board(IntEnum):
    """The words that a team shares."""

    ANNOUNCED = 0
    """A number that grows with each step, times 256, plus the step's tasks."""
    OPEN = 1
    KERNEL = 2
    POINTERS = 3
    THREAD_SCRATCH = 4
    THREAD_SCRATCH_BYTES = 5
    FINISHED = _LINE_WORDS
    CLAIMS = 2 * _LINE_WORDS
    SIZE = CLAIMS + MAX_TASKS * _LINE_WORDS


def write_scheduler(module: Module, most_parameters: int, is_x86: bool) -> None:
    _claim(module.function("claim", ["ptr", "i64", "i64", "i64"]))
    _help(module.function("help", ["ptr", "i64", "i64"]), is_x86)
    _dispatch(module.function("dispatch", ["ptr", "ptr", "i64", "ptr"]), is_x86)
    _lead(module.function("lead", ["ptr"]), most_parameters)
    _member(module.function("member", ["ptr"]))
    _run(module.function("run", ["ptr"]))


def word(words: Register, number: Register | int, base: str = "i64") -> Register:
    return words.at(number, "i64").load(base)


def is_running(call: Register) -> Register:
    return word(call, Call.STOPPED).compare("eq", 0)


def _observe(words: Register, number: Register | int) -> Register:
    return words.function.emit(
        f"load atomic i64, {words.at(number, 'i64')} acquire, align 8", "i64"
    )


def _publish(words: Register, number: int, value: Register) -> None:
    words.function.lines.append(f"store atomic {value}, {words.at(number, 'i64')} release, align 8")


def _update(how: str, words: Register, number: Register | int, value: Register) -> Register:
    return words.function.emit(f"atomicrmw {how} {words.at(number, 'i64')}, {value} acq_rel", "i64")


def _pause(spins: Register, is_x86: bool) -> None:
    if is_x86:
        spins.function.call("llvm.x86.sse2.pause", [])
    with spins.function.when(spins > _SPINS_BEFORE_YIELDING):
        spins.function.call("sched_yield", [], "i32")


def _claim(f: Function) -> None:
    """Runs unclaimed tasks. A thread starts at its own share, which is likely in its cache."""
    board, announced, thread, threads = f.parameters
    tasks = announced & MAX_TASKS
    first = (thread * tasks).apply("udiv", threads)
    with f.loop(0, tasks) as loop:
        task = (first + loop.counter).apply("urem", tasks)
        claim = task * _LINE_WORDS + Board.CLAIMS
        # The step is read only after a claim, which keeps the leader from going on to the next.
        with (
            f.when(_observe(board, claim) < announced),
            f.when(_update("max", board, claim, announced) < announced),
        ):
            start = thread * word(board, Board.THREAD_SCRATCH_BYTES)
            scratch = word(board, Board.THREAD_SCRATCH, "ptr").at(start, "i8")
            f.call(
                word(board, Board.KERNEL, "ptr").name,
                [word(board, Board.POINTERS, "ptr"), task, scratch],
            )
            _update("add", board, Board.FINISHED, f.constant(1))


def _help(f: Function, is_x86: bool) -> None:
    board, thread, threads = f.parameters
    zero = f.constant(0)
    with f.loop(0, lambda: _observe(board, Board.OPEN) > thread, carried=[zero, zero]) as loop:
        seen, spins = loop.carried
        announced = _observe(board, Board.ANNOUNCED)
        is_new = announced.compare("ne", seen)
        # A thread that woke late may find a smaller team, which has no scratch memory for it.
        with f.when(is_new & (_observe(board, Board.OPEN) > thread)):
            f.call("claim", [board, announced, thread, threads])
        _pause(spins, is_x86)
        loop.carried = [announced, is_new.choose(0, spins + 1)]


def _dispatch(f: Function, is_x86: bool) -> None:
    """Runs one step to its end, unless the call has been stopped."""
    (call, kernel, tasks, pointers), zero = f.parameters, f.constant(0)
    board, threads = word(call, Call.BOARD, "ptr"), word(call, Call.THREADS)
    leads, is_shared = tasks.compare("eq", LEADS), (tasks > 1) & (threads > 1)
    with f.when(is_running(call)):
        with f.when(leads):
            f.call(kernel.name, [pointers, zero, call])
        with f.when((leads | is_shared) ^ 1), f.loop(0, tasks) as task:
            f.call(kernel.name, [pointers, task.counter, word(call, Call.THREAD_SCRATCH, "ptr")])
        with f.when(is_shared):
            board.at(Board.KERNEL, "i64").store(kernel)
            board.at(Board.POINTERS, "i64").store(pointers)
            _publish(board, Board.FINISHED, zero)
            announced = (word(board, Board.ANNOUNCED) | MAX_TASKS) + 1 + tasks
            _publish(board, Board.ANNOUNCED, announced)
            f.call("claim", [board, announced, zero, threads])
            with f.loop(0, lambda: _observe(board, Board.FINISHED) < tasks) as waiting:
                _pause(waiting.counter, is_x86)


def _lead(f: Function, most_parameters: int) -> None:
    (call,), zero = f.parameters, f.constant(0)
    board, times = word(call, Call.BOARD, "ptr"), word(call, Call.TIMES)
    pointers = f.allocate("ptr", most_parameters)
    board.at(Board.THREAD_SCRATCH, "i64").store(word(call, Call.THREAD_SCRATCH, "ptr"))
    board.at(Board.THREAD_SCRATCH_BYTES, "i64").store(word(call, Call.THREAD_SCRATCH_BYTES))
    _note_time(times, zero)
    with f.loop(0, word(call, Call.STEP_COUNT), carried=[word(call, Call.STEPS, "ptr")]) as steps:
        (step,) = steps.carried
        kernel, tasks, count = word(step, 0, "ptr"), word(step, 1), word(step, 2)
        with f.loop(0, count) as parameter:
            entry = step.at(parameter.counter * 2 + 3, "i64")
            pointer = word(call, word(entry, 0), "ptr").at(word(entry, 1), "i8")
            pointers.at(parameter.counter, "ptr").store(pointer)
        f.call("dispatch", [call, kernel, tasks, pointers])
        _note_time(times, steps.counter + 1)
        steps.carried = [step.at(count * 2 + 3, "i64")]
    _publish(board, Board.OPEN, zero)


def _note_time(times: Register, number: Register) -> None:
    f = times.function
    with f.when(times.compare("ne", 0)):
        place = times.convert("inttoptr", "ptr").at(number * 2, "i64")
        f.call("timespec_get", [place, f.constant(_TIME_UTC, "i32")], "i32")


def _member(f: Function) -> None:
    (call,) = f.parameters
    thread = f.call(word(call, Call.THREAD_NUMBER, "ptr").name, [], "i32").convert("zext", "i64")
    with f.when(thread.compare("eq", 0)):
        f.call("lead", [call])
    with f.when(thread > 0):
        f.call("help", [word(call, Call.BOARD, "ptr"), thread, word(call, Call.THREADS)])


def _run(f: Function) -> None:
    (call,) = f.parameters
    threads, start_team = word(call, Call.THREADS), word(call, Call.START_TEAM)
    uses_openmp = (threads > 1) & start_team.compare("ne", 0)
    with f.when(uses_openmp):
        _publish(word(call, Call.BOARD, "ptr"), Board.OPEN, threads)
        # A size of 0 starts the whole team, as PyTorch's ops do. OpenMP would end the threads that
        # a smaller one leaves out, and create them again for the next op.
        whole_team = no_flags = f.constant(0, "i32")
        arguments = [Register(f, "@member", "ptr"), call, whole_team, no_flags]
        f.call(start_team.convert("inttoptr", "ptr").name, arguments)
    with f.when(uses_openmp ^ 1):
        f.call("lead", [call])
