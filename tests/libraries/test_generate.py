"""`generate` with each model, search and cache. Padding and the way of compiling take turns."""

import itertools

import pytest
from generation_support import MODELS, SEARCHES, check_generation

CASES = [
    (*case, number // 2 % 2 == 0, number % 3 == number // 6 % 3)
    for number, case in enumerate(itertools.product(MODELS, SEARCHES, (None, "static")))
]


@pytest.mark.parametrize(("name", "search", "cache", "is_padded", "wraps_forward"), CASES)
def test_generate_gives_eagers_tokens(name, search, cache, is_padded, wraps_forward):
    check_generation(name, search, cache, is_padded, wraps_forward)
