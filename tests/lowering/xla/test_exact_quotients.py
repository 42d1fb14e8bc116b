import pytest
import torch

from support import assert_matches_eager


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_whole_quotient_is_not_rounded_down_to_the_number_below(lowered_device, dtype):
    def whole(n, divisor):
        results = [(n * 41 / divisor).long(), (n * 49 / 49).floor(), (n * 41 / 41).ceil()]
        return results + [(n * d).div(d, rounding_mode="trunc") for d in (41, 47, 49)]

    n, divisor = torch.arange(1, 60, dtype=dtype), torch.tensor(41, dtype=dtype)
    assert_matches_eager(whole, n, divisor, device=lowered_device, rtol=0, atol=0)
