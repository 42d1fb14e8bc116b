"""PyTorch's OpInfo database: its entries, samples and tolerances, and what can be compared."""

import functools
import random

import torch

UNINITIALIZED = "returns uninitialized memory"
RANDOM = "random; only shapes and dtypes are compared"
_EMPTY = "empty empty_like empty_permuted empty_strided new_empty new_empty_strided"
EXCLUDED = dict.fromkeys(_EMPTY.split(), UNINITIALIZED)


@functools.cache
def entries():
    """All entries by name. The database is imported here, since that takes many seconds."""
    flags_were_frozen = torch.backends.flags_frozen()
    from torch.testing._internal import common_methods_invocations as database

    if not flags_were_frozen:  # The import forbids every later `torch.backends.x.y = z`.
        vars(torch.backends.m)["__allow_nonbracketed_mutation_flag"] = True
    # Entries that may draw numbers seed the generator around each call, which capture refuses.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {entry.full_name: entry for entry in database.op_db}


def shuffled_samples(entry, dtype, requires_grad, seed):
    torch.manual_seed(seed)
    samples = list(entry.sample_inputs("cpu", dtype, requires_grad=requires_grad, set_seed=False))
    random.Random(seed).shuffle(samples)
    return samples


def tolerance(entry, dtype):
    """torch.testing's default, or the widest that the entry declares for a CPU."""
    from torch.testing._comparison import default_tolerances
    from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride

    rtol, atol = default_tolerances(dtype)
    for item in entry.decorators:
        if getattr(item, "device_type", None) not in (None, "cpu"):
            continue
        for decorator in getattr(item, "decorators", [item]):
            if isinstance(decorator, toleranceOverride) and dtype in decorator.d:
                declared = decorator.d[dtype]
                rtol, atol = max(rtol, declared.rtol), max(atol, declared.atol)
            elif isinstance(decorator, precisionOverride) and dtype in decorator.d:
                atol = max(atol, decorator.d[dtype])
    return rtol, atol


def _eigh(result, matrix, *args, **kwargs):
    values, vectors = result
    return values, (vectors * values.unsqueeze(-2)) @ vectors.mH, vectors.mH @ vectors


def _svd(u, s, vh):
    rank = s.shape[-1]
    product = (u[..., :rank] * s.unsqueeze(-2)) @ vh[..., :rank, :]
    return s, product, u.mH @ u, vh @ vh.mH


def _torch_svd(result, *args, **kwargs):
    return _svd(result[0], result[1], result[2].mH)


def _selected(dim_position):
    """Any of several equal elements may be chosen, so an index stands for what it points at."""

    def invariant(result, x, *args, **kwargs):
        if isinstance(result, torch.Tensor) or not x.ndim:
            return result
        values, indices = result
        dim = args[dim_position] if len(args) > dim_position else kwargs.get("dim", -1)
        indices = indices if indices.ndim == x.ndim else indices.unsqueeze(dim)
        pointed_at = x.gather(dim, indices)
        return values, pointed_at, indices.sort(dim).values.diff(dim=dim) > 0

    return invariant


INVARIANTS = {
    "linalg.eigh": _eigh,
    "linalg.svd": lambda result, *args, **kwargs: _svd(*result),
    "svd": _torch_svd,
    "topk": _selected(1),
    "kthvalue": _selected(1),
    "median": _selected(0),
    "nanmedian": _selected(0),
    "mode": _selected(0),
}
"""For ops with several right results: `f(result, *arguments)` gives what they have in common."""
