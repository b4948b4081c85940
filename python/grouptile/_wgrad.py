"""Weight gradients, and where they go: a new tensor, the caller's, or each weight's `main_grad`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._epilogue import LINEAR
from ._gathered import Rows
from ._launch import Settings, launch, places_of, run
from ._quantized import Quantized, dequantize, dtype_of
from ._tensors import is_watched
from ._weights import Matrices, Operand, is_transposed, joined


def plain(dy: Any, x: Any) -> tuple[Any, Any]:
    """A weight gradient's operands. Its product runs along the rows, so blocks along a row are of no use to it."""
    dtype = dtype_of(x if isinstance(dy, Quantized) else dy)
    dy, x = (dequantize(each.detach(), dtype) if isinstance(each, Quantized) else each for each in (dy, x))
    return dy, x


def weight_gradient(
    dy: Rows,
    x: Rows,
    offs: Tensor,
    transposed: bool,
    settings: Settings,
    kernel: str,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if transposed:
        return weight_gradient(x, dy, offs, False, settings, kernel, dtype).mT
    dw: Tensor = launch("wgrad", LINEAR, {"dy": dy, "x": x}, offs, {}, settings, kernel, {"dw": dtype})[0]
    return dw


def write_gradient(
    out: Operand, dy: Rows, x: Rows, offs: Tensor, accumulate: bool, settings: Settings, kernel: str
) -> None:
    """Overwrites `out` or adds to it: inside the kernel, or through a temporary where its layout forbids that."""
    operands = {"dy": dy, "x": x}
    parts = out.parts if isinstance(out, Matrices) else [out]
    target = out if isinstance(out, Matrices) else out.detach()
    if is_transposed(target):
        target, operands = target.mT, {"x": x, "dy": dy}
    if is_watched(dy, x, offs, out):
        is_direct = False
    elif isinstance(target, Matrices):
        is_direct = target.first.is_contiguous() and places_of(target) is not None
    else:
        is_direct = target.is_contiguous() and target.data_ptr() % 16 == 0

    wanted = {"dw": out.dtype}
    if is_direct:
        run("wgrad", LINEAR, operands, offs, {}, settings, kernel, wanted, target, accumulate)
        if settings.rehearsal is None:
            torch.autograd.graph.increment_version(parts)
        return
    onto = {"onto": (target.stacked() if isinstance(target, Matrices) else target).contiguous()} if accumulate else {}
    [dw] = launch("wgrad", LINEAR, operands, offs, onto, settings, kernel, wanted)
    if settings.rehearsal is None:
        dw = dw.mT if is_transposed(out) else dw
        for part, value in zip(parts, dw.unbind() if isinstance(out, Matrices) else [dw]):
            part.detach().copy_(value)


class Destination(NamedTuple):
    """What a backward pass must know of a weight to hand autograd its gradient."""

    name: str
    listed: bool
    transposed: bool
    parts: int
    dtype: torch.dtype | None
    owners: Sequence[Any] | None  # the parameters, if their `main_grad` takes the gradient

    @staticmethod
    def of(name: str, parts: Sequence[Any], owners: Sequence[Tensor] | None) -> Destination:
        first = parts[0]
        if not isinstance(first, Tensor):  # quantised, and so frozen
            return Destination(name, False, False, 1, None, None)
        destination = Destination(name, first.ndim == 2, is_transposed(first), len(parts), first.dtype, owners)
        destination._main_grads()
        return destination

    def _main_grads(self) -> dict[int, Tensor]:
        found = {}
        for at, owner in enumerate(self.owners or ()):
            if not owner.requires_grad:
                continue
            name = f"`{self.name}[{at}].main_grad`" if self.listed else f"`{self.name}.main_grad`"
            total = found[at] = getattr(owner, "main_grad", None)
            if not isinstance(total, Tensor):
                raise ValueError(f"{name} is missing; with `main_grad=True` it must be a float32 tensor")
            if total.dtype != torch.float32:
                raise TypeError(f"{name} has type {total.dtype}; expected torch.float32")
            if total.shape != owner.shape:
                raise ValueError(f"{name} has shape {list(total.shape)}; expected {list(owner.shape)}")
            if total.device != owner.device:
                raise ValueError(f"{name} is on {total.device}; expected {owner.device}")
        return found  # type: ignore[return-value]

    def gradients(self, dy: Rows, x: Rows, offs: Tensor, settings: Settings, kernel: str) -> list[Tensor | None]:
        """`dy.T @ x`, as one gradient for each of the weight's tensors."""
        if self.owners is None:
            dw = weight_gradient(dy, x, offs, self.transposed, settings, kernel, self.dtype)
            return [*dw.unbind()] if self.listed else [dw]

        totals = self._main_grads()
        # Where some experts are frozen, or two share a parameter, a kernel cannot simply add to each.
        if len({id(total) for total in totals.values()}) == self.parts:
            write_gradient(joined(list(totals.values())), dy, x, offs, True, settings, kernel)
        else:
            dw = weight_gradient(dy, x, offs, self.transposed, settings, kernel, torch.float32)
            for at, total in totals.items() if settings.rehearsal is None else ():
                total.add_(dw[at])

        # Megatron's hooks fire only for a parameter that gets a gradient, and the flag tells them to ignore it.
        dummies: list[Tensor | None] = [None] * self.parts
        unread = None
        for at in totals if settings.rehearsal is None else ():
            owner = self.owners[at]
            if hasattr(owner, "grad_added_to_main_grad"):
                owner.grad_added_to_main_grad = True
                if getattr(owner, "zero_out_wgrad", False):
                    dummies[at] = torch.zeros_like(owner, dtype=self.dtype)
                else:
                    unread = torch.empty_like(owner, dtype=self.dtype) if unread is None else unread
                    dummies[at] = unread.detach()
        return dummies
