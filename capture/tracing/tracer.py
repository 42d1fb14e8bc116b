"""A handler for each instruction that can touch an object from outside the step."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from ...ir import collector
from ...ir.program.guards import PLAIN_TYPES, Guard, IsNotState
from ...ir.program.origins import MISSING, Leaf, is_a
from ..binding import fields
from ..context import StandIn, suspended
from ..frames import Owner, owner_of
from ..recording.recorder import Recorder
from ..scalars.numbers import SYMBOLIC
from ..tensors.named_indexing import NamedIndexing, has_named_item
from . import events, lookalikes, lookups
from .attributes import Attributes, is_usual
from .builtin_models import BuiltinModels
from .calls import EXPOSE, Calls, look_up
from .containers import COLLECTIONS, Containers, plain
from .instructions import Instruction, decode, variables_of
from .internals import OPERATOR_SYMBOLS
from .outer import Outer
from .stack import EMPTY, Loan, Operands, unsupported_python
from .state import OuterState

_NEWEST_KNOWN = (3, 14)
_IN_PLACE = {"+=": "iadd", "*=": "imul", "|=": "ior", "&=": "iand", "-=": "isub", "^=": "ixor"}
_NUMBERS = (int, float, bool, np.float64, *SYMBOLIC)


class _Forwarder:
    """Takes the place of an instruction's object, and gives the instruction our answer."""

    __slots__ = ("answer",)

    def __getattribute__(self, name: str) -> Any:
        return _answer_of(self)()

    def __getitem__(self, key: Any) -> Any:
        return _answer_of(self)()

    def __setattr__(self, name: str, value: Any) -> None: ...

    def __delattr__(self, name: str) -> None: ...


_answer_of, _set_answer = vars(_Forwarder)["answer"].__get__, vars(_Forwarder)["answer"].__set__


def _forwarder(answer: Callable[[], Any] | None = None) -> _Forwarder:
    forwarder = _Forwarder()
    _set_answer(forwarder, answer)
    return forwarder


def _index_by_size(operands: Operands) -> None:
    if type(operands[2]) in (Tensor, nn.Parameter) and has_named_item(operands[1]):
        operands[2] = NamedIndexing(operands[2])


class Stop(NamedTuple):
    instruction: Instruction
    handler: Callable[..., None] | None
    new_cells: Sequence[int]
    """The variables for which the instructions before this one have made cells."""


