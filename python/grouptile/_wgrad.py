"""Weight gradients, and where they go: a new tensor, the caller's, or each weight's `main_grad`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _main_grad
from ._epilogue import LINEAR
from ._gathered import Rows
from ._launch import Settings, launch, places_of, run
from ._memory import is_lazy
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
    if is_watched(dy, x, offs, out) or any(map(is_lazy, parts)):
        is_direct = False
    elif isinstance(target, Matrices):
        is_direct = target.first.is_contiguous() and places_of("out", target) is not None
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
        _main_grad.check(name, owners or ())
        return Destination(name, first.ndim == 2, is_transposed(first), len(parts), first.dtype, owners)

    def gradients(
        self, dy: Rows, x: Rows, offs: Tensor, asked: Sequence[bool], settings: Settings, kernel: str
    ) -> list[Tensor | None]:
        """`dy.T @ x`, as one gradient for each of the weight's tensors that is `asked` for."""
        if self.owners is None:
            dw = weight_gradient(dy, x, offs, self.transposed, settings, kernel, self.dtype)
            return [*dw.unbind()] if self.listed else [dw]

        chosen = [at for at, needed in enumerate(asked) if needed]
        if settings.rehearsal is None:
            buffers = _main_grad.acquire(self.name, self.owners, chosen)
        else:
            present = (at for at in chosen if not _main_grad.is_on_demand(self.owners[at]))
            buffers = {at: _main_grad.Buffer(self.owners[at].main_grad, True) for at in present}
        totals = [buffer.tensor for buffer in buffers.values()]
        ways = {(total.dtype, accumulate) for total, accumulate in buffers.values()}
        # One kernel writes them all, unless some experts are left out, share a parameter, or are written differently.
        if len(ways) == 1 and len(set(map(id, totals))) == len(set(map(id, self.owners))) == self.parts:
            write_gradient(joined(totals), dy, x, offs, buffers[0].accumulate, settings, kernel)
        else:
            dw = weight_gradient(dy, x, offs, self.transposed, settings, kernel, torch.float32)
            for at, (total, accumulate) in buffers.items() if settings.rehearsal is None else ():
                total.add_(dw[at]) if accumulate else total.copy_(dw[at])
        return _main_grad.dummies(self.owners, chosen if settings.rehearsal is None else (), self.dtype)
