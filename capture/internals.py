"""Every private torch name that this layer uses, so that a new torch release breaks one file."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload as Op
from torch._ops import OpOverloadPacket as OpPacket
from torch.autograd import forward_ad as _forward_ad
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as _TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import tree_leaves as tree_leaves

__all__ = ["BatchNorm", "Op", "OpPacket", "without_dispatch_modes"]

_C: Any = torch._C
TensorBase: Any = _C.TensorBase
"""Tensor's C++ base class, which has the unpatched form of every method and attribute."""
NO_TORCH_FUNCTION: Any = _C._disabled_torch_function_impl
RUN_BACKWARD = "_engine_run_backward"
TOTAL_NORM = "_get_total_norm"
IS_ALL_TRUE = "_is_all_true"
STEP_WAS_CALLED = "_opt_called"
PARAMETER_TABLE = "_parameters"
MODULE_TABLES = (PARAMETER_TABLE, "_buffers", "_modules")
_HOOK_TABLES = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
MODULE_HOOKS = tuple(f"_{name}" for name in _HOOK_TABLES)
OPTIMIZER_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
SCALER_START = "_lazy_init_scale_growth_tracker"
SCALER_STEP_IF_FINITE = "_maybe_opt_step"
SCALER_OPTIMIZER_STATES = "_per_optimizer_states"
SCALER_TENSORS = ("_scale", "_growth_tracker")
STEP_SKIPS_OVERFLOW = "_step_supports_amp_scaling"
HIGHER_ORDER_UTILS = sys.modules["torch._higher_order_ops.utils"]
HIGHER_ORDER_ENTRY = "_hop_compile_and_call"
"""The function by which torch.cond and its like hand their call to Dynamo."""
HIGHER_ORDER_SETUP = "setup_compilation_env"
"""Older torch lacks the entry. Each op enters this, and gives what it yields to torch.compile."""
META_KERNELS = sys.modules["torch._meta_registrations"]
IS_BEFORE_2_14 = torch.__version__ < "2.14"

BOOKKEEPING_MODULES = (
    *("torch._dynamo", "torch._compile", "torch._library", "torch._ops", "torch._logging"),
    *("torch.fx", "torch.autograd.profiler", "torch._subclasses"),
)
"""Their Python keeps only caches and registries, on which no result depends."""

