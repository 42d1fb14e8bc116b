"""Compares random programs with eager, and cuts down those that differ."""

import collections
from dataclasses import replace
from unittest import mock

from fuzz.programs import repeats_elements

import wholestep as ws
from support import assert_close, compile_whole
from wholestep.runtime.backends.cpu import llvm


def _strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def _is_dense(x):
    """A result with gaps or repeats in eager may come back compact."""
    return x.numel() > 0 and x.permute(sorted(range(x.ndim), key=x.stride)[::-1]).is_contiguous()


def _assert_same(what, actual, expected):
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if not (ours.dtype == theirs.dtype and ours.equal(theirs)):  # Quicker than assert_close.
            assert_close(ours, theirs, msg=lambda text, at=position: f"{what} {at}: {text}")


def _assert_near(actual, expected, rounding):
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        allowed = rounding * max(1, theirs.abs().max().item())
        assert_close(
            ours, theirs, rtol=0, atol=allowed, msg=lambda text, at=position: f"result {at}: {text}"
        )


def _compare(program, actual, expected, actual_buffers, expected_buffers):
    if program.rounding:
        _assert_near(actual, expected, program.rounding)
        return
    _assert_same("result", actual, expected)
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if _is_dense(theirs):
            assert _strides(ours) == _strides(theirs), (
                f"strides of result {position}: {ours.stride()}, and in eager {theirs.stride()}"
            )
    _assert_same("buffer", actual_buffers, expected_buffers)
    # A write through each result has to show wherever it does in eager, and nowhere else.
    for position, pair in enumerate(zip(actual, expected, strict=True)):
        if not repeats_elements(pair[1]):
            for result in pair:
                result.fill_(position + 7)
    _assert_same("aliasing of", actual + actual_buffers, expected + expected_buffers)


def _writing_code_for(processor):
    fields = dict(zip(("vector_bytes", "registers", "threads"), processor or (), strict=False))
    return mock.patch.object(
        llvm, "host_machine", return_value=llvm.host_machine()._replace(**fields)
    )


def fault_of(programs, device):
    """What goes wrong when all of `programs` are compiled as one function, or None."""
    expected = [program.instantiate() for program in programs]
    wanted = [function(*arguments) for function, arguments, _ in expected]
    functions, arguments, buffers = zip(*(x.instantiate() for x in programs), strict=True)

    def together(arguments):
        return [function(*given) for function, given in zip(functions, arguments, strict=True)]

    try:
        with _writing_code_for(programs[0].processor):
            results = compile_whole(together, device=device)(arguments)
        wanted_buffers = (x[2] for x in expected)
        for compared in zip(programs, results, wanted, buffers, wanted_buffers, strict=True):
            _compare(*compared)
    except Exception as error:
        return error.with_traceback(None)
    return None


def faults(programs, device):
    """Each failing program and its fault. Programs share a compilation until one of them fails."""
    batches = collections.defaultdict(list)
    for program in programs:
        batches[program if device in ("ndarray", "tch") else program.processor].append(program)
    return [pair for batch in batches.values() for pair in _bisected(batch, device)]


def _bisected(programs, device):
    fault = fault_of(programs, device) if programs else None
    if fault is None:
        return []
    if len(programs) == 1:
        return [(programs[0], fault)]
    middle = len(programs) // 2
    found = _bisected(programs[:middle], device) + _bisected(programs[middle:], device)
    return found or [(programs[0], AssertionError(f"only with the programs after it: {fault}"))]


def is_refusal(fault):
    """Whether capture declined the program and named the cause, which the contract allows."""
    return type(fault) is ws.errors.CaptureError


def minimized(program, fault, device):
    """Drops each line and result without which a fault of the same class remains."""
    for field in ("returned", "body", "setup"):
        for index in reversed(range(len(getattr(program, field)))):
            items = getattr(program, field)
            smaller = replace(program, **{field: items[:index] + items[index + 1 :]})
            try:
                remaining = fault_of([smaller], device)
            except (NameError, RuntimeError, IndexError, ValueError):  # Eager needs that line.
                continue
            if type(remaining) is type(fault):
                program, fault = smaller, remaining
    return program, fault


def report(program, fault, device):
    program, fault = minimized(program, fault, device)
    text = " ".join(str(fault).split())
    return f"# seed {program.seed} on {device}: {type(fault).__name__}: {text}\n{program}\n"
