"""`generate`, unmodified. tests/libraries has more of the combinations."""

import pytest
from generation_support import check_generation


@pytest.mark.parametrize(
    ("name", "search", "cache", "is_padded", "wraps_forward"),
    [
        ("llama", "beams", None, True, False),
        ("gpt2", "sampling", "static", True, True),
        ("t5", "greedy", None, True, True),
        ("whisper", "greedy", None, False, False),
    ],
)
def test_generate_gives_eagers_tokens(name, search, cache, is_padded, wraps_forward):
    check_generation(name, search, cache, is_padded, wraps_forward)
