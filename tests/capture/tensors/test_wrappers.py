"""A weight that wraps plain tensors, and gives ops their meaning in `__torch_dispatch__` alone."""

import torch
from torch.utils._pytree import tree_map_only

from support import assert_close, compile_whole


class Halves(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, levels):
        return torch.Tensor._make_wrapper_subclass(cls, levels.shape, dtype=torch.float32)

    def __init__(self, levels):
        self.levels = levels

    def __tensor_flatten__(self):
        return ["levels"], None

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return op(*tree_map_only(cls, lambda x: x.levels / 2, args), **kwargs or {})


def test_a_wrapper_may_come_after_a_captured_operand():
    weight, x = Halves(torch.randint(9, (4, 3), dtype=torch.int8)), torch.randn(2, 4)
    assert_close(compile_whole(lambda x: x @ weight, "ndarray")(x), x @ weight)
