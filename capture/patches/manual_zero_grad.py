"""Recognizes a hand-written `zero_grad` by its source.

`if p.grad is not None: p.grad.zero_()` skips its body on the first call, so running it does not
show what later calls do. Without its source, the step is simply captured a second time.
"""

from __future__ import annotations

import ast
import functools
import linecache
from types import FrameType
from typing import Literal, TypeAlias

Clearing: TypeAlias = Literal["to_zero", "to_none"]
_BODIES: dict[tuple[str, ...], Clearing] = {
    ("{}.zero_()",): "to_zero",
    ("{}.data.zero_()",): "to_zero",
    ("{}.detach_()", "{}.zero_()"): "to_zero",
    ("{} = None",): "to_none",
}


def clearing_at(frame: FrameType) -> Clearing | None:
    """How the `if` statement that `frame` is testing clears a gradient, if that is all it does."""
    file = frame.f_code.co_filename
    if ".grad is not None" not in linecache.getline(file, frame.f_lineno):
        return None
    return _clearings("".join(linecache.getlines(file))).get(frame.f_lineno)


@functools.lru_cache(maxsize=16)
def _clearings(source: str) -> dict[int, Clearing]:
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:
        return {}
    found = {}
    for node in (x for x in nodes if isinstance(x, ast.If) and not x.orelse):
        grad = ast.unparse(node.test).removesuffix(" is not None")
        owner, _, attribute = grad.rpartition(".")
        body = tuple(ast.unparse(statement).replace(grad, "{}") for statement in node.body)
        if owner.replace(".", "_").isidentifier() and attribute == "grad" and body in _BODIES:
            found[node.lineno] = _BODIES[body]
    return found
