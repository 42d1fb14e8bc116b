import numpy as np
import pytest

from wholestep.ir import ops
from wholestep.ir.interpreter import Interpreter

DATA = np.arange(24).reshape(2, 3, 4)


def evaluated(build):
    x = ops.placeholder(DATA.dtype, DATA.shape)
    return Interpreter([x], [build(x)])([DATA])[0].tolist()


@pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
def test_slice_at_drops_the_axis_that_it_indexes(axis):
    assert evaluated(lambda x: ops.slice_at(x, axis, 1)) == DATA.take(1, axis).tolist()


@pytest.mark.parametrize("axis", [1, -2])
def test_pad_axis_grows_one_side_and_crops_the_other(axis):
    expected = np.concatenate([np.full((2, 2, 4), 7), DATA[:, :2]], 1)
    assert evaluated(lambda x: ops.pad_axis(x, axis, 2, -1, 7)) == expected.tolist()