bump_versions: Callable[[Sequence[Tensor]], None] = _C._increment_version
dict_version: Callable[[dict[Any, Any]], int] = _C._dynamo.guards.dict_version
"""Changes whenever the dict does, with the two exceptions that `binding/slots.py` allows for."""
zero_all: Callable[[list[Tensor]], object] = torch._foreach_zero_
storage_use_count: Callable[[int], int] = _C._storage_Use_Count
tensor_use_count: Callable[[Tensor], int] = TensorBase._use_count
base_of: Callable[[Tensor], Tensor | None] = TensorBase._base.__get__
is_view: Callable[[Tensor], bool] = TensorBase._is_view
any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
is_transformed: Callable[[Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
"""Whether it is the wrapper of a `torch.func` transform."""
has_storage: Callable[[Tensor], bool] = _C._has_storage
is_zero_tensor: Callable[[Tensor], bool] = TensorBase._is_zerotensor
any_transform_active: Callable[[], bool] = _C._are_functorch_transforms_active
set_conj: Callable[[Tensor, bool], None] = _C._set_conj
set_neg: Callable[[Tensor, bool], None] = _C._set_neg


SPARE_KEY = "TESTING_ONLY_GenericMode"
"""A dispatch key above autograd, autocast and `torch.func`, for which torch has no kernels."""
_SPARE_KEY = _C._dispatch_key_parse(SPARE_KEY)


def including_spare_key() -> contextlib.AbstractContextManager[Any]:
    return _C._IncludeDispatchKeyGuard(_SPARE_KEY)


def pass_custom_functions() -> None:
    """Under torch.func they are dispatched in Python, which knows no fallthrough for our key."""
    call: Any = sys.modules["torch._functorch.autograd_function"].custom_function_call
    call.non_fallthrough_keys = call.non_fallthrough_keys.remove(_SPARE_KEY)


def without_spare_key(keys: Any) -> Any:
    return keys.remove(_SPARE_KEY)


class DispatchMode(_TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or else the first op imports all of torch._dynamo, which takes seconds.


def schema(op: Op) -> Any:
    return op._schema


def is_composite(op: Op) -> bool:
    """Whether PyTorch itself defines `op` by other ops."""
    return op._can_decompose()


def decomposition(op: Op) -> Callable[..., Any] | None:
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


def python_meta_kernels() -> contextlib.AbstractContextManager[None]:
    """Prefers PyTorch's kernels that are written in Python, which take symbolic sizes."""
    return _C._EnablePythonDispatcher()


def wrapper_tensor(cls: type, shape: Sequence[int], **options: Any) -> Any:
    """A tensor of class `cls` that has metadata and no memory."""
    return Tensor._make_wrapper_subclass(cls, shape, **options)


def set_geometry(
    wrapper: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int
) -> None:
    span = offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    with _C._DisableTorchDispatch(), _C._PreserveDispatchKeyGuard():
        _C._set_meta_in_tls_dispatch_include(True)
        storage = TensorBase.untyped_storage(wrapper)
        TensorBase.set_(wrapper, storage, 0, (max(span, 0),), (1,))
        TensorBase.set_(wrapper, storage, offset, shape, strides)


def version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """For tensors that are known to have one. No subclass's `__torch_function__` runs."""
    with _C.DisableTorchFunctionSubclass():
        return [x._version for x in tensors]


def set_version(tensor: Tensor, count: int) -> None:
    _C._autograd._unsafe_set_version_counter((tensor,), (count,))


def storage_handle(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def same_generator(a: Any, b: Any) -> bool:
    return a._cdata == b._cdata


def forward_sequence_number() -> int:
    """The number of the autograd node that was made last on this thread."""
    return _C._autograd._get_sequence_nr() - 1


def backward_sequence_number() -> int | None:
    """The number of the autograd node that is running, in a backward pass."""
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def is_transforming() -> bool:
    """Whether this code runs under a `torch.func` transform, or in forward-mode autograd."""
    return _forward_ad._current_level >= 0 or _C._are_functorch_transforms_active()


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def differentiate(
    roots: Sequence[Tensor], tangents: Sequence[Tensor], inputs: Sequence[Tensor]
) -> None:
    """Runs autograd's engine up to `inputs`, past our own patch of it. Changes no `.grad`."""
    run = getattr(torch.autograd.graph, RUN_BACKWARD)
    run(tuple(roots), tuple(tangents), True, False, tuple(inputs), True, accumulate_grad=False)


def gradient_hooks(tensor: Tensor) -> dict[int, Any] | None:
    return tensor._backward_hooks


def has_hooks(tensor: Any) -> bool:
    return any(getattr(tensor, name) for name in TENSOR_HOOKS)


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Removes the caller's hooks, such as `checkpoint`'s, which must not see captured tensors."""
    autograd, popped = _C._autograd, []
    try:
        while (hooks := autograd._top_saved_tensors_default_hooks(True)) is not None:
            autograd._pop_saved_tensors_default_hooks()
            popped.append(hooks)
        yield
    finally:
        for hooks in reversed(popped):
            autograd._push_saved_tensors_default_hooks(*hooks)


def accumulated_leaf(node: Any) -> Tensor | None:
    return node.variable if isinstance(node, _C._functions.AccumulateGrad) else None


def metadata_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """One C++ call that tells whether tensors still have these types, sizes, strides and flags."""
    return _C._dynamo.guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],
        dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],
    ).check


def tree_node(value: object) -> Any:
    """torch's `flatten_fn` and `unflatten_fn` for a registered container, or None."""
    return _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(value))


def higher_order_name(operator: Callable[..., Any]) -> str:
    """The public name, such as "cond", of what is passed to `HIGHER_ORDER_ENTRY`."""
    name = operator.__name__.removeprefix("run_flattened_")
    return name.removesuffix("_wrapper").removesuffix("_op").strip("_")


def redefines_functions(cls: type[Tensor]) -> bool:
    own = getattr(cls.__torch_function__, "__func__", cls.__torch_function__)
    return own not in (NO_TORCH_FUNCTION, vars(Tensor)["__torch_function__"].__func__)


def mark_as_parameter(wrapper: Any) -> None:
    """Makes `isinstance(wrapper, nn.Parameter)` true."""
    wrapper._is_param = True


def is_marked_as_parameter(wrapper: Any) -> bool:
    return vars(wrapper).get("_is_param", False)


def native_functions() -> dict[str, Any]:
    return {name: x for name, x in vars(_C).items() if type(x) is type(len)}


def handle_table(handle: Any) -> dict[int, Any]:
    """The hooks among which a RemovableHandle's own is."""
    return handle.hooks_dict_ref() or {}


def custom_op_body(op: Op) -> Callable[..., Any]:
    """The Python function that `torch.library.custom_op` made into `op`."""
    return torch._library.custom_ops.OPDEFS[op.name()]._init_fn


def is_data_access(error: BaseException | None) -> bool:
    """Whether torch's C++ has tried to read the memory of a tensor that has none."""
    return type(error) is RuntimeError and "its data is not allocated yet" in str(error)


def check_batch_norm_input(module: BatchNorm, x: Tensor) -> None:
    module._check_input_dim(x)


def create_adam_state(optimizer: Any, group: dict[str, Any]) -> None:
    optimizer._init_group(group, *([] for _ in range(6)))


def unhooked_step(optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    step: Any = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step


@contextlib.contextmanager
def outside_dispatch() -> Iterator[None]:
    """Runs real ops from within capture, unseen by it and by autocast."""
    was_included = _C._dispatch_tls_is_dispatch_key_included(_SPARE_KEY)
    try:
        # A kernel in Python would be given plain numbers in place of torch's wrapped ones.
        _C._dispatch_tls_set_dispatch_key_included(_SPARE_KEY, False)
        with without_dispatch_modes(), _C._DisableAutocast():
            yield
    finally:
        _C._dispatch_tls_set_dispatch_key_included(_SPARE_KEY, was_included)


def reasons_about_sizes(module_name: str) -> bool:
    """Whether it is one of torch's modules that handle symbolic sizes and expect SymBools."""
    return module_name.startswith(("torch._", "torch.fx."))


class _SizeOracle:
    """What `torch.fx.experimental.symbolic_shapes` asks of a ShapeEnv."""

    @staticmethod
    def evaluate_sym_node(
        node: Any, size_oblivious: bool = False, fallback_value: Any = None
    ) -> Any:
        return node.concrete() if fallback_value is None else node.either_way(fallback_value)

    @staticmethod
    def _maybe_evaluate_static(node: Any) -> bool | None:
        return node.facts.known(node.expression)


def size_node_attribute(node: Any, name: str) -> Any:
    """The attributes of torch's own SymNode that its Python code reads."""
    found = {"shape_env": _SizeOracle, "expr": node, "_hint": None, "hint": None, "constant": None}
    found["free_symbols"] = set()  # Kernels read this only to look for unbacked symbols.
    if name not in found:
        raise AttributeError(f"a named size has no attribute {name!r}")
    return found[name]


def finish_lazy_setup() -> None:
    """Triggers torch's lazy set-up, which would otherwise cache our patches as its own."""
    torch.overrides.get_default_nowrap_functions()
    if IS_BEFORE_2_14:  # Its meta kernels import Dynamo, which scans torch.
        import torch._dynamo as _  # noqa: F401


def keeps_its_gradient(tensor: Tensor) -> bool:
    """Asks no view with a history for `is_leaf`, which may record that view again."""
    has_history = tensor._base is not None and tensor._base.requires_grad
    return tensor.retains_grad or (not has_history and tensor.is_leaf)


def is_wrapper(cls: type) -> bool:
    """Whether it is a kind of tensor that holds others, and says in Python what ops do to those."""
    return hasattr(cls, "__tensor_flatten__")
