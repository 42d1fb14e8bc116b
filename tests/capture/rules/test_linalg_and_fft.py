import math
from functools import partial

import pytest
import torch
from gradient_cases import assert_cases_match_eager
from torch import fft, linalg

import wholestep as ws
from support import assert_close, assert_matches_eager

each_dtype = pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])


def positive_definite(a):
    return a @ a.mH + torch.eye(a.shape[-2])


@each_dtype
def test_solutions_inverses_and_determinants(dtype):
    a, b = torch.randn(2, 4, 4, dtype=dtype), torch.randn(4, 4, dtype=dtype)
    cases = [
        (linalg.solve, a, b),
        (linalg.solve, a.mT, b[0]),
        (partial(linalg.solve, left=False), a, b),
        (partial(linalg.solve_triangular, upper=True, left=False, unitriangular=True), a, b),
        (lambda a, b: linalg.lu_solve(*linalg.lu_factor(a), b, adjoint=True), a, b),
        (lambda a, b: torch.cholesky_solve(b, linalg.cholesky(positive_definite(a))), a, b),
        (lambda a: linalg.cholesky(positive_definite(a), upper=True), a),
        (linalg.lu, a[:, :3]),
        (linalg.inv, a),
        *((function, x) for function in (linalg.det, linalg.slogdet) for x in (a, a.mT)),
    ]
    assert_cases_match_eager(cases, "ndarray")


@each_dtype
def test_functions_that_rest_on_orthogonal_factors(dtype):
    a, b = torch.randn(2, 5, 3, dtype=dtype), torch.randn(2, 5, 2, dtype=dtype)
    cases = [
        (linalg.qr, a),
        (linalg.qr, a.mT),
        (linalg.svdvals, a),
        (linalg.pinv, a),
        (partial(linalg.matrix_norm, ord="nuc"), a),
        (lambda a: linalg.eigvalsh(positive_definite(a)), a),
        (lambda a: linalg.eigh(positive_definite(a.mT), "U").eigenvectors.abs(), a),
        (lambda a, b: linalg.lstsq(a, b, driver="gelsd")[:3], a, b),
        (linalg.matrix_exp, a[:, :3] * torch.tensor([0.01, 5]).view(2, 1, 1)),
    ]
    assert_cases_match_eager(cases, "ndarray", strides=False)


def test_a_matrix_of_low_rank(device):
    def run(a, b):
        return linalg.matrix_rank(a), linalg.pinv(a), linalg.lstsq(a.mT, b, driver="gelsd")

    a = torch.randn(5, 2).double() @ torch.randn(2, 4).double()
    assert_matches_eager(run, a, torch.randn(4).double(), device=device)


def test_status_codes_name_the_first_bad_pivot(device):
    def run(a):
        return [
            factor(a).info for factor in (linalg.cholesky_ex, linalg.lu_factor_ex, linalg.inv_ex)
        ]

    a = torch.stack([torch.eye(5).index_fill(0, torch.tensor(row), 0) for row in range(5)])
    assert_matches_eager(run, torch.cat([a, torch.eye(5)[None]]), device=device)


@pytest.mark.parametrize(
    ("function", "fill", "message"),
    [
        (linalg.cholesky, -1, "not positive-definite"),
        (linalg.inv, 1, "singular"),
        (lambda a: linalg.solve(a, a), 0, "singular"),
        (linalg.svdvals, math.nan, "non-finite"),
    ],
)
def test_a_failed_factorization_raises_and_changes_nothing(function, fill, message, device):
    count = torch.zeros(())

    def step(a):
        count.add_(1)
        return function(a)

    compiled = ws.compile(step, device=device)
    assert_close(compiled(2 * torch.eye(2)), function(2 * torch.eye(2)))
    with pytest.raises(RuntimeError, match=message):
        compiled(torch.full((2, 2), float(fill)))
    assert count == 1


def test_empty_matrices(lowered_device):
    def run(square, wide):
        return (
            linalg.det(square),
            linalg.inv(square),
            linalg.svd(wide),
            linalg.qr(wide.mT, "complete"),
        )

    assert_matches_eager(run, torch.ones(2, 0, 0), torch.ones(0, 3), device=lowered_device)


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
def test_fourier_transforms(norm):
    real, both = torch.randn(3, 4, 5).double(), torch.randn(3, 4, 5, dtype=torch.complex128)
    cases = [
        (partial(fft.fft, n=7, dim=1, norm=norm), real),
        (partial(fft.ifftn, dim=(2, 0), norm=norm), both),
        (partial(fft.rfft2, norm=norm), real),
        (partial(fft.rfftn, dim=(1, 0, 2), norm=norm), real),
        (partial(fft.irfftn, dim=(1, 0, 2), norm=norm), both),
        (partial(fft.fftn, dim=(0, 1), norm=norm), real.permute(2, 0, 1)),
        (partial(fft.irfft2, s=(4, 7), norm=norm), both),
        (partial(fft.hfft, dim=0, norm=norm), both),
    ]
    assert_cases_match_eager(cases, "ndarray")


@pytest.mark.parametrize("shape", [(), (3,)])
def test_gradients_through_a_complex_python_number(shape):
    functions = [lambda x: x * (1 + 2j), lambda x: x / 3j, lambda x: (2 - 1j) ** x, lambda x: x**1j]
    inputs = torch.rand(shape) + 1, torch.randn(shape, dtype=torch.complex64)
    assert_cases_match_eager([(f, x) for f in functions for x in inputs], "ndarray")


def test_hann_windows(lowered_device):
    def windows():
        sizes = [(n, periodic) for n in (0, 1, 2, 7) for periodic in (True, False)]
        return [torch.hann_window(*x, dtype=torch.float64) for x in sizes], torch.hann_window(5)

    assert_matches_eager(windows, device=lowered_device)


def test_a_spectrogram(device):
    def spectrogram(x):
        power = torch.stft(x, 8, 3, window=torch.hann_window(8), return_complex=True).abs() ** 2
        return power * fft.rfftfreq(8, 0.5)[:, None], fft.fftfreq(5)

    assert_cases_match_eager(
        [(spectrogram, torch.randn(2, 20))], device, False, rtol=1e-4, atol=1e-5
    )
