import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from gradient_cases import assert_cases_match_eager

import wholestep as ws
from support import assert_matches_eager

LOOSE = {"rtol": 1e-4, "atol": 2e-5}


def image(*spatial, channels=2):
    return torch.randn(2, channels, *spatial)


def channels_last(x):
    return x.to(memory_format=torch.channels_last if x.ndim == 4 else torch.channels_last_3d)


def resizings(mode, antialias=False):
    corners = [None] if mode.startswith(("nearest", "area")) else [False, True]
    corners = corners[:1] if mode == "lanczos" else corners
    targets = [{"size": n} for n in (1, 3, 7, 14, 23)]
    targets += [{"scale_factor": factor} for factor in (0.6, 1.1, 1.7, 2.1, 3)]
    return [
        partial(F.interpolate, mode=mode, align_corners=aligned, antialias=antialias, **target)
        for aligned, target in itertools.product(corners, targets)
    ]


needs_lanczos = pytest.mark.skipif(
    not hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"), reason="this release of torch lacks it"
)


@pytest.mark.parametrize(
    ("mode", "spatial", "antialias"),
    [
        *(
            (mode, (7, 12, 3)[:n], False)
            for mode in ("nearest", "nearest-exact")
            for n in (1, 2, 3)
        ),
        ("nearest", (7, 70), False),
        pytest.param("lanczos", (7, 12), True, marks=needs_lanczos),
        ("area", (7, 12), False),
        ("linear", (7,), False),
        ("trilinear", (7, 4, 3), False),
        *((mode, (7, 12), flag) for mode in ("bilinear", "bicubic") for flag in (False, True)),
    ],
)
def test_interpolation_picks_and_weighs_the_elements_that_eager_does(mode, spatial, antialias):
    cases = [(resize, image(*spatial).double()) for resize in resizings(mode, antialias)]
    assert_cases_match_eager(cases, "ndarray", rtol=1e-5, atol=1e-5)


def test_nearest_interpolation_rounds_positions_in_float32():
    sizes = itertools.product((14, 26, 33), (46, 82, 99), ("nearest", "nearest-exact"))
    cases = [(partial(F.interpolate, size=m, mode=mode), image(n)) for n, m, mode in sizes]
    for spatial in ((2, 200), (2, 3, 4)):
        x = channels_last(image(*spatial, channels=4))
        cases.append((partial(F.interpolate, scale_factor=2.1), x))
    assert_cases_match_eager(cases, "ndarray")


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_bytes_are_resized_to_the_bit(mode, antialias):
    x = channels_last(torch.randint(256, (2, 3, 7, 12), dtype=torch.uint8))
    assert_cases_match_eager([(resize, x) for resize in resizings(mode, antialias)], "ndarray")


def test_one_of_each_kind_compiles(lowered_device):
    x = image(6, 7, channels=4)
    functions = [
        partial(F.interpolate, scale_factor=2),
        partial(F.interpolate, size=(9, 4), mode="bilinear"),
        partial(F.interpolate, size=(2, 3), mode="bicubic", antialias=True),
        partial(F.adaptive_avg_pool2d, output_size=(4, 3)),
        partial(F.adaptive_max_pool2d, output_size=(4, 3)),
        partial(F.pad, pad=(2, 1, 0, 3), mode="reflect"),
        partial(F.pad, pad=(2, 1, 0, 3), mode="replicate"),
        partial(F.group_norm, num_groups=2),
        partial(F.pixel_shuffle, upscale_factor=2),
    ]
    cases = [(function, x) for function in functions]
    assert_cases_match_eager(cases, lowered_device, **LOOSE)


def test_channels_last_results_have_the_strides_of_eager():
    functions = [
        partial(F.interpolate, scale_factor=2),
        partial(F.interpolate, size=(9, 4), mode="bilinear"),
        partial(F.interpolate, size=(9, 4), mode="bicubic", antialias=True),
        partial(F.adaptive_avg_pool2d, output_size=(4, 3)),
        partial(F.adaptive_max_pool2d, output_size=(4, 3)),
        partial(F.avg_pool2d, kernel_size=2),
        partial(F.max_pool2d, kernel_size=2),
        partial(F.pad, pad=(2, 1, 0, 3), mode="reflect"),
        partial(F.pad, pad=(2, 1, 0, 3), mode="replicate"),
        partial(F.group_norm, num_groups=2),
        partial(F.batch_norm, running_mean=None, running_var=None, training=True),
        partial(F.batch_norm, running_mean=torch.randn(8), running_var=torch.rand(8)),
        partial(F.pixel_shuffle, upscale_factor=2),
    ]
    x = channels_last(image(6, 7, channels=8))
    assert_cases_match_eager([(function, x) for function in functions], "ndarray", **LOOSE)


