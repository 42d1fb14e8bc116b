"""The built-in functions that read or write an object as an instruction does, such as `getattr`."""

from __future__ import annotations

import builtins
import contextvars
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ...ir.errors import PythonWriteError
from ...ir.program.origins import MISSING, Field, is_a
from ...ir.sizes.expressions import assuming
from ...ir.temporary import temporarily
from ..binding import fields
from ..binding.trees import Flattened
from ..context import StandIn, current, suspended
from . import lookalikes
from .attributes import Attributes
from .code_kinds import invoke
from .containers import Containers, iterator_error, plain
from .events import Unobserved
from .held import captured_within
from .outer import Outer
from .state import OuterState, has_state


class _Token(NamedTuple):
    """What `ContextVar.set` returns for a write that is held back."""

    was_written: bool
    seen: Any


class BuiltinModels:
    """Each model takes the function that it stands for, and then that function's arguments."""

    def __init__(self, state: OuterState, containers: Containers, attributes: Attributes) -> None:
        self.state, self.containers, self.attributes = state, containers, attributes
        self.kept_items: list[str] = []
        """The numbers and the like that a graph has taken from iterators, and keeps."""
        models: dict[Any, Callable[..., Any]] = {
            getattr: self._get,
            hasattr: self._has,
            setattr: self._set,
            delattr: self._set,
            vars: self._vars,
            len: self._length,
            bool: self._truth,
            id: self._identity,
            type: self._type,
            isinstance: self._is_instance,
            float: self._convert,
            int: self._convert,
            next: self._next,
            builtins.__build_class__: self.make_class,
            torch.from_numpy: self._from_array,
            torch.as_tensor: self._from_array,
            torch.tensor: self._from_array,
            **dict.fromkeys(_TYPED_CONSTRUCTORS, self._construct_tensor),
        }
        self.table = {id(function): model for function, model in models.items()}
        self.methods: dict[str, Callable[..., Any]] = {
            "__getattribute__": self._get_natively,
            "__setattr__": self._set_natively,
            "__delattr__": self._set_natively,
            "__set__": self._set_by_descriptor,
            "__delete__": self._set_by_descriptor,
            "__subclasses__": self._subclasses,
        }
        """By name, for the methods of any built-in class."""

    def _get(self, _: Any, owner: Any, name: str, *default: Any) -> Any:
        try:
            answer = self.attributes.load(owner, name) if type(name) is str else None
            return invoke(getattr, owner, name) if answer is None else answer()
        except AttributeError:
            if default:
                return default[0]
            raise

    def _has(self, _: Any, owner: Any, name: str) -> bool:
        if (number := lookalikes.value_number(owner)) is not None:
            return hasattr(number.kind, name)
        return self._get(_, owner, name, MISSING) is not MISSING

    def _vars(self, _: Any, owner: Any) -> Any:
        self.attributes.load_natively(owner, "__dict__")
        return invoke(vars, owner)

    def _set(self, original: Any, owner: Any, name: str, *value: Any) -> None:
        if not self.attributes.store(owner, name, *value or [MISSING]):
            invoke(original, owner, name, *value)

    def _get_natively(self, original: Any, owner: Any, name: str) -> Any:
        answer = self.attributes.load_natively(owner, name)
        return invoke(original, owner, name) if answer is None else answer()

    def _set_natively(self, original: Any, owner: Any, name: str, *value: Any) -> None:
        if not self.attributes.store_natively(owner, name, *value or [MISSING]):
            invoke(original, owner, name, *value)

    def _set_by_descriptor(self, original: Any, descriptor: Any, owner: Any, *value: Any) -> None:
        is_native = not is_a(descriptor, property)
        if not (
            is_native
            and self.attributes.store_natively(owner, descriptor.__name__, *value or [MISSING])
        ):
            invoke(original, descriptor, owner, *value)

    def native_container(self, value: Any, *methods: str) -> Outer | None:
        """The record of an outer collection, unless its class defines one of these in Python."""
        outer = self.containers.find(value)
        found = (self.attributes.on_class(type(value), name) for name in methods)
        return None if outer is None or types.FunctionType in map(type, found) else outer

    def _length(self, _: Any, sized: Any) -> Any:
        if (outer := self.native_container(sized, "__len__")) is not None:
            return self.containers.length(outer)
        if is_a(sized, np.ndarray):
            self.attributes.load(sized, "shape")
        elif is_a(sized, torch.Tensor) and type(sized).__len__ is torch.Tensor.__len__:
            if assuming.facts is not None and self.state.reader_is_user and sized.ndim:
                return sized.shape[0]  # `len` must return an int, which would fix a named size.
        elif self.containers.find(sized) is None:
            self.attributes.on_class(type(sized), "__len__")
            self.containers.expose(sized, deep=False)
        return invoke(len, sized)

    def truth_operand(self, value: Any) -> Any:
        """What to test in place of `value`."""
        if (outer := self.native_container(value, "__bool__", "__len__")) is not None:
            return self.containers.before_method(outer, "__bool__", ())[0]
        return value if self.containers.find(value) else self.containers.expose(value, deep=False)

    def _truth(self, _: Any, value: Any = False) -> bool:
        return invoke(bool, self.truth_operand(value))

    def _identity(self, _: Any, value: Any) -> int:
        if (outer := self.state.known.get(id(value))) is not None:
            value = outer.value  # Not its shadow.
        if outer is not None or is_a(value, StandIn):
            self.state.identified[id(value)] = value
        return id(value)

    def _type(self, _: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1:
            return self.make_class(type, *map(self.containers.expose, args), **kwargs)
        self.attributes.outer_of(args[0])
        # PyTorch's own code has ways for subclasses of Tensor, and stand-ins need those.
        return type(args[0]) if self.state.reader_is_framework else lookalikes.type_of(args[0])

    def make_class(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The metaclass gets the new class before this returns, and it is the step's own."""
        name = next((x for x in args[:2] if type(x) is str), None)
        with temporarily(self.state, "class_being_made", name):
            made = invoke(original, *args, **kwargs)
        self.state.made[id(made)] = made
        return made

    def _is_instance(self, _: Any, value: Any, classes: Any) -> bool:
        self.attributes.outer_of(value)
        is_flag = self.state.reader_is_framework and is_a(value, torch.SymBool)
        return isinstance(value, classes) if is_flag else lookalikes.is_instance(value, classes)

    def _convert(self, kind: type, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and not self.state.is_for_graph:
            converted = lookalikes.converted(kind, args[0], current().may_branch_on_data)
            if converted is not None:
                return converted
        return self.call_exposed(kind, *args, **kwargs)

    def _next(self, _: Any, iterator: Any, *default: Any) -> Any:
        if not (self.state.is_for_graph and id(iterator) in self.state.known):
            return invoke(next, self.containers.expose(iterator), *default)
        with Unobserved(), suspended():
            item = next(iterator, *default)
            is_data = Flattened((item,), {}).tensors or is_a(item, np.ndarray)
        if is_data:
            raise iterator_error(self.state.known[id(iterator)])
        if self.state.reader_is_user:
            self.kept_items.append(f"next({self.state.known[id(iterator)].label}) = {item!r}")
        return item

    def require_nothing_captured(self, values: Any, where: str) -> None:
        if any(True for _ in captured_within(values[1:], self.state.known)):
            self.state.refuse(
                f"the step leaves a captured value in {where}, and later calls would not. Return "
                "the value from the step instead, and update that object outside it.",
                PythonWriteError,
            )

    def _from_array(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """An outer array's memory is read on each call, like a tensor's."""
        if not args or (tensor := self._tensor_over(args[0])) is MISSING:
            return self.call_exposed(original, *args, **kwargs)
        options = dict(zip(("dtype", "device"), args[1:], strict=False)) | kwargs
        if getattr(original, "args", [original])[0] is torch.tensor:
            tensor = tensor.clone()
        tensor = tensor.to(options.get("device"), options.get("dtype"))
        return tensor.requires_grad_() if options.get("requires_grad") else tensor

    def _construct_tensor(self, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_plain_call = len(args) == 1 and not kwargs and not self.state.is_for_graph
        tensor = self._tensor_over(args[0]) if is_plain_call else MISSING
        if tensor is MISSING or not tensor.ndim:
            return self.call_exposed(cls, *args, **kwargs)
        return tensor.to(torch.get_default_dtype() if cls is torch.Tensor else cls.dtype)

    def call_exposed(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls C code that may read all that it is given."""
        expose = self.containers.expose
        return invoke(function, *map(expose, args), **{k: expose(x) for k, x in kwargs.items()})

    def _tensor_over(self, array: Any) -> Any:
        """MISSING unless it is an outer array whose memory torch can share."""
        outer = self.state.known.get(id(array)) if type(array) is np.ndarray else None
        if outer is None or not array.flags.writeable:
            return MISSING
        with suspended():
            return self.state.read(outer, fields.AS_TENSOR)

    def tensor_index(self, index: Any) -> Any:
        """Makes the outer arrays of positions into tensors, so that each call may bring others."""
        if type(index) is tuple and id(index) not in self.state.known:
            return tuple(x if type(x) is tuple else self.tensor_index(x) for x in index)
        is_positions = type(index) is np.ndarray and index.ndim and index.dtype in _POSITIONS
        tensor = self._tensor_over(index) if is_positions else MISSING
        return index if tensor is MISSING else tensor

    def array_item(self, outer: Outer, index: Any) -> Any:
        """Reads one element, or takes a view and reads nothing."""
        index, array = plain(self.containers.expose(index)), outer.value
        parts = index if type(index) is tuple else (index,)
        is_compound = array.dtype.hasobject or array.dtype.names  # A record is a view, too.
        if is_compound or any(type(x) not in _BASIC_INDICES for x in parts):
            return self.containers.expose(array)[index]
        is_view = is_a(array[index], np.ndarray)
        if not is_view:
            self.containers.require_unwritten(outer)
        form = f"{{}}[{index!r}]"
        return self.state.read(
            outer, Field(form, lambda x: x[index], None, is_view, not is_view, form)
        )

    def _subclasses(self, function: Any, cls: type) -> list[type]:
        if (outer := self.state.find(cls)) is not None:
            self.state.read(outer, fields.SUBCLASSES)
        return function(cls)

    def referent(self, reference: Any) -> Any:
        outer = self.state.known.get(id(reference))
        return reference() if outer is None else self.state.read(outer, fields.REFERENT)

    def context_get(self, outer: Outer, *default: Any) -> Any:
        if (value := self.state.read(outer, fields.CONTEXT_VALUE)) is not MISSING:
            return value
        value = contextvars.Context().run(outer.value.get, *default)
        if not default and has_state(value):
            self.state.root(value, f"the default of {outer.label}")
        return value

    def context_set(self, outer: Outer, value: Any) -> _Token:
        key = fields.CONTEXT_VALUE
        token = _Token(key in outer.writes, outer.seen.get(key, MISSING))
        self.state.write(outer, key, value)
        return token

    def context_reset(self, outer: Outer, token: Any) -> None:
        key = fields.CONTEXT_VALUE
        if not is_a(token, _Token):
            self.state.refuse(
                f"the step resets {outer.label} with a token from outside it. Reset it there."
            )
        outer.seen[key] = token.seen
        if not token.was_written:
            del outer.writes[key]
        if token.seen is MISSING:
            del outer.seen[key]


_BASIC_INDICES = (int, np.int64, slice, type(None), type(...))
_POSITIONS = (np.dtype(np.int64), np.dtype(np.int32))
_TYPED_CONSTRUCTORS = (
    *(torch.Tensor, torch.FloatTensor, torch.DoubleTensor, torch.HalfTensor),
    *(torch.LongTensor, torch.IntTensor, torch.ByteTensor, torch.BoolTensor),
)
