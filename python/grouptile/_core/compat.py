"""The private parts of PyTorch that the package uses. They exist in every version that it allows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
is_deterministic: Callable[[], bool] = torch._C._get_deterministic_algorithms
has_storage: Callable[[Tensor], bool] = torch._C._has_storage
is_func_wrapped: Callable[[Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor
# The number of the backward pass that this thread is running, or -1.
backward_pass: Callable[[], int] = torch._C._current_graph_task_id
# A device's current `cudaStream_t`. A build without CUDA has none.
current_stream: Callable[[int], int] | None = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def is_transformed() -> bool:
    """Whether forward-mode differentiation or a transform of `torch.func` is under way."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether it is one of autograd's zeros, which have no memory."""
    return tensor._is_zerotensor()


def is_below_subclass() -> bool:
    """Whether a tensor subclass has handed an operator on to the real kernels."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)


def will_run(node: Any) -> bool:
    """Whether the current backward pass reaches this node of the autograd graph."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # PyTorch's answer for a leaf whose gradient `autograd.grad` returns
        return True


def example_size(size: Any) -> int:
    """The value that a symbolic size had when tracing began, read without a guard. Unknown symbols count as 1."""
    if isinstance(size, int):
        return size
    node = size.node
    return int(node.expr.subs(dict.fromkeys(node.expr.free_symbols, 1)) if node.hint is None else node.hint)
