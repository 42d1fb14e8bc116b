"""A wrong stack depth would have the tracer touch memory that holds no object."""

import argparse
import asyncio.base_events
import dis
import sys
import types
import typing

import pytest
import torch

import wholestep as ws
from support import compile_whole
from wholestep.capture.tracing.instructions import decode, variables_of


def all_code(module):
    with open(module.__file__, encoding="utf-8") as file:
        pending = [compile(file.read(), module.__file__, "exec")]
    for code in pending:
        pending += (x for x in code.co_consts if isinstance(x, types.CodeType))
    return pending


@pytest.mark.parametrize("module", [argparse, asyncio.base_events, typing, torch.nn.functional])
def test_decoding_agrees_with_dis_and_with_the_compilers_stack_size(module):
    for code in all_code(module):
        decoded, variables = decode(code), len(variables_of(code))
        listed = {
            (x.opname, x.argval) for x in dis.get_instructions(code) if x.opcode in dis.hasname
        }
        assert {(x.opname, x.name) for x in decoded if x.name} <= listed
        depths = [x.used - variables for x in decoded]
        assert min(depths) == 0 and max(depths) <= code.co_stacksize + 1, code
        returns = [
            depth for x, depth in zip(decoded, depths, strict=True) if "RETURN_V" in x.opname
        ]
        assert set(returns) <= {1}, code


def test_a_function_with_over_256_names():
    namespace = {"__name__": __name__, **{f"w{i}": float(i) for i in range(300)}}
    body = " + ".join(f"w{i}" for i in range(300))
    exec(f"def step(x):\n global w299\n y = x * ({body})\n w299 += 1\n return y", namespace)
    step = compile_whole(namespace["step"], "ndarray")
    assert [step(torch.ones(())).item() for _ in range(3)] == [44850, 44851, 44852]
    assert ws.explain(step).captures == 1


def test_generators_patterns_classes_and_deletions(told_twice):
    def story(wrap):
        settings, count = {"mode": ("scale", 2.0), "gone": 0}, 0

        def numbers():
            nonlocal count
            for _ in range(2):
                count += 1
                yield count

        class Base:
            gain = 1.0

        class Derived(Base):
            def apply(self, x):
                return x * super().gain

        @wrap
        def step(x):
            class Local:
                offset = count

            match settings:
                case {"mode": ("scale", float(by))}:
                    x = x * by
            settings["gone"] = 1
            del settings["gone"]
            Base.gain += 1
            return (
                Derived().apply(x) + sum(numbers()) + Local.offset + max([n + 1 for n in (count,)])
            )

        for call in range(6):
            settings["mode"] = "scale", 1.0 + call // 3
            yield step(torch.ones(2)), count, Base.gain, settings

    told_twice(story, captures=4)


def test_a_debuggers_trace_function_is_put_back():
    lines = []

    def trace(frame, event, _):
        lines.append(event) if frame.f_code is marker.__code__ else None

    def marker(): ...

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        compile_whole(torch.neg, "ndarray")(torch.ones(1))
        marker()
    finally:
        sys.settrace(previous)
    assert lines == ["call"]
