"""Everything that capture replaces, with the handler that takes its place and the reason.

`kinds.py` says how each kind of entry is applied. `python -m wholestep.capture.patches` prints this
table with every name spelled out.
"""

from __future__ import annotations

import builtins
import math

import numpy.random
import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel
from torch.utils.hooks import RemovableHandle

from ...ir.ops.resampling import MODES
from .. import internals
from ..control_flow import higher_order
from ..distributed import internals as c10d
from ..scalars.numbers import SYMBOLIC
from ..scalars.sizes import adopting_sizes
from . import (
    autograd,
    data_branches,
    distributed,
    grad_scaler,
    number_functions,
    objects,
    optimizers,
    randomness,
    tensor_values,
)
from .kernels import (
    attention,
    composites,
    indexed_views,
    masked_selection,
    packed_sequences,
    recurrent,
)
from .kinds import Attribute, Callee, Function, Kernel

aten = torch.ops.aten
_CUDA = (torch.cuda, torch.cuda.random)
_HIGHER_ORDER = internals.HIGHER_ORDER_UTILS
_LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)
_INTERPOLATIONS = [getattr(aten, name).vec for name in MODES if hasattr(aten, name)]
_REDUCER_METHODS = f"prepare_for_forward {c10d.REBUILD_BUCKETS} {c10d.BEFORE_BACKWARD}"
_INDEX_FILLS = [aten.index_fill.int_Tensor, aten.index_fill_.int_Tensor]
_RANK_FORMS = ("out", "out_tol_tensor", "atol_rtol_float_out", "atol_rtol_tensor_out")
_OUT_FORMS = [
    aten.matmul.out,
    aten.svd.U,
    *(getattr(aten.linalg_matrix_rank, x) for x in _RANK_FORMS),
]

