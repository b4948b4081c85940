"""Megatron's protocol for a weight gradient that a kernel writes straight into the weight's `main_grad`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .._core import compat
from .._core.tensors import is_transposed, require_tensor, require_writable, tensors_of
from .._runtime.layer import Arguments, Wanted
from .destination import write_in_place

# The backward pass that last overwrote each weight's `main_grad`.
_overwritten_in = WeakTensorKeyDictionary()


def check(name: str, owners: Sequence[Any]) -> None:
    """Refuses a wrong `main_grad` in the forward pass. One that is allocated on demand does not exist yet."""
    for at, owner in enumerate(owners):
        if owner.requires_grad and not _is_on_demand(owner):
            _checked(name, at, owner)


def usual(wanted: Wanted, owners: Sequence[Any]) -> Wanted:
    """The gradient that the backward pass will probably ask for."""
    total = getattr(owners[0], "main_grad", None)
    is_known = isinstance(total, Tensor) and total.ndim > 1
    return (wanted[0], total.dtype, is_transposed(total)) if total is not None and is_known else wanted


def _is_on_demand(owner: Tensor) -> bool:
    """Megatron-FSDP allocates the buffer when `get_main_grad` is called."""
    return hasattr(owner, "get_main_grad")


class Writer:
    """Takes one weight's gradient to the `main_grad` of those of its parameters that a backward pass has `chosen`.

    `enclosing` is the backward pass that ran the forward, or -1. Reentrant checkpointing does that, and then starts an
    inner pass for each segment. They all count as that one.
    """

    def __init__(
        self, name: str, owners: Sequence[Any], chosen: Sequence[int], arguments: Arguments, enclosing: int
    ) -> None:
        self._owners, self._totals = owners, {}
        for at in chosen:
            if _is_on_demand(owner := owners[at]):
                owner.main_grad = owner.get_main_grad()
            self._totals[at] = _checked(name, at, owner)
            require_writable(_name_of(name, at, owner), self._totals[at])
        self._accumulates = {}
        for at in chosen:
            self._accumulates[at] = _accumulates(owners[at], compat.backward_pass() if enclosing < 0 else enclosing)
            if hasattr(owners[at], "grad_added_to_main_grad"):
                owners[at].grad_added_to_main_grad = True

        # One kernel writes them all, unless some experts are left out, share a parameter, or are written differently.
        totals = list(self._totals.values())
        ways = {(total.dtype, self._accumulates[at]) for at, total in self._totals.items()}
        is_uniform = len(ways) == 1 and len(set(map(id, totals))) == len(set(map(id, owners))) == len(owners)
        # A weight that the call uses twice has one kernel write its buffer, and adds the other's share afterwards.
        written = {id(total) for key, out in arguments.items() if key.endswith(".out") for total in tensors_of(out)}
        is_uniform = is_uniform and written.isdisjoint(map(id, totals))
        out = totals if totals[0].ndim == 2 else totals[0]
        direct = write_in_place(name, out, self._accumulates[0], arguments) if is_uniform else None
        self.wanted = direct or (name, torch.float32, is_transposed(totals[0]))

    def finish(self, gradient: Tensor | None, dtype: torch.dtype) -> list[Tensor | None]:
        """Stores a `gradient` that the kernel could not write itself, and gives what autograd gets.

        Megatron's hooks fire only if there is a gradient, and its flag tells them to ignore the value.
        """
        dummies: list[Tensor | None] = [None] * len(self._owners)
        unread = None
        for at, total in self._totals.items():
            if gradient is not None:
                own = gradient[at] if total.ndim == 2 else gradient
                total.add_(own) if self._accumulates[at] else total.copy_(own)
            if not hasattr(owner := self._owners[at], "grad_added_to_main_grad"):
                continue
            if getattr(owner, "zero_out_wgrad", False):
                dummies[at] = torch.zeros_like(owner, dtype=dtype)
            else:
                unread = torch.empty_like(owner, dtype=dtype) if unread is None else unread
                dummies[at] = unread.detach()
        return dummies


def _accumulates(owner: Tensor, backward_pass: int) -> bool:
    """Megatron-FSDP's buffer starts with stale contents. A second use of the weight adds to the first, though."""
    if not getattr(owner, "overwrite_main_grad", hasattr(owner, "__fsdp_param__")):
        return True
    is_second_use = backward_pass >= 0 and _overwritten_in.get(owner) == backward_pass
    _overwritten_in[owner] = backward_pass
    return is_second_use and getattr(owner, "grad_added_to_main_grad", True)  # reset once the buffer is reduced


def _name_of(name: str, at: int, owner: Tensor) -> str:
    return f"{name}[{at}].main_grad" if owner.ndim == 2 else f"{name}.main_grad"


def _checked(name: str, at: int, owner: Tensor) -> Tensor:
    name, total = _name_of(name, at, owner), getattr(owner, "main_grad", None)
    if not isinstance(total, Tensor):
        raise ValueError(f"`{name}` is missing; with `main_grad=True` it must be a tensor of the weight's shape")
    if total.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"`{name}` has type {total.dtype}; expected torch.float32, bfloat16 or float16")
    require_tensor(name, total)
    if total.shape != owner.shape:
        raise ValueError(f"`{name}` has shape {list(total.shape)}; expected {list(owner.shape)}")
    if total.device != owner.device:
        raise ValueError(f"`{name}` is on {total.device}; expected {owner.device}")
    return total
