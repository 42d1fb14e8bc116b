from types import SimpleNamespace

import pytest

from wholestep.ir.temporary import temporarily


def test_each_block_puts_back_the_value_that_it_found_even_after_an_error():
    owner = SimpleNamespace(depth=0)
    with temporarily(owner, "depth", 1):
        with pytest.raises(KeyError, match="2"), temporarily(owner, "depth", 2):
            raise KeyError(owner.depth)
        assert owner.depth == 1
    assert owner.depth == 0