@pytest.mark.parametrize("shape", [(2, 4, 3, 5), (1, 4, 3, 5), (2, 1, 3, 5), (2, 4, 1, 1)])
def test_a_convolution_of_any_permuted_image_has_the_strides_of_eager(shape):
    orders = itertools.permutations(range(4))
    images = [torch.empty_permuted(shape, order).normal_() for order in orders]
    weight = torch.randn(3, shape[1], 2, 2)

    def convolved(images):
        return [F.conv2d(x, weight, padding=1) for x in images]

    actual = ws.compile(convolved, device="ndarray")(images)
    assert [x.stride() for x in actual] == [x.stride() for x in convolved(images)]


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_may_also_crop(mode):
    amounts = [(2, 3), (-1, 3), (2, -2), (0, 0), (-1, -1)]
    cases = [(partial(F.pad, pad=pad, mode=mode), image(6)) for pad in amounts]
    cases.append((partial(F.pad, pad=(1, 2, 0, 1, 2, 0), mode=mode), image(3, 2, 4)))
    assert_cases_match_eager(cases, "ndarray")


def test_large_pooling_windows(lowered_device):
    functions = [
        partial(F.avg_pool2d, kernel_size=(13, 14)),
        partial(F.avg_pool2d, kernel_size=6, padding=2, ceil_mode=True, count_include_pad=False),
        partial(F.avg_pool2d, kernel_size=6, stride=(2, 6), padding=1),
        partial(F.max_pool2d, kernel_size=6, stride=2, padding=3, return_indices=True),
        partial(F.max_pool2d, kernel_size=6, stride=3, padding=3, dilation=2, ceil_mode=True),
    ]
    assert_cases_match_eager([(function, image(13, 14)) for function in functions], lowered_device)


def test_max_pooling_points_at_the_last_nan_or_the_first_maximum(lowered_device):
    x = torch.randint(2, (2, 2, 7, 7)).float()
    x[0, 0, 1, 1:3], x[1, 1] = math.nan, -math.inf
    functions = [
        partial(F.adaptive_max_pool2d, output_size=2),
        partial(F.max_pool2d, kernel_size=6, stride=1, padding=1),
        partial(F.max_pool2d, kernel_size=3, padding=1),
    ]
    cases = [(partial(function, return_indices=True), x) for function in functions]
    assert_cases_match_eager(cases, lowered_device)


def test_a_nan_stays_in_its_adaptive_windows():
    x = image(7, 7)
    x[..., 0, 0] = math.nan
    assert_matches_eager(partial(F.adaptive_avg_pool2d, output_size=4), x, device="ndarray")


def test_fractional_pooling_follows_its_samples():
    cases = [
        (partial(pool, kernel_size=2, output_size=3, _random_samples=torch.rand(2, 2, n)), x)
        for pool, n, x in (
            (F.fractional_max_pool2d_with_indices, 2, image(9, 11)),
            (F.fractional_max_pool3d_with_indices, 3, image(9, 11, 8)),
        )
    ]
    assert_cases_match_eager(cases, "ndarray")


def test_unpooling_checks_its_indices(device):
    unpool = ws.compile(partial(F.max_unpool2d, kernel_size=2), device=device)
    with pytest.raises(IndexError, match="max_unpool"):
        unpool(torch.ones(1, 1, 1, 1), torch.full((1, 1, 1, 1), 4))


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sampling_outside_the_image_too(mode):
    cases = [
        (
            partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=aligned),
            image(*spatial).double(),
            torch.randn(2, *[3] * len(spatial), len(spatial)).double() * 2,
        )
        for padding in ("zeros", "border", "reflection")
        for aligned in (False, True)
        for spatial in [(4, 5), (1, 3)] + [(3, 4, 2)] * (mode != "bicubic")
    ]
    assert_cases_match_eager(cases, "ndarray")


def test_a_spatial_transformer(lowered_device):
    def warp(x, theta):
        return F.grid_sample(x, F.affine_grid(theta, [2, 2, 4, 3], False), align_corners=False)

    assert_cases_match_eager([(warp, image(5, 6), torch.randn(2, 2, 3))], lowered_device, **LOOSE)


def test_convolution_forms(lowered_device):
    dilated = {"stride": 2, "padding": 1, "output_padding": 2, "dilation": 3, "groups": 2}
    cases = [
        (partial(F.conv_transpose2d, **dilated), image(4, 3), torch.randn(2, 3, 2, 2)),
        (partial(F.conv1d, padding="same", groups=2), image(7), torch.randn(4, 1, 3)),
        (partial(F.conv3d, stride=(1, 2, 1)), image(3, 4, 3), torch.randn(3, 2, 2, 1, 2)),
        (
            partial(torch.conv_tbc, pad=1),
            torch.randn(5, 2, 3),
            torch.randn(2, 3, 4),
            torch.randn(4),
        ),
    ]
    assert_cases_match_eager(cases, lowered_device, **LOOSE)