class Tracer:
    def __init__(
        self,
        recorder: Recorder,
        state: OuterState,
        patches: Mapping[int, Callable[..., Any]],
        patched_attributes: Container[tuple[type, str]],
    ) -> None:
        self._recorder, self.state = recorder, state
        self.containers = Containers(state)
        self._attributes = Attributes(state, self.containers, patched_attributes)
        self.models = BuiltinModels(state, self.containers, self._attributes)
        self.calls = Calls(self.models, patches)
        self.arguments: dict[int, tuple[Leaf, Tensor]] = {}
        """By the id of each stand-in for an argument, its position and the real tensor."""
        self.guards: list[Guard] = []
        self.own_package: str | None = None
        """That of the step function, which counts as the user's code even if it is installed."""
        self._block: Sequence[FrameType] = ()
        self._frame: FrameType | None = None
        self._loan: Loan | None = None
        self._result: Any = MISSING

    @contextlib.contextmanager
    def following(self, block: Sequence[FrameType] = ()) -> Iterator[None]:
        """`block` has the running frames that are part of the step. They own their variables."""
        if sys.version_info[:2] > _NEWEST_KNOWN:
            raise unsupported_python("its instructions are unknown")
        self._block = block
        try:
            # A finalizer of unrelated garbage would be taken for part of the step.
            with collector.paused(), events.observing(self, block):
                yield
        finally:
            self._end_loan()
            self._block, self._frame = (), None

    @property
    def checks_arithmetic(self) -> bool:
        """Whether to guard the range of symbolic numbers here. PyTorch's own stay within it."""
        return not self.state.reader_is_framework and not self.state.is_for_graph

    def note_hook(self, hook: Any) -> None:
        """For a hook that was on a parameter before the capture, and so cannot be replaced."""
        self.state.root(hook, "a hook")
        inner = hook.func if is_a(hook, functools.partial) else hook
        if not self.state.is_for_graph and self.calls.replacement(inner) not in (None, EXPOSE):
            self.state.refuse(
                f"a parameter has the built-in function {getattr(inner, '__name__', inner)} as a "
                "hook, whose effect capture cannot see. Wrap it in a lambda."
            )

    def stops_in(self, code: CodeType) -> dict[int, Any]:
        stops: dict[int, Any] = {}
        cells: list[int] = []
        follows_loan = False
        for instruction in decode(code):
            name = instruction.opname
            if name == "MAKE_CELL":
                cells.append(instruction.arg)
            elif name not in _PROLOGUE or (name == "POP_TOP" and not cells):
                if name in _HANDLERS or cells or follows_loan:
                    stops[instruction.offset] = Stop(instruction, _HANDLERS.get(name), cells)
                cells, follows_loan = [], name in _LENDING
        return stops

    def before(self, frame: FrameType, stop: Stop) -> None:
        instruction, handler, new_cells = stop
        if self._loan is not None:
            self._end_loan()
        operands = Operands(frame, instruction.used)
        if self._result is not MISSING:
            operands[1], self._result = self._result, MISSING
        for index in new_cells:
            cell = operands.variable(index)
            self.state.made[id(cell)] = cell
        if frame is not self._frame:
            self._enter(frame)
        if handler is not None:
            handler(self, frame, instruction, operands)

    def _enter(self, frame: FrameType) -> None:
        self._frame, owner = frame, owner_of(frame.f_code.co_filename)
        if frame.f_code is look_up.__code__:  # It reads for its caller.
            return
        self.state.reader_is_framework = owner is Owner.FRAMEWORK
        self.state.reader_is_user = owner is Owner.USER or (
            owner is Owner.LIBRARY
            and str(frame.f_globals.get("__name__")).partition(".")[0] == self.own_package
        )

    def _end_loan(self) -> None:
        loan, self._loan = self._loan, None
        if loan is not None:
            loan.end()

    # Variables.

    def _read_global(self, frame: FrameType, name: str) -> tuple[Outer, Any]:
        state = self.state
        table = state.globals_of(frame.f_globals)
        value = state.read(table, name)
        if value is MISSING and state.read(state.globals_of(frame.f_builtins), name) is MISSING:
            raise NameError(f"name {name!r} is not defined")
        return table, value

    def _load_global(self, frame: FrameType, instruction: Instruction, operands: Operands) -> None:
        table, _ = self._read_global(frame, instruction.name)
        if table.shadow is not None:
            self._loan = operands.lend_globals(table.shadow)

    def _store_global(self, frame: FrameType, instruction: Instruction, operands: Operands) -> None:
        table, name = self.state.globals_of(frame.f_globals), instruction.name
        if self._store_variable(frame, table, name, instruction, operands):
            # The instruction itself goes to a scratch dict, since the write has been made.
            self._loan = operands.lend_globals({name: None})

    def _store_variable(
        self, frame: FrameType, table: Outer, key: Any, instruction: Instruction, operands: Operands
    ) -> bool:
        """Returns whether the write has been held back."""
        deletes = instruction.opname.startswith("DELETE")
        if deletes and self.state.read(table, key) is MISSING:
            raise NameError(f"name {table.label_of(key)!r} is not defined")
        is_own = frame in self._block
        if is_own:
            table.unwatched = {*table.unwatched, key}
            table.writes.pop(key, None)
        self.state.write(table, key, MISSING if deletes else operands[1])
        return not is_own

    def _load_name(self, frame: FrameType, instruction: Instruction, _: Operands) -> None:
        name, names = instruction.name, frame.f_locals
        if names is not frame.f_globals and (given := self.containers.find(names)) is not None:
            self.containers.read_in_place(given)  # As in `eval(text, {}, settings)`.
        if names is frame.f_globals or name not in names:
            table, value = self._read_global(frame, name)
            self._result = value if name in table.seen else MISSING

    def _store_name(self, frame: FrameType, instruction: Instruction, operands: Operands) -> None:
        names, is_global = frame.f_locals, frame.f_locals is frame.f_globals
        known = self.containers.find(names)
        is_outer = known is not None and not known.is_only_globals
        is_outer |= is_global and names.get("__name__") in sys.modules
        if is_outer and not self.state.is_for_graph:
            self.state.refuse(
                f"the step assigns to {instruction.name} through exec. Assign to it directly."
            )
        if not is_global:
            return
        table = self.state.globals_of(names)
        table.unwatched = {*table.unwatched, instruction.name}
        self._store_variable(frame, table, instruction.name, instruction, operands)

    def _cell(self, frame: FrameType, instruction: Instruction, operands: Operands) -> Outer | None:
        cell, state = operands.variable(instruction.arg), self.state
        if id(cell) in state.made:
            return None
        outer = state.known.get(id(cell))
        return outer or state.root(cell, variables_of(frame.f_code)[instruction.arg])

    def _load_cell(self, frame: FrameType, instruction: Instruction, operands: Operands) -> None:
        if (outer := self._cell(frame, instruction, operands)) is not None:
            if (value := self.state.read(outer, fields.CELL)) is MISSING:
                raise NameError(f"cannot access variable {outer.label!r}, which has no value")
            if fields.CELL in outer.seen or value is not outer.stored(fields.CELL):
                self._loan = operands.lend_cell(instruction.arg, types.CellType(value))

    def _store_cell(self, frame: FrameType, instruction: Instruction, operands: Operands) -> None:
        outer = self._cell(frame, instruction, operands)
        if outer and self._store_variable(frame, outer, fields.CELL, instruction, operands):
            self._loan = operands.lend_cell(instruction.arg, types.CellType(None))

    def _import(self, frame: FrameType, instruction: Instruction, operands: Operands) -> None:
        """Imports it first, for real. The instruction then finds it there."""
        with suspended():
            __import__(instruction.name, frame.f_globals, None, operands[1], operands[2])

    # Attributes.

    def _load_attribute(self, _: FrameType, instruction: Instruction, operands: Operands) -> None:
        owner, name = operands[1], instruction.name
        if (number := lookalikes.value_number(owner)) is not None and name != "__class__":
            if hasattr(number.kind, name) and not name.startswith("__"):
                operands[1] = number.concrete()
        elif (answer := self._attributes.load(owner, name)) is not None:
            operands[1] = _forwarder(answer)

    def _import_from(self, _: FrameType, instruction: Instruction, operands: Operands) -> None:
        if (answer := self._attributes.load(operands[1], instruction.name)) is not None:
            self._result = answer()

    def _load_from_super(self, _: FrameType, instruction: Instruction, operands: Operands) -> None:
        if operands[3] is super and is_a(start := operands[2], type):
            answer = self._attributes.load_from_super(start, operands[1], instruction.name)
            if answer is not None:
                operands[3] = lambda *_: _forwarder(answer)

    def _store_attribute(self, _: FrameType, instruction: Instruction, operands: Operands) -> None:
        value = operands[2] if instruction.opname == "STORE_ATTR" else MISSING
        if self._attributes.store(operands[1], instruction.name, value):
            operands[1] = _forwarder()
        else:
            operands[1] = self._attributes.behind(operands[1])

    def _enter_context(self, _: FrameType, instruction: Instruction, operands: Operands) -> None:
        manager = operands[1]
        self._attributes.outer_of(manager)
        self._attributes.on_class(type(manager), "__exit__")
        method = self._attributes.on_class(type(manager), "__enter__")
        if method is not MISSING:
            self.calls.before_entering(manager, method)

    # Items.

    def _on_method(self, operands: Operands, name: str, depths: Sequence[int], *args: Any) -> None:
        """`depths` has the place of the receiver, and then those of the arguments, or `args`."""
        receiver = operands[depths[0]]
        method = self._attributes.on_class(type(receiver), name)
        is_subscript = name in ("__getitem__", "__setitem__") and len(depths) > 1
        if is_subscript and is_a(receiver, Tensor) and not self.state.is_for_graph:
            operands[depths[1]] = self.models.tensor_index(operands[depths[1]])
        if not (method is MISSING or is_a(method, types.FunctionType) or is_usual(method, name)):
            if name != "__getitem__" and self.state.find(receiver) and not self.state.is_for_graph:
                self.state.refuse(
                    f"{type(receiver).__name__}.{name} is a built-in function that stands for "
                    "another, and capture cannot follow it. Define it with def."
                )
            self.containers.expose_attributes(receiver)
        if (outer := self.models.native_container(receiver, name)) is not None:
            given = args or tuple(map(operands.__getitem__, depths[1:]))
            replaced = self.containers.before_method(outer, name, given)
            for depth, value in zip(depths, replaced, strict=False):
                operands[depth] = value
        elif is_a(method, types.FunctionType):
            self._attributes.outer_of(receiver)
        elif is_a(receiver, np.ndarray) and id(receiver) in self.state.known:
            self._on_array(operands, name, depths, self.state.known[id(receiver)], args)
        elif name == "__contains__" or not is_a(receiver, (*COLLECTIONS, tuple)):
            self._expose(operands, depths, deep=not is_a(receiver, dict | set))
        else:
            self._expose(operands, depths[1:2], deep=False)

    def _on_array(
        self, operands: Operands, name: str, depths: Sequence[int], outer: Outer, args: Any
    ) -> None:
        if name == "__getitem__":
            item = self.models.array_item(outer, *args or [operands[1]])
            operands[depths[0]] = _forwarder(lambda: item)
        else:
            self._expose(operands, depths)

    def _index_by_counter(self, frame: FrameType, operands: Operands, is_read: bool) -> None:
        table, index, history = operands[2], operands[1], self.state.history
        parts = index if type(index) is tuple else (index,)
        counters = [*map(lookups.counter_in, parts)]
        if history is None or not any(counters) or self.state.reader_is_framework:
            return
        known = self._recorder.host_values
        values = tuple(int(known.peek(x.value)) for x in counters if x)  # type: ignore[arg-type]
        if not history.looks_up((frame.f_code, frame.f_lasti), values):
            known.indices.update(x.value for x in counters if x and history.may_look_up)
            return
        if is_a(table, Tensor):
            pairs = zip(parts, counters, strict=True)
            operands[1] = tuple(x if n is None else lookups.as_position(n) for x, n in pairs)
        elif is_read and (counter := lookups.counter_in(index)) is not None:
            entry = lookups.table_entry(self.containers, table, counter)
            if entry is not None:
                operands[2], operands[1] = [entry], 0

    def _get_item(self, frame: FrameType, _: Instruction, operands: Operands) -> None:
        self._index_by_counter(frame, operands, is_read=True)
        self._on_method(operands, "__getitem__", (2, 1))
        _index_by_size(operands)

    def _set_item(self, frame: FrameType, _: Instruction, operands: Operands) -> None:
        self._index_by_counter(frame, operands, is_read=False)
        self._on_method(operands, "__setitem__", (2, 1, 3))
        _index_by_size(operands)

    def _delete_item(self, _: FrameType, __: Instruction, operands: Operands) -> None:
        self._on_method(operands, "__delitem__", (2, 1))

    def _get_slice(self, _: FrameType, __: Instruction, operands: Operands) -> None:
        self._on_method(operands, "__getitem__", (3,), slice(operands[2], operands[1]))

    def _set_slice(self, _: FrameType, __: Instruction, operands: Operands) -> None:
        self._expose(operands, (4,), deep=False)
        self._on_method(operands, "__setitem__", (3,), slice(operands[2], operands[1]), operands[4])

    def _contains(self, _: FrameType, __: Instruction, operands: Operands) -> None:
        if type(keys := operands[1]) in (frozenset, set, dict) and not self.containers.find(keys):
            operands[2] = self.containers.among(keys, operands[2])
        self._on_method(operands, "__contains__", (1, 2))

    # Operands that C code reads.

    def _expose(self, operands: Operands, depths: Sequence[int], deep: bool = True) -> None:
        for depth in depths:
            value = operands[depth]
            if type(value) not in PLAIN_TYPES and value is not EMPTY:
                operands[depth] = self.containers.expose(value, deep)

    def _iterate(self, _: FrameType, __: Instruction, operands: Operands) -> None:
        value = operands[1]
        if is_a(self._attributes.on_class(type(value), "__iter__"), types.FunctionType):
            self._attributes.outer_of(value)
        else:
            self._expose(operands, (1,), deep=False)

    def _take_items(self, _: FrameType, __: Instruction, operands: Operands) -> None:
        self._expose(operands, (1,), deep=False)

    def _yield(self, _: FrameType, __: Instruction, operands: Operands) -> None:
        """What takes the value may be C code."""
        if self.containers.find(operands[1]) is not None:
            self._expose(operands, (1,), deep=False)

    def _format(self, _: FrameType, instruction: Instruction, operands: Operands) -> None:
        has_spec = instruction.opname == "FORMAT_WITH_SPEC" or (
            instruction.opname == "FORMAT_VALUE" and instruction.arg & 4
        )
        self._expose(operands, (2 if has_spec else 1,))

    def _compare(self, _: FrameType, __: Instruction, operands: Operands) -> None:
        self._expose(operands, (1, 2))

    def _match(self, _: FrameType, instruction: Instruction, operands: Operands) -> None:
        if instruction.opname == "MATCH_CLASS":
            operands[3] = plain(operands[3])
            self._attributes.outer_of(operands[3])
            self.containers.expose_attributes(operands[3])
        else:
            self._expose(operands, (2,), deep=False)

    def _test(self, _: FrameType, __: Instruction, operands: Operands) -> None:
        if type(value := operands[1]) not in PLAIN_TYPES:
            operands[1] = self.models.truth_operand(value)

    def _operator(self, frame: FrameType, instruction: Instruction, operands: Operands) -> None:
        symbol, left, right = OPERATOR_SYMBOLS[instruction.arg], operands[2], operands[1]
        if symbol == "[]":
            self._get_item(frame, instruction, operands)
        elif type(left) in PLAIN_TYPES and type(right) in PLAIN_TYPES:
            return
        elif is_a(left, _NUMBERS) and is_a(right, _NUMBERS):
            is_symbolic = lookalikes.value_number(left) or lookalikes.value_number(right)
            is_checked = is_symbolic and self.checks_arithmetic
            if is_checked and not lookalikes.is_exact(symbol.rstrip("="), left, right):
                operands[2], operands[1] = plain(left), plain(right)
        elif symbol in _IN_PLACE and self.containers.find(left) is not None:
            self._on_method(operands, f"__{_IN_PLACE[symbol]}__", (2, 1))
        else:
            self._expose(operands, (1, 2), deep=symbol not in ("+", "+=", "|", "|="))

    def _is(self, _: FrameType, __: Instruction, operands: Operands) -> None:
        known = self.state.known
        for depth, other in ((1, operands[2]), (2, operands[1])):
            value = operands[depth]
            if (outer := known.get(id(value))) is not None:
                operands[depth] = outer.value  # Not its shadow.
            elif value is not other and lookalikes.are_cached_alike(value, other):
                operands[depth] = plain(value)
            elif id(value) in self.arguments and _is_real_tensor(other):
                self._compare_argument(*self.arguments[id(value)], other)

    def _compare_argument(self, leaf: Leaf, real: Tensor, other: Tensor) -> None:
        if self.state.is_for_graph:
            return
        if real is other:
            self.state.refuse(
                "the step asks whether an argument is a tensor that it also reaches by itself, "
                "and it is. Reach that tensor in only one way."
            )
        self.guards.append(IsNotState(leaf, other))

    # Calls and errors.

    def _call(self, _: FrameType, instruction: Instruction, operands: Operands) -> None:
        first = 1 + (instruction.opname == "CALL_KW")
        place = first + instruction.arg + 1
        place -= operands[place] is EMPTY
        callee = operands[place]
        if callee is next and id(operands[first + instruction.arg - 1]) not in self.state.known:
            return  # No frame of ours comes between a generator and its caller.
        replacement = self.calls.replacement(callee)
        if replacement is EXPOSE:
            self._expose(operands, range(first, place))
        elif replacement is not None and (instruction.arg or callee not in (vars, dir)):
            operands[place] = replacement

    def _call_unpacked(self, _: FrameType, instruction: Instruction, operands: Operands) -> None:
        positional = 2 if instruction.arg & 1 or sys.version_info >= (3, 14) else 1
        self._expose(operands, range(1, positional + 1), deep=False)
        place = positional + (2 if sys.version_info >= (3, 13) else 1)
        if self.calls.replacement(callee := operands[place]) is not None:
            operands[place] = functools.partial(self.calls.call, callee)

    def _repeat(self, *_: Any) -> None:
        self._recorder.require_progress()
        if self.state.reader_is_user:
            self._recorder.interrupts.deliver()

    def _catch(self, _: FrameType, __: Instruction, operands: Operands) -> None:
        self._recorder.note_caught(operands[1])


