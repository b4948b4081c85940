"""Megatron's protocol for a weight gradient that a kernel writes straight into the weight's `main_grad`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ._memory import require_dense, require_writable

# The backward pass that last overwrote each weight's `main_grad`.
_overwritten_in = WeakTensorKeyDictionary()


class Buffer(NamedTuple):
    """Where one weight's gradient goes."""

    tensor: Tensor
    accumulate: bool


def check(name: str, owners: Sequence[Any]) -> None:
    """Refuses a wrong `main_grad` in the forward pass. One that is allocated on demand does not exist yet."""
    for at, owner in enumerate(owners):
        if owner.requires_grad and not is_on_demand(owner):
            _checked(name, at, owner)


def is_on_demand(owner: Tensor) -> bool:
    """Megatron-FSDP allocates the buffer when `get_main_grad` is called."""
    return hasattr(owner, "get_main_grad")


def acquire(name: str, owners: Sequence[Any], asked: Iterable[int]) -> dict[int, Buffer]:
    """The buffer of each weight whose gradient is `asked` for. The caller must then write to all of them."""
    tensors = {}
    for at in asked:
        if is_on_demand(owner := owners[at]):
            owner.main_grad = owner.get_main_grad()
        tensors[at] = _checked(name, at, owner)
        require_writable(_name_of(name, at, owner), tensors[at])
    buffers = {}
    for at, tensor in tensors.items():
        buffers[at] = Buffer(tensor, _accumulates(owners[at]))
        if hasattr(owners[at], "grad_added_to_main_grad"):
            owners[at].grad_added_to_main_grad = True
    return buffers


def _accumulates(owner: Tensor) -> bool:
    """Megatron-FSDP's buffer starts with stale contents. A second use of the weight adds to the first, though."""
    if not getattr(owner, "overwrite_main_grad", hasattr(owner, "__fsdp_param__")):
        return True
    backward_pass = torch._C._current_graph_task_id()
    is_second_use = backward_pass >= 0 and _overwritten_in.get(owner) == backward_pass
    _overwritten_in[owner] = backward_pass
    return is_second_use and getattr(owner, "grad_added_to_main_grad", True)  # reset once the buffer is reduced


def dummies(owners: Sequence[Tensor], written: Iterable[int], dtype: torch.dtype | None) -> list[Tensor | None]:
    """What autograd gets. Megatron's hooks fire only if there is a gradient, and its flag tells them to ignore it."""
    gradients: list[Tensor | None] = [None] * len(owners)
    unread = None
    for at in written:
        if not hasattr(owner := owners[at], "grad_added_to_main_grad"):
            continue
        if getattr(owner, "zero_out_wgrad", False):
            gradients[at] = torch.zeros_like(owner, dtype=dtype)
        else:
            unread = torch.empty_like(owner, dtype=dtype) if unread is None else unread
            gradients[at] = unread.detach()
    return gradients


def _name_of(name: str, at: int, owner: Tensor) -> str:
    return f"{name}[{at}].main_grad" if owner.ndim == 2 else f"{name}.main_grad"


def _checked(name: str, at: int, owner: Tensor) -> Tensor:
    name, total = _name_of(name, at, owner), getattr(owner, "main_grad", None)
    if not isinstance(total, Tensor):
        raise ValueError(f"`{name}` is missing; with `main_grad=True` it must be a tensor of the weight's shape")
    if total.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"`{name}` has type {total.dtype}; expected torch.float32, bfloat16 or float16")
    require_dense(name, total)
    if total.shape != owner.shape:
        raise ValueError(f"`{name}` has shape {list(total.shape)}; expected {list(owner.shape)}")
    if total.device != owner.device:
        raise ValueError(f"`{name}` is on {total.device}; expected {owner.device}")
    return total
