"""Writes a script that shows one fault, with its data, into a new temporary folder.

The script prints the difference and fails for as long as the fault is there.
"""

from __future__ import annotations

import math
import tempfile
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..capture.internals import Op
from ..explanation.text import printable
from ..runtime.devices import Device
from .shrink import Case

_HEAD = """\
{cause}
from pathlib import Path

import torch

import wholestep as ws
{imports}
data = torch.load(Path(__file__).with_name("data.pt"), weights_only=False)
"""
_GRAPH_IMPORTS = """\
from wholestep.ir.graph import Graph, Input, Role
from wholestep.ir.ops import constant, placeholder, results
from wholestep.ir.types import DTYPES
from wholestep.ir.value import apply
from wholestep.verification.shrink import Case, Shrinker
"""
_GRAPH_TAIL = """\
shrinker = Shrinker(ws.Device({device!r}), torch.device({place!r}))
mismatch = shrinker.mismatch(Case(graph, data["inputs"]))
print(mismatch or "ok")
raise SystemExit(mismatch is not None)
"""
_OP_TAIL = """\
op = torch.ops.{op}
report = ws.verify(lambda args, kwargs: op(*args, **kwargs), *data, device={device!r}, steps=1)
print(report)
raise SystemExit(not report.ok)
"""


def for_graph(case: Case, device: Device, place: torch.device, cause: str) -> Path:
    """The script builds the graph op by op, and compares `device` with the interpreter."""
    graph, attributes = case.graph, []

    def as_code(value: Any) -> str:
        """Python text for `value`. One that has no literal is stored in data.pt."""
        if isinstance(value, np.dtype):
            return f"DTYPES[{value.name!r}]"
        if _is_literal(value):
            return repr(value)
        attributes.append(value)
        return f'data["attributes"][{len(attributes) - 1}]'

    names = {entry.value: f"x{index}" for index, entry in enumerate(graph.inputs)}
    lines = [f"{name} = placeholder({as_code(x.dtype)}, {x.shape})" for x, name in names.items()]
    for index, node in enumerate(graph.nodes):
        operands = [names[x] for x in node.operands]
        if node.op == "result":
            built = f"results({operands[0]})[{node.attrs['index']}]"
        elif node.op == "constant" and not node.ndim and _is_literal(node.attrs["data"].item()):
            built = f"constant({node.attrs['data'].item()!r}, {as_code(node.dtype)})"
        else:
            attrs = (f"{name}={as_code(value)}" for name, value in node.attrs.items())
            built = f"apply({', '.join([repr(node.op), *operands, *attrs])})"
        names[node] = f"v{index}"
        lines.append(f"v{index} = {built}  # {node.type}")
    inputs = (f"Input({names[x.value]}, Role.{x.role.name}, {x.name!r})" for x in graph.inputs)
    outputs = (names[output] for output in graph.outputs)
    updates = (f"{names[state]}: {names[new]}" for state, new in graph.updates.items())
    parts = f"[{', '.join(inputs)}], [{', '.join(outputs)}], {{{', '.join(updates)}}}"
    tail = _GRAPH_TAIL.format(device=device.name, place=str(place))
    lines += [f"graph = Graph({parts})", "", tail]
    data = {"inputs": list(case.inputs), "attributes": attributes}
    return _write(cause, _GRAPH_IMPORTS, "\n".join(lines), data)


def for_op(op: Op, args: Any, kwargs: dict[str, Any], device: Device, cause: str) -> Path:
    return _write(cause, "", _OP_TAIL.format(op=op, device=device.name), (args, kwargs))


def _is_literal(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_literal, value))
    return type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))


def _write(cause: str, imports: str, body: str, data: Any) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="wholestep-verify-"))
    torch.save(data, folder / "data.pt")
    comment = textwrap.fill(printable(cause), 100, initial_indent="# ", subsequent_indent="# ")
    script = folder / "reproduce.py"
    script.write_text(f"{_HEAD.format(cause=comment, imports=imports)}\n{body}", "utf-8")
    return script
