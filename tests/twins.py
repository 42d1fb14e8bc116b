"""Runs one program twice, eagerly and compiled, on objects that start out identical."""

import contextlib
import inspect
import linecache

import pytest
import torch
from torch import nn

import wholestep as ws
from support import assert_close


def _state(thing):
    if isinstance(thing, nn.Module):
        return [thing.state_dict(), [p.grad for p in thing.parameters()]]
    if isinstance(thing, torch.optim.Optimizer):
        rates = [group["lr"] for group in thing.param_groups]
        return [thing.state_dict()["state"], rates]
    return thing.detach() if isinstance(thing, torch.Tensor) else thing


def told(story, wrap):
    torch.manual_seed(0)
    for seen in story(wrap):
        yield _copied([_state(x) for x in (seen if isinstance(seen, tuple) else (seen,))])


def assert_same_yields(found, expected, **tolerances):
    assert expected
    for index, (actual, wanted) in enumerate(zip(found, expected, strict=True)):
        assert_close(actual, wanted, msg=lambda text, i=index: f"yield {i}: {text}", **tolerances)


def assert_same_story(story, device, captures=None, whole=True, **tolerances):
    """`story(wrap)` is a generator that builds its own objects and yields what is to be compared.

    It is run with `wrap` doing nothing, and again with `wrap` compiling: a traced graph, if it is
    also given example arguments. A yielded module or optimizer stands for all of its state.
    `captures` is the total that the story must take.
    """
    compiled = []

    def compiling(target, *examples):
        target = ws.trace(target, *examples) if examples else target
        compiled.append(ws.compile(target, device, options=ws.Options(whole=whole)))
        return compiled[-1]

    expected = list(told(story, lambda target, *_: target))
    assert_same_yields(told(story, compiling), expected, **tolerances)
    if captures is not None:
        reports = [ws.explain(x) for x in compiled]
        assert sum(x.captures for x in reports) == captures, [x.causes for x in reports]
    return compiled


def _copied(value):
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copied(item) for item in value]
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


@contextlib.contextmanager
def raises_at(kind, opening, code):
    """The block raises `kind`, which opens with this text and names the caller's line of `code`."""
    file = inspect.currentframe().f_back.f_back.f_code.co_filename
    with pytest.raises(kind) as caught:
        yield caught
    message, source = str(caught.value), caught.value.source
    assert message.startswith(opening), message
    assert f"{file}:{source.line}" in message, message
    assert code in linecache.getline(file, source.line), message
