"""Whether a function still takes every call that its released signature took."""

import inspect

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def _parameters(function):
    """Name -> kind, position and default. A caller never sees the names of *args and **kwargs."""
    found = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        name = parameter.kind.description if parameter.kind in _VARIADIC else parameter.name
        is_positional = parameter.kind in (*_POSITIONAL, inspect.Parameter.VAR_POSITIONAL)
        found[name] = parameter.kind, position if is_positional else None, parameter.default
    return found


def broken_parameters(function, released):
    """Those that were removed or changed, and new ones that are required.

    `released` is any function with the released signature.
    """
    before, now = _parameters(released), _parameters(function)
    changed = [name for name in before if repr(now.get(name)) != repr(before[name])]
    required = [
        name
        for name, (kind, _, default) in now.items()
        if name not in before and kind not in _VARIADIC and default is inspect.Parameter.empty
    ]
    return changed + required
