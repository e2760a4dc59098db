"""The private parts of torch that the nodes' state and the fused path call. A test pins what each of them does."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.nn.modules import module as torch_module

_C: Any = torch._C
_functorch = _C._functorch

# Memory

#: Where a tensor's storage begins. `data_ptr` would count as a write to a copy-on-write storage.
address_of: Callable[[Tensor], int] = _C._data_address
#: A copy on write. It raises RuntimeError where the memory is not torch's own, as that of a NumPy array.
lazy_clone = torch._lazy_clone


def is_only_user_of_storage(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    # The Python object of the storage is a user too.
    return _C._storage_Use_Count(storage._cdata) == 2


def edit_count(tensor: Tensor) -> int:
    """Writes through `.data` do not count, nor do any to a tensor that was made in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def set_edit_counts(tensors: Sequence[Tensor], counts: Sequence[int]) -> None:
    _C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(counts))


# Modes, hooks and compilation

#: Where a layer keeps its hooks.
LAYER_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def torch_modes(device_type: str) -> Hashable:
    """All that torch keeps per thread or per process, and that bears on a forward pass."""
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type),
        torch.get_default_dtype(),
        _C._len_torch_function_stack(),
        stacked_modes(),
    )


def stacked_modes() -> Hashable:
    """Those that belong to an open block, and so cannot be set aside for another node's step."""
    return (
        torch.is_inference_mode_enabled(),
        torch.autograd.forward_ad._current_level,
        current_level(),
        _C._len_torch_dispatch_stack(),
        # Gradient checkpointing works through these.
        _C._autograd._top_saved_tensors_default_hooks(True),
    )


def has_global_hook() -> bool:
    return any(getattr(torch_module, f"_global{kind}") for kind in LAYER_HOOKS)


def has_gradient_hook(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_compiled(layer: torch.nn.Module) -> bool:
    attributes = vars(layer)
    return (
        attributes.get("_compiled_call_impl") is not None
        or "_orig_mod" in layer._modules
        or isinstance(layer, torch.jit.ScriptModule)
        or is_compiled_function(attributes.get("forward", type(layer).forward))
    )


def is_compiled_function(value: Any) -> bool:
    return hasattr(value, "_torchdynamo_orig_callable") and not hasattr(value, "_torchdynamo_disable")


def mps_generator() -> torch.Generator:
    return torch.mps._get_default_mps_generator()


# vmap. The public way to a rule, an `autograd.Function`, is slower.

#: Inside this context, stacks are plain tensors, and random numbers may be drawn.
outside_vmap = temporarily_pop_interpreter_stack


def current_level() -> int:
    """Tells our vmap from one that the network runs inside it."""
    return _functorch.maybe_current_level()


def is_per_node(value: Any) -> bool:
    return isinstance(value, Tensor) and _functorch.is_batchedtensor(value)


def stack_of(tensor: Tensor) -> Tensor:
    """`[nodes, *shape]` for a tensor that is per node."""
    stack, dim = _functorch.get_unwrapped(tensor), _functorch.maybe_get_bdim(tensor)
    return stack.movedim(dim, 0) if dim else stack


def per_node(stack: Tensor) -> Tensor:
    """The inverse of `stack_of`."""
    return _functorch._add_batch_dim(stack, 0, current_level())


@contextmanager
def quiet_fallback() -> Iterator[None]:
    """vmap loops over an operation that it has no rule for. That is right, and no reason to warn the user."""
    _functorch._set_vmap_fallback_warning_enabled(False)
    try:
        yield
    finally:
        _functorch._set_vmap_fallback_warning_enabled(True)


def body_of(function: Any) -> Callable[..., Any]:
    """One of torch's Python functions, without the first lines that would hand it to a mode whole."""
    scope = {**function.__globals__, "has_torch_function": lambda _: False}
    return FunctionType(function.__code__, scope, function.__name__, function.__defaults__)
