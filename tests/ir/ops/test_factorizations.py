"""Each factorization's NumPy definition and XLA lowering, against what defines it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from wholestep.ir import ops
from wholestep.ir.errors import InvalidGraphError
from wholestep.ir.graph import Graph, Input, Role
from wholestep.ir.interpreter import run_graph
from wholestep.ir.types import BFLOAT16, FLOAT32
from wholestep.runtime.backends.xla.compiler import compile_graph
from wholestep.runtime.backends.xla.internals import host_device, put, sharding_on


def on_xla(graph, array):
    argument = put(array, sharding_on(host_device()), copy=True)
    return [np.asarray(x) for x in compile_graph(graph, host_device())(argument)]


@pytest.fixture(params=[run_graph, on_xla])
def run(request):
    def run(build, array):
        a = ops.placeholder(array.dtype, array.shape)
        outputs = build(a)
        arrays = request.param(Graph([Input(a, Role.ARGUMENT, "a")], outputs), array)
        assert [(x.dtype, x.shape) for x in arrays] == [x.type for x in outputs]
        return arrays

    return run


def matrices(rows, columns):
    real, imag = np.random.default_rng(0).normal(size=(2, 2, rows, columns))
    return (real + 1j * imag).astype(np.complex64)


def assert_equal_matrices(actual, expected):
    assert_allclose(actual, expected, atol=2e-5)


def test_lu_factors_multiply_to_the_reordered_rows(run):
    a = matrices(4, 3)
    packed, order = run(lambda a: [ops.lu(a)[0], ops.row_order(ops.lu(a)[1], 4)], a)
    product = (np.tril(packed, -1) + np.eye(4, 3)) @ np.triu(packed[:, :3])
    assert_equal_matrices(product, np.take_along_axis(a, order[..., None], 1))


def test_reflectors_give_orthonormal_columns(run):
    a = matrices(4, 3)
    packed, q = run(lambda a: [ops.reflectors(a)[0], ops.reflector_product(*ops.reflectors(a))], a)
    assert_equal_matrices(q @ np.triu(packed[:, :3]), a)
    assert_equal_matrices(q.conj().mT @ q, [np.eye(3)] * 2)


def test_hermitian_factors_read_only_the_lower_triangle(run):
    a = matrices(3, 3) @ matrices(3, 3).conj().mT + np.eye(3, dtype=np.complex64)
    spoiled = a + np.triu(matrices(3, 3), 1)
    lower, info, values, vectors = run(lambda a: [*ops.cholesky(a), *ops.eigh(a)], spoiled)
    assert not info.any()
    assert_equal_matrices(lower @ lower.conj().mT, a)
    assert_equal_matrices(a @ vectors, vectors * values[:, None])


def test_singular_values_and_eigenvalues(run):
    a = matrices(3, 3)
    u, s, vh, alone, values, vectors = run(
        lambda a: [*ops.svd(a), ops.singular_values(a), *ops.eig(a)], a
    )
    assert_equal_matrices(u * s[:, None] @ vh, a)
    assert_equal_matrices(alone, s)
    assert_equal_matrices(a @ vectors, vectors * values[:, None])


def test_the_exponential_of_a_rotation(run):
    angles = np.array([0, 1e-3, 40])
    (power,) = run(lambda a: [ops.matrix_exp(a)], angles[:, None, None] * [[0, -1], [1, 0]])
    assert_allclose(power[:, :, 0], np.stack([np.cos(angles), np.sin(angles)], 1), atol=1e-13)


def test_a_nan_spoils_only_its_own_matrix(run):
    a = np.stack([np.eye(2), np.full((2, 2), np.nan)]).astype(FLOAT32)
    for result in run(lambda a: [ops.singular_values(a), ops.eigh(a)[0], ops.matrix_exp(a)], a):
        assert np.isfinite(result[0]).all()
        assert np.isnan(result[1]).all()


def test_the_inverse_transforms_undo_the_forward_ones(run):
    def there_and_back(x):
        half = ops.fourier("fft", ops.fourier("rfft", x, 2, 5), 1, 3)
        return [half, ops.fourier("irfft", ops.fourier("ifft", half, 1, 3), 2, 5)]

    x = np.ascontiguousarray(matrices(3, 5).real)
    half, back = run(there_and_back, x)
    assert_equal_matrices(half, np.fft.rfft2(x))
    assert_equal_matrices(back, x)


@pytest.mark.parametrize(
    ("dtype", "shape"), [(FLOAT32, (2, 3)), (FLOAT32, (2,)), (BFLOAT16, (2, 2))]
)
def test_cholesky_is_typed_for_wide_square_matrices_only(dtype, shape):
    with pytest.raises(InvalidGraphError):
        ops.cholesky(ops.placeholder(dtype, shape))
