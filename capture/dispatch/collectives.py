"""Records the functional collectives, which reach the dispatch mode as ops."""

from __future__ import annotations

from typing import Any

from ...ir import ops
from ..distributed import internals
from ..distributed.groups import Arguments, current_collectives, tensors_in
from ..distributed.order import refuse
from ..shapes.meta import result_types
from ..tracking.trackers import current_trackers
from .call import Call


def record_functional(call: Call) -> Any:
    collectives, memory = current_collectives(), call.memory
    name = call.op.overloadpacket.__name__
    if name in (internals.FUNCTIONAL_WAIT, internals.FUNCTIONAL_WRAPPER):
        if name == internals.FUNCTIONAL_WAIT:
            memory.read(call.args[0])  # Any use of a result waits for it.
        return memory.tensor_at(memory.place(call.args[0]))
    if call.signature.mutates or name.startswith(("isend", "irecv", "batch")):
        refuse(f"the step calls {call.op}. Use the functions of torch.distributed for that.")
    arguments = Arguments(collectives, current_trackers().python)
    positional = arguments.template(call.args)
    keywords = tuple((key, arguments.template(x)) for key, x in call.kwargs.items())
    described = call.infer()
    types = result_types(described)
    blank = [ops.full(x.shape, 0, x.dtype) for x in (types if type(types) is list else [types])]
    result = call.wrap(blank if type(types) is list else blank[0], described, call.device())
    position = collectives.start(
        name, arguments.operands, (None, str(call.op), positional, keywords, False)
    )
    collectives.expect(position, name, tensors_in(result), waits_by_itself=True)
    return result