# fmt: off
PATCHES: dict[Attribute | Kernel, str] = {
    # Values that pass between tensors and Python.
    Function(Tensor, "item", tensor_values.item):
        "Gives a symbolic number, so that the graph does not freeze the value.",
    Function(Tensor, "__float__ __int__ __complex__ __index__", tensor_values.convert):
        "Python needs a plain number: guards it if the host knows it, and raises if it is data.",
    Function(Tensor, "tolist", tensor_values.tolist):
        "The original reads memory without an op, and would freeze what it finds.",
    Function(Tensor, "numpy __dlpack__ __reduce_ex__", tensor_values.refuse_export):
        "Data that leaves torch would be used where capture cannot see it.",
    Callee((torch, Tensor), "equal", tensor_values.equal):
        "Gives a symbolic bool, where the original can only return a plain one.",
    Callee((torch, Tensor), "allclose", tensor_values.allclose):
        "Gives a symbolic bool, where the original can only return a plain one.",
    Callee(torch, "tensor as_tensor", tensor_values.from_data):
        "The originals would freeze symbolic numbers, and tensors in lists.",
    Callee(Tensor, "new_tensor", tensor_values.new_tensor):
        "The original would bypass the patch of torch.tensor.",

    # Symbolic numbers.
    Callee(math, number_functions.MATH_NAMES, number_functions.math_function):
        "The originals would convert a symbolic number to a float, and so freeze it.",
    Callee(builtins, "max min", number_functions.extreme):
        "The originals would branch on a comparison of symbolic numbers.",
    Callee(torch, "einsum", number_functions.einsum):
        "The original orders three or more operands by their sizes, which would fix named ones.",
    Attribute(SYMBOLIC, "__init__", adopting_sizes):
        "torch's C++ hands sizes to Python in its own classes, which lack our arithmetic.",

    # Branches on data.
    Function(Tensor, "__bool__", data_branches.truth):
        "Like float(), except that PyTorch's own `if bad: raise` becomes a check at run time.",
    Callee(torch, internals.IS_ALL_TRUE, data_branches.is_all_true):
        "Turns the argument validation of torch.distributions into a check at run time.",
    Callee(torch.compiler, "is_compiling", data_branches.is_compiling):
        "Libraries avoid branching on data when it is true.",

    # Autograd.
    Attribute(Tensor, "grad", autograd.grad_property):
        "A read of .grad is guarded and a write is replayed, and neither is an op.",
    Attribute(Tensor, "requires_grad", autograd.requires_grad_property):
        "A change of the flag is undone after capture and replayed on each call.",
    Function(Tensor, "requires_grad_", autograd.set_requires_grad):
        "A change of the flag is undone after capture and replayed on each call.",
    Attribute(Tensor, "data", autograd.data_property):
        "Assigning to .data would swap a real tensor's storage for one that has no data.",
    Callee(Tensor, "register_hook register_post_accumulate_grad_hook", autograd.register_hook):
        "A hook on a parameter must not outlive the capture, which may be abandoned.",
    Callee(RemovableHandle, "__init__", autograd.make_handle):
        "It counts handles in a class attribute, which would be taken for the step's own counter.",
    Callee(torch.autograd, internals.RUN_BACKWARD, autograd.run_backward):
        "The engine writes .grad from C++, so its leaves have to be found beforehand.",
    Callee(nn.Module, "zero_grad", autograd.zero_module_grads):
        "The original tests `grad is not None`, which would make the first call a separate graph.",
    Callee(Optimizer, "zero_grad", autograd.zero_optimizer_grads):
        "The original tests `grad is not None`, which would make the first call a separate graph.",

    # Modules.
    Callee(_LAZY, "materialize", objects.refuse_lazy_module):
        "A lazy module would be left with parameters that have no data.",
    Callee(internals.BatchNorm, "forward", objects.batch_norm):
        "With momentum=None, the original calls float() on the count of batches.",
    Callee(nn.RNNBase, "flatten_parameters", objects.keep_weights_apart):
        "On a GPU, the original moves the weights into one buffer for cuDNN.",
    Callee((nn.LSTM, nn.GRU, nn.RNN), "forward", packed_sequences.forward):
        "The originals read the batch size of a packed sequence from its data.",
    Callee(nn.utils.rnn, "pad_packed_sequence", packed_sequences.pad):
        "The original reads the lengths through their address.",

    # Optimizers.
    Callee(Optimizer, "__init__", optimizers.create):
        "An optimizer that the step makes starts afresh on each call, and is not tracked.",
    Callee(LRScheduler, "__init__ step", optimizers.step_scheduler):
        "In a traced graph a scheduler would move only once, so that is refused.",
    Callee(LRScheduler, "get_last_lr", optimizers.last_rates):
        "The original returns the scheduler's own copy of the rates, which a graph would keep.",
    Callee(AveragedModel, "update_parameters", optimizers.update_average):
        "The original branches on whether this is its first update.",
    Callee(GradScaler, internals.SCALER_START, grad_scaler.start):
        "Creates the scale as a real tensor, so that one graph serves the first call and the rest.",
    Callee(GradScaler, "step", grad_scaler.step):
        "A fused optimizer would skip the step by itself, but capture records the plain update.",
    Callee(GradScaler, internals.SCALER_STEP_IF_FINITE, grad_scaler.step_if_finite):
        "The original branches on whether a gradient overflowed.",
    Callee(GradScaler, "update", grad_scaler.update):
        "Leaves its bookkeeping out of the replayed writes, and has a graph guard its settings.",

    # Randomness.
    Callee(torch.Generator, "manual_seed seed get_state set_state", randomness.generator_method):
        "Catches torch.manual_seed and torch.get_rng_state, under whatever name they are called.",
    Callee(_CUDA, "manual_seed manual_seed_all seed seed_all", randomness.refuse_seeding):
        "Seeding would happen only once, at capture.",
    Callee(_CUDA, "get_rng_state", randomness.get_state):
        "Checkpointing saves each device's generator, but a graph has one seed for all devices.",
    Callee(_CUDA, "set_rng_state", randomness.set_state):
        "Checkpointing restores each device's generator, to repeat the draws of the forward pass.",
    Callee(numpy.random, "default_rng", randomness.new_generator):
        "The draws of a generator with no seed would be frozen into the graph.",

    # torch.distributed.
    Callee(c10d.PROCESS_GROUP, c10d.group_methods, distributed.group_method):
        "A collective becomes a step of the graph, and a capture sends nothing.",
    Callee(c10d.MODULE, c10d.BROADCAST_COALESCED, distributed.broadcast_coalesced):
        "DistributedDataParallel broadcasts its buffers with it, from C++.",
    Callee(DistributedDataParallel, c10d.BEFORE_FORWARD, distributed.before_forward):
        "Finds the reducer to which each call has to hand the gradients.",
    Callee(c10d.REDUCER, _REDUCER_METHODS, distributed.reducer_method):
        "Each call makes these calls for real, in their place among the collectives.",
    Callee(c10d.LOGGER, "set_runtime_stats_and_log", distributed.reducer_method):
        "Each call makes this call for real, so that DDP's statistics go on.",
    Callee(torch.autograd, c10d.MAY_CHECKPOINT, distributed.allows_reentrant_checkpoint):
        "Under DistributedDataParallel, a full backward pass is recorded as autograd.grad.",

    # ATen ops that have to be caught above autograd.
    Kernel([aten.one_hot.default], composites.one_hot):
        "Under a dispatch mode the original skips its range check, and gives a row of zeros.",
    Kernel([aten.istft.default], composites.istft):
        "The original branches on data to reject a window whose overlap-add has a zero.",
    Kernel([aten.ctc_loss.IntList], composites.ctc_loss):
        "For the mean, the original fills a tensor of the lengths through its address.",
    Kernel([aten.tensor_split.tensor_indices_or_sections], composites.tensor_split):
        "The original reads the positions through their address, even if the host knows them.",
    Kernel([aten.cov.default], composites.weighted_covariance):
        "The original branches on data to validate the weights.",
    Kernel(_INDEX_FILLS, composites.index_fill, takes_op=True):
        "The gradient formula for the value calls unique, whose shape depends on data.",
    Kernel(_OUT_FORMS, composites.into_out, takes_op=True):
        "Under a dispatch mode the originals leave `out` unwritten, or change its strides.",
    Kernel(_INTERPOLATIONS, composites.interpolate, takes_op=True):
        "The originals compute the output size with plain ints, which would fix a named dimension.",
    Kernel([aten.max_pool1d.default], composites.max_pool1d):
        "The original reads sizes as plain ints, which would fix a named dimension.",
    Kernel([aten.fill_diagonal_.default], composites.fill_diagonal):
        "The original reads sizes as plain ints, which would fix a named dimension.",
    Kernel(list(recurrent.CELLS), recurrent.layers, takes_op=True):
        "The originals unroll time or fix its length, and cuDNN reads the weights' addresses.",
    Kernel(list(recurrent.SINGLE_CELLS), recurrent.single_cell, takes_op=True):
        "The originals read sizes as plain ints, which would fix a named batch.",
    Kernel([aten._pack_padded_sequence.default], packed_sequences.pack):
        "The number of packed rows depends on the lengths, so they are held as x[mask] is.",
    Kernel([aten.scaled_dot_product_attention.default], attention.attention):
        "Keeps attention one op on a GPU and with dropout, where the original would split it up.",
    Kernel([aten.index.Tensor], masked_selection.index):
        "The length of x[mask] depends on data, so it is held at full length beside its mask.",
    Kernel([aten.masked_select.default], masked_selection.masked_select):
        "Becomes x[mask], so that it is held in the same way.",
    Kernel([aten.index_put.default, aten.index_put_.default], masked_selection.put, takes_op=True):
        "In `x[mask] = token`, the gradient formula for the token would select by the mask.",
    Kernel([aten.narrow.Tensor, aten.narrow.default], indexed_views.narrow):
        "A view whose start depends on data has no fixed offset, and becomes a gather.",
    Kernel([aten.item.default], indexed_views.item):
        "In x[i], PyTorch reads a 0-d tensor i as a C integer. This keeps the tensor for select.",
    Kernel([aten.select.int], indexed_views.select):
        "A view whose index depends on data has no fixed offset, and becomes a gather.",
    Kernel([aten.copy_.default], indexed_views.copy):
        "Autograd takes such a gathered view for a copy, and has to be told of a write through it.",
}

# What depends on the release of torch.
if hasattr(_HIGHER_ORDER, internals.HIGHER_ORDER_ENTRY):
    PATCHES |= {
        Callee(_HIGHER_ORDER, internals.HIGHER_ORDER_ENTRY, higher_order.record):
            "torch.cond, torch.while_loop and scan would hand their functions to Dynamo.",
    }
else:
    PATCHES |= {
        Callee(_HIGHER_ORDER, internals.HIGHER_ORDER_SETUP, higher_order.own_backend):
            "Marks the call of torch.compile that torch.cond, torch.while_loop or scan makes next.",
        Callee(torch, "compile", higher_order.compile_or_record):
            "torch.cond, torch.while_loop and scan would hand their functions to Dynamo.",
    }
if internals.IS_BEFORE_2_14:
    PATCHES |= {
        Kernel([aten.matmul.default], composites.matmul):
            "The original reads sizes as plain ints, which would fix a named dimension.",
        Attribute(internals.META_KERNELS, "div_rtn", number_functions.floor_division):
            "The original gives the same, but branches on the remainder of a pooled named size.",
    }
# fmt: on
