"""`wholestep compile --quantize`, which has torchao quantize a model."""

from __future__ import annotations

import importlib
from typing import Any

from ..ir.errors import WholestepError
from ..runtime.devices import is_installed

_GROUP = 32


def quantize(model: Any, kind: str, name: str) -> None:
    """Changes its linear layers in place, and any embedding that shares its weight with one."""
    import torch
    from torch import nn

    if not isinstance(model, nn.Module):
        raise WholestepError(
            f"--quantize is for a model, and {name} gives a function. Call torchao's quantize_ on "
            "the model in your own code, and compile it without that option."
        )
    if not is_installed("torchao"):
        raise WholestepError("--quantize needs torchao. Install it with: pip install torchao")
    ao = importlib.import_module("torchao.quantization")
    four_bits = torch.int4  # type: ignore[attr-defined]
    config = {
        "int8": ao.Int8WeightOnlyConfig,
        "int8-dynamic": ao.Int8DynamicActivationInt8WeightConfig,
        "int4": lambda: ao.IntxWeightOnlyConfig(four_bits, ao.PerGroup(_GROUP)),
    }[kind]()
    unit = _GROUP if kind == "int4" else 1
    # Attention's own projection is read as a plain weight, and never called.
    inner = {x.out_proj for x in model.modules() if isinstance(x, nn.MultiheadAttention)}
    layers = {x for x in model.modules() if isinstance(x, nn.Linear) and x.in_features % unit == 0}
    # A weight that is computed on each call, as under weight_norm or pruning, cannot be replaced.
    layers = {x for x in layers if isinstance(x.weight, nn.Parameter)}
    if not (layers := layers - inner):
        wide = f" whose inputs are a multiple of {unit}" * (unit > 1)
        raise WholestepError(f"{name} has no nn.Linear{wide} to quantize. Leave that option out.")
    by_weight = {id(x.weight): x for x in layers}
    tables = (x for x in model.modules() if isinstance(x, nn.Embedding))
    tied = [(x, by_weight[id(x.weight)]) for x in tables if id(x.weight) in by_weight]
    ao.quantize_(model, config, lambda module, _: module in layers)
    for table, layer in tied:
        table.weight = layer.weight
