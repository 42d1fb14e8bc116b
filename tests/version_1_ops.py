"""What `version_1_ops.wstep` was traced from. The file is fixed, and so is this."""

import torch
import torch.nn.functional as F

UNARY = """neg abs floor ceil round exp expm1 log log1p sqrt rsqrt sin cos tan asin acos atan sinh
cosh tanh asinh atanh erf erfc erfinv lgamma"""
BINARY = "add sub mul div fmod pow atan2 nextafter maximum minimum eq ne lt le"
BITWISE = "and or xor left_shift right_shift"


def rows(count):
    """Distinct numbers between 0.1 and 0.9."""
    return torch.arange(count * 4.0).view(count, 4).square().mul(0.7).sin() * 0.4 + 0.5


def _with_gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = function(*inputs)
    return result.detach(), torch.autograd.grad(result.sin().sum(), inputs)


def _elementwise(x):
    whole, pair = (x * 7).long(), torch.complex(x, x.flip(0))
    return (
        [getattr(torch, name)(x) for name in UNARY.split()],
        [getattr(torch, name)(x, x.flip(1)) for name in BINARY.split()],
        [getattr(torch, f"bitwise_{name}")(whole, whole.flip(0)) for name in BITWISE.split()],
        (torch.acosh(x + 1), ~whole, torch.where(x > 0.5, x, -x) / len(x)),
        (x.view(torch.int32) >> 23, pair.exp().real * 1, pair.exp().imag * 1),
    )


def _movement(x):
    written, index = x.clone(), (x * 4).long()
    written[1:3], sums = 2, x.sum(0)
    sums[1:3] = 0
    written.as_strided((len(x) - 1,), (3,), 1).mul_(3)
    return (
        (written, x.as_strided((len(x), 2), (3, 2)) * 2, F.pad(x, (1, 2)), torch.cat([x.T, x.T])),
        (x.gather(1, index), x.scatter_add(1, index, x), x.scatter_reduce(1, index, x, "amax")),
        (x.scatter_reduce(1, index, x, "amin"), x.scatter_reduce(1, index, x, "prod")),
        (x.scatter(1, x.argsort(1), x), x + torch.arange(len(x))[:, None], sums),
    )


def _reductions(x):
    return (
        (x.sum(0), x.prod(1), x.amax(1), x.amin(0), (x > 0.5).any(1), (x > 0.2).all(1)),
        (x.cumsum(0), x.cumprod(1), x.cummax(0).values, x.cummin(0).values, x.logcumsumexp(1)),
        (x.argmax(1), x.argmin(1), x.softmax(1), x.log_softmax(0)),
        _with_gradients(lambda x: F.layer_norm(x, (4,)), x),
    )


def _windows(x):
    image, weight = x[None, None], x[:4].reshape(4, 1, 2, 2)
    modes = ("nearest", "nearest-exact", "bilinear", "bicubic")
    layers = [
        lambda x: F.max_pool2d(x, 2),
        lambda x: F.avg_pool2d(x, 3, 1, 1),
        lambda x: F.adaptive_avg_pool2d(x, 4),
        lambda x: F.adaptive_max_pool2d(x, 4),
        *(lambda x, mode=mode: F.interpolate(x, (5, 3), mode=mode) for mode in modes),
        lambda x: F.scaled_dot_product_attention(x, x * 2, x + 1, is_causal=True),
        # So rare that it drops nothing.
        lambda x: F.scaled_dot_product_attention(x, x * 2, x + 1, dropout_p=1e-9),
    ]
    convolved = _with_gradients(lambda x, w: F.conv2d(x, w, None, 2, 1), image, weight)
    return convolved, [_with_gradients(layer, image) for layer in layers]


def _linear_algebra(x):
    linalg, square = torch.linalg, x[:4] + torch.eye(4)
    definite = square @ square.T
    (u, s, vh), (q, r), spectrum = linalg.svd(square), linalg.qr(square), torch.fft.rfft(x)
    values_alone = torch.ops.aten._linalg_svd(definite, False, False)[1]
    return (
        (linalg.cholesky(definite), linalg.solve(square, definite), linalg.matrix_exp(square)),
        (u * s @ vh, q @ r, values_alone, linalg.eigh(definite).eigenvalues),
        linalg.eig(square).eigenvalues.abs().sort().values,
        (torch.fft.irfft(spectrum * 2), torch.fft.ifft(torch.fft.fft(spectrum) * 2)),
    )


def _control_flow(x):
    chosen = torch.cond(x.sum() > 15, torch.sin, torch.cos, (x,))
    start = torch.tensor(0), x
    return chosen, torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * 2), start)[1]


def every_op(x):
    families = _elementwise, _movement, _reductions, _windows, _linear_algebra, _control_flow
    return [family(x) for family in families], torch.rand(len(x)) < 1
