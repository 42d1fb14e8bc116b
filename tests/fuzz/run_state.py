"""Compares programs over Python state with eager, over ten calls each.

usage: python tests/fuzz/run_state.py [--count 10000] [--first-seed 0] [--show SEED]
"""

import argparse
import collections
import functools
import linecache
import math
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

import wholestep as ws

sys.path.insert(0, str(Path(__file__).parents[1]))
from fuzz.state_programs import PRELUDE, generate

CALLS = 10
REFUSED_WHOLE = ("has no initialized value", "divided by zero", "and then NumPy reads it")
"""Branches on a number that has come from data, and two ways into one array."""


def described(value, seen):
    """Its type and contents, and which other objects it is the same as or shares memory with."""
    if isinstance(value, torch.Tensor | np.ndarray):
        tensor = torch.as_tensor(value)
        memory = seen.setdefault(tensor.untyped_storage().data_ptr(), len(seen))
        return [type(value).__name__, str(tensor.dtype), memory, *tensor.flatten().tolist()]
    if isinstance(value, list | tuple):
        return [type(value).__name__, *(described(item, seen) for item in value)]
    if isinstance(value, dict):
        return ["dict", *([key, described(item, seen)] for key, item in value.items())]
    if isinstance(value, functools.partial):
        return ["partial", value.keywords["other"]]
    if callable(value):
        return value.__name__
    if hasattr(value, "size"):
        return described(vars(value), seen)
    return [type(value).__name__, sorted(value) if isinstance(value, set) else value]


def agree(a, b):
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(agree, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-3) or (a != a and b != b)
    return a == b


def story(program, seed, wrap):
    """What each call gives or raises, and all the state after it."""
    name = f"<program {seed}>"
    linecache.cache[name] = 0, None, program.source.splitlines(keepends=True), name
    namespace = {"__name__": "program"}
    exec(compile(program.source, name, "exec"), namespace)
    step, between, arguments, observe = namespace["build"]()
    step, generator = wrap(step), torch.Generator().manual_seed(seed)
    for call in range(CALLS):
        try:
            result = step(torch.randn(3, generator=generator), *arguments())
        except (KeyError, IndexError) as error:
            result = type(error).__name__
        yield described([result, observe(), namespace["out"].getvalue()], {}), step
        between(call)


def judge(seed, device="ndarray"):
    """Its level and its number of captures. Raises AssertionError if it differs from eager."""
    program = generate(seed)
    if not (program.branches_on_data or program.has_effects):
        try:
            return _judge(program, seed, device, whole=True)
        except ws.errors.WholestepError as refusal:
            assert any(cause in str(refusal) for cause in REFUSED_WHOLE), refusal
    return _judge(program, seed, device, whole=False)


def _judge(program, seed, device, whole):
    wrap = functools.partial(ws.compile, device=device, options=ws.Options(whole=whole))
    expected, levels = [seen for seen, _ in story(program, seed, lambda f: f)], set()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ws.errors.WholestepWarning)
        for call, (seen, step) in enumerate(story(program, seed, wrap)):
            assert agree(seen, expected[call]), f"call {call}: {seen} instead of {expected[call]}"
            levels.add(bool(ws.explain(step).splits))
    is_split = True in levels
    said = sum("is not one graph" in str(warning.message) for warning in caught)
    assert said == is_split or program.may_raise, f"{said} warnings"
    assert is_split or ws.explain(step).captures, "nothing was captured"
    return ("in pieces" if is_split else "whole"), ws.explain(step).captures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--device", default="ndarray")
    parser.add_argument("--show", type=int, metavar="SEED", help="print one program, and run it")
    options = parser.parse_args()
    if options.show is not None:
        print(generate(options.show).source.removeprefix(PRELUDE))
        print(judge(options.show, options.device))
        return 0
    levels, captures = collections.Counter(), collections.Counter()
    for seed in range(options.first_seed, options.first_seed + options.count):
        try:
            level, count = judge(seed, options.device)
            captures[count] += 1
        except Exception as error:
            level = "wrong" if isinstance(error, AssertionError) else "raised"
            print(f"seed {seed}: {type(error).__name__}: {error}"[:400], flush=True)
        levels[level] += 1
    print(dict(levels), "by captures:", dict(sorted(captures.items())))
    return int(bool(levels["wrong"] or levels["raised"]))


if __name__ == "__main__":
    sys.exit(main())
