"""A fixed slice of the OpInfo sweep. `make conformance` runs all of it."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

FLOAT32_ENTRIES = """linalg.lstsq unsafe_split nn.functional.pdist to nn.functional.conv3d
nn.functional.avg_pool2d var.unbiased index_reduce.prod split atleast_3d
nn.functional.interpolate.nearest-exact nn.functional.l1_loss"""
SLICES = {
    ("cpu", "float32", "forward"): FLOAT32_ENTRIES,
    ("cpu", "float32", "gradients"): """nn.functional.max_unpool3d.grad take masked.median expm1
        index_reduce.mean dsplit nn.functional.fractional_max_pool3d float addr special.ndtri
        tensordot bmm""",
    ("cpu", "int64", "forward"): """zero_ digamma positive special.i0e reciprocal fft.hfft2
        fft.hfftn unsqueeze_copy matmul unique_consecutive log10 isclose""",
    ("cpu", "float16", "forward"): """nn.functional.max_unpool3d.grad index_reduce.mean repeat char
        std le stack sparse.mm.reduce linalg.vector_norm nn.functional.local_response_norm
        randn_like masked.argmax""",
    ("xla:cpu", "float32", "forward"): FLOAT32_ENTRIES,
    ("ndarray", "bfloat16", "forward"): """nn.functional.linear_cross_entropy cov stack trapezoid
        softmax.with_dtype diagonal_scatter frac polygamma.polygamma_n_0 tensor_split square amax
        char""",
    ("ndarray", "complex64", "forward"): """slice linalg.qr pow unbind linalg.cholesky unfold_copy
        scatter_add add __rmul__ outer transpose _unsafe_masked_index_put_accumulate""",
    ("ndarray", "float64", "inplace"): """polygamma.polygamma_n_2 nn.functional.rrelu resize_as_ tan
        tril nn.functional.silu rsqrt frac copysign cosh index_fill uniform""",
}
NOT_PASSED = {
    "unique_consecutive": (
        "refused",
        "the shape that aten.unique_consecutive.default returns depends on tensor data, and a "
        "graph's shapes are fixed",
    ),
    "sparse.mm.reduce": ("refused", "only dense tensors with memory can be captured"),
    "uniform": ("excluded", "random; only shapes and dtypes are compared"),
}
"""The status and the cause of each entry that does not pass. All others must."""
ABSENT = {f"nn.functional.{x}" for x in ["linear_cross_entropy"] if not hasattr(F, x)}
"""The entries that this release of torch lacks."""
SAMPLES = 2


@pytest.mark.parametrize(("device", "dtype", "mode"), SLICES)
def test_each_entry_matches_eager_or_is_refused_as_listed(monkeypatch, device, dtype, mode):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    from opinfo_entries import entries
    from opinfo_judge import judge

    names = [x for x in SLICES[device, dtype, mode].split() if x not in ABSENT]
    verdicts = {x: judge(entries()[x], device, getattr(torch, dtype), mode, SAMPLES) for x in names}
    outcomes = {name: (verdict.status, verdict.detail) for name, verdict in verdicts.items()}
    assert outcomes == {name: NOT_PASSED.get(name, ("pass", "")) for name in names}
    assert [name for name, verdict in verdicts.items() if verdict.fallbacks] == []
