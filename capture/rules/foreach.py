"""The `_foreach_` ops, each as its plain op on every tensor of the list."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..internals import Op
from ..schemas import signature
from .table import FAMILIES, aten, equivalent

_PREFIX = "_foreach_"
_PLAIN: dict[str, Callable[..., Any]] = {
    "norm": lambda x, order=2, dtype=None: aten.linalg_vector_norm(x, order, dtype=dtype),
    "powsum": lambda x, order=2, dtype=None: x.abs().pow(order).sum(dtype=dtype),
    "maximum": aten.clamp_min,
    "minimum": aten.clamp_max,
    "addcmul": lambda x, a, b, value=1: aten.addcmul(x, a, b, value=value),
    "addcdiv": lambda x, a, b, value=1: aten.addcdiv(x, a, b, value=value),
    "copy": lambda x, source, non_blocking=False: aten.copy.default(x, source),
    "zero": torch.zeros_like,
}


def _per_tensor(op: Op) -> Callable[..., Any] | None:
    traits = signature(op)
    name = op.overloadpacket.__name__.removeprefix(_PREFIX).removesuffix("_")
    plain = _PLAIN.get(name) or getattr(torch, name, None)
    if plain is None or traits.has_out:
        return None

    def run(*args: Any, **kwargs: Any) -> list[Tensor] | None:
        count = next(len(x) for x in args if isinstance(x, list))
        columns = [
            [*x.unbind()] if parameter.name == "scalars" and isinstance(x, Tensor) else x
            for x, parameter in zip(args, traits.parameters, strict=False)
        ]
        results = []
        for index in range(count):
            operands = [x[index] if isinstance(x, list) else x for x in columns]
            result = plain(*operands, **kwargs)
            if traits.mutates and not torch.can_cast(result.dtype, operands[0].dtype):
                raise RuntimeError(
                    f"result type {result.dtype} can't be cast to {operands[0].dtype}"
                )
            results.append(operands[0].copy_(result) if traits.mutates else result)
        return None if traits.mutates else results

    return run


FAMILIES[_PREFIX] = _per_tensor


@equivalent(aten._amp_foreach_non_finite_check_and_unscale_.default)
def unscale(grads: list[Tensor], overflowed: Tensor, factor: Tensor) -> None:
    for grad in grads:
        overflowed.masked_fill_(~grad.isfinite().all(), 1)
        grad.mul_(factor.reshape(()))


@equivalent(aten._amp_update_scale_.default)
def update_scale(
    scale: Tensor, streak: Tensor, overflowed: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    failed, is_due = overflowed.reshape(()) != 0, streak + 1 == interval
    grown, shrunk = ((scale.double() * factor).float() for factor in (growth, backoff))
    kept = torch.where(is_due & grown.isfinite(), grown, scale)
    streak.copy_(torch.where(failed | is_due, 0, streak + 1))
    return scale.copy_(torch.where(failed, shrunk, kept))