def _is_real_tensor(value: Any) -> bool:
    return is_a(value, Tensor) and not is_a(value, StandIn)


_PROLOGUE = {"COPY_FREE_VARS", "RETURN_GENERATOR", "POP_TOP", "RESUME"}
"""They run before a frame is reported."""
_HANDLERS: dict[str, Callable[..., None]] = {
    name: handler
    for names, handler in {
        "LOAD_GLOBAL": Tracer._load_global,
        "STORE_GLOBAL DELETE_GLOBAL": Tracer._store_global,
        "LOAD_NAME": Tracer._load_name,
        "STORE_NAME DELETE_NAME": Tracer._store_name,
        "LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF": Tracer._load_cell,
        "STORE_DEREF DELETE_DEREF": Tracer._store_cell,
        "IMPORT_NAME": Tracer._import,
        "IMPORT_FROM": Tracer._import_from,
        "LOAD_ATTR LOAD_METHOD": Tracer._load_attribute,
        "LOAD_SUPER_ATTR": Tracer._load_from_super,
        "STORE_ATTR DELETE_ATTR": Tracer._store_attribute,
        "BEFORE_WITH LOAD_SPECIAL": Tracer._enter_context,
        "BINARY_SUBSCR": Tracer._get_item,
        "STORE_SUBSCR": Tracer._set_item,
        "DELETE_SUBSCR": Tracer._delete_item,
        "BINARY_SLICE": Tracer._get_slice,
        "STORE_SLICE": Tracer._set_slice,
        "CONTAINS_OP": Tracer._contains,
        "GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX": Tracer._iterate,
        "LIST_EXTEND SET_UPDATE DICT_UPDATE DICT_MERGE GET_LEN": Tracer._take_items,
        "UNARY_NEGATIVE UNARY_INVERT": Tracer._take_items,
        "YIELD_VALUE": Tracer._yield,
        "FORMAT_VALUE FORMAT_SIMPLE FORMAT_WITH_SPEC CONVERT_VALUE": Tracer._format,
        "COMPARE_OP": Tracer._compare,
        "MATCH_CLASS MATCH_KEYS": Tracer._match,
        "TO_BOOL UNARY_NOT JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP": Tracer._test,
        "POP_JUMP_IF_TRUE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_BACKWARD_IF_TRUE": Tracer._test,
        "POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_BACKWARD_IF_FALSE": Tracer._test,
        "BINARY_OP": Tracer._operator,
        "IS_OP": Tracer._is,
        "CALL CALL_KW": Tracer._call,
        "CALL_FUNCTION_EX": Tracer._call_unpacked,
        "JUMP_BACKWARD": Tracer._repeat,
        "PUSH_EXC_INFO": Tracer._catch,
    }.items()
    for name in names.split()
}
_LENDING = {
    name for name in _HANDLERS if name.endswith(("GLOBAL", "DEREF", "LOAD_NAME", "IMPORT_FROM"))
}
"""The instruction after one of these has to tidy up."""
