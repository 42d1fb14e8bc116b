"""Which Python code the tracer follows."""

from __future__ import annotations

import sys
from collections.abc import Callable
from enum import Enum, auto
from types import CodeType
from typing import Any, TypeVar

from .. import internals
from .internals import IMPORT_AND_WARNING_MODULES, READING_ATTRIBUTES

F = TypeVar("F", bound=Callable[..., Any])


class Kind(Enum):
    FOLLOWED = auto()
    SKIPPED = auto()
    """Our own code, and code whose only state is a cache that no result depends on."""
    HELPER = auto()
    """Followed if the code that called it is. wholestep uses these packages too."""
    RELAY = auto()
    """Our own code that makes a call for the step. It is skipped, but what it calls is not."""


_SKIPPED = (
    *("wholestep", "importlib", "zipimport", *IMPORT_AND_WARNING_MODULES),
    *("abc", "copyreg", "inspect", "linecache", "re", "traceback", "typing", "warnings"),
    *internals.BOOKKEEPING_MODULES,
)
_SKIPPED_PREFIXES = tuple(f"{name}." for name in _SKIPPED)
_HELPERS = {*sys.stdlib_module_names, "numpy", "ml_dtypes", "sympy"}
_marked: dict[CodeType, Kind] = {}


def followed(function: F) -> F:
    """Marks a function of ours that works on the user's objects as if it were part of the step."""
    pending = [function.__code__]
    for code in pending:
        _marked[code] = Kind.FOLLOWED
        pending += (x for x in code.co_consts if isinstance(x, CodeType))
    return function


def relay(function: F) -> F:
    _marked[function.__code__] = Kind.RELAY
    return function


@relay
def invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def kind_of(code: CodeType, namespace: dict[str, Any]) -> Kind:
    module = str(namespace.get("__name__"))
    if f"{module}.".startswith(_SKIPPED_PREFIXES):
        if (module, code.co_qualname.partition(".<locals>")[0]) in READING_ATTRIBUTES:
            return Kind.HELPER
        return _marked.get(code, Kind.SKIPPED)
    return Kind.HELPER if module.partition(".")[0] in _HELPERS else Kind.FOLLOWED
