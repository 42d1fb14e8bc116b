"""Decodes a code object, and works out how deep the stack is before each instruction.

`dis` gives the same, but takes ten times as long, and a capture meets hundreds of functions.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_NAMES = dis.opname
_JUMPS = {op for op in dis.hasjrel if _NAMES[op] != "END_ASYNC_FOR"}
_ENDS = {
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
    *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
}
_FLAG_BITS = {"LOAD_GLOBAL": 1, "LOAD_SUPER_ATTR": 2, "LOAD_ATTR": sys.version_info >= (3, 12)}
"""How many low bits of the argument are no part of the name's index."""
_TAKE_NAMES = frozenset(dis.hasname)


class Instruction(NamedTuple):
    offset: int
    """That of its first EXTENDED_ARG, if it has any, since only that one is sure to be reported."""
    opname: str
    arg: int
    name: str
    """The global or the attribute that it names, if any."""
    used: int
    """How many variables and stack values the frame has before it runs."""


def variables_of(code: CodeType) -> list[str]:
    """The names of a frame's variables, in the order in which the frame holds them."""
    cells = [name for name in code.co_cellvars if name not in code.co_varnames]
    return [*code.co_varnames, *cells, *code.co_freevars]


def decode(code: CodeType) -> list[Instruction]:
    """The instructions that can be reached, in order."""
    raw = list(_unpack(code.co_code))
    position = {offset: index for index, (offset, _, _) in enumerate(raw)}
    handlers = dis.Bytecode(code).exception_entries if code.co_exceptiontable else ()  # type: ignore[attr-defined]
    pending = [(0, 0), *((position[x.target], x.depth + x.lasti + 1) for x in handlers)]
    depths: dict[int, int] = {}
    while pending:
        index, depth = pending.pop()
        while index not in depths and index < len(raw):
            depths[index] = depth
            _, op, arg = raw[index]
            index += 1
            if op in _JUMPS:
                following = raw[index][0] if index < len(raw) else len(code.co_code)
                target = following + 2 * (-arg if "JUMP_BACKWARD" in _NAMES[op] else arg)
                pending.append((position[target], depth + _effect(op, arg, jump=True)))
            if _NAMES[op] in _ENDS:
                break
            depth += _effect(op, arg, jump=False)
    variables = len(variables_of(code))
    return [
        Instruction(offset, _NAMES[op], arg, _name(code, op, arg), variables + depths[index])
        for index, (offset, op, arg) in enumerate(raw)
        if index in depths
    ]


def _unpack(data: bytes) -> Iterator[tuple[int, int, int]]:
    start, extension = None, 0
    for index, op in enumerate(data[::2]):
        if not op:  # Room for an inline cache.
            continue
        start = 2 * index if start is None else start
        arg = extension | data[2 * index + 1]
        if op == dis.EXTENDED_ARG:
            extension = arg << 8
        else:
            yield start, op, arg
            start, extension = None, 0


def _name(code: CodeType, op: int, arg: int) -> str:
    return code.co_names[arg >> _FLAG_BITS.get(_NAMES[op], 0)] if op in _TAKE_NAMES else ""


def _effect(op: int, arg: int, jump: bool) -> int:
    """`dis.stack_effect`, but for the cases in which that tells the compiler's bookkeeping."""
    match _NAMES[op]:
        case "RETURN_GENERATOR":
            return 1  # The generator is resumed with the value that it is sent.
        case "PRECALL":
            return 0
        case "CALL":
            return -arg - 1
    return dis.stack_effect(op, arg if op >= dis.HAVE_ARGUMENT else None, jump=jump)
