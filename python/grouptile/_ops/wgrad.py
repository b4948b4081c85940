"""A weight gradient by itself."""

from __future__ import annotations

import torch
from torch import Tensor

from .._autograd.destination import write_in_place
from .._core.tensors import require_tensor, require_writable
from .._epilogue import LINEAR, bound
from .._runtime.launch import launch
from .._runtime.layer import Options, Request, checked_options, layer_for
from . import operators
from .arguments import offsets_beside
from .epilogues import Epilogues, checked_seed

_PLAIN = bound(LINEAR)


def grouped_wgrad(
    dy: Tensor,
    x: Tensor,
    offs: Tensor,
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
    dtype: torch.dtype | None = None,
    seed: int | Tensor | None = None,
    deterministic: bool | None = None,
    schedule: str | None = None,
    precision: str | None = None,
) -> Tensor:
    """`dy.T @ x` over each group's rows, as `[groups, n, k]`, for `dy[rows, n]` and `x[rows, k]`.

    The result overwrites `out`, or with `accumulate` is added to it. Either of the last two dimensions of `out` may
    be the contiguous one. Without `out`, the result has type `dtype`, by default that of the operands.

    A `precision` quantises both in blocks along the rows, which start at each group's first, but fp8_block leaves them
    in 16 bits. nvfp4 rounds `dy` stochastically, by `seed` or else by one from PyTorch's generator.
    """
    dy, x, offs = require_tensor("dy", dy), require_tensor("x", x), require_tensor("offs", offs)
    options = checked_options("halves", deterministic, schedule, precision)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"`dtype` is {dtype!r}; expected a floating-point torch.dtype")
    if out is None:
        if accumulate:
            raise ValueError("`accumulate` needs an `out` to add to")
    elif require_tensor("out", out).device != dy.device:
        raise ValueError(f"`out` is on {out.device}; expected {dy.device}, where `dy` is")
    elif not out.is_floating_point() or dtype not in (None, out.dtype):
        raise TypeError(f"`out` has type {out.dtype}; expected {dtype or 'a floating-point type'}")
    elif out.shape != (expected := (*offs.shape, *dy.shape[1:], *x.shape[1:])) or out.ndim != 3:
        raise ValueError(f"`out` has shape {list(out.shape)}; expected [groups, n, k], which is {list(expected)}")

    epilogues = Epilogues(_PLAIN, None, checked_seed(seed, dy, precision, False))
    onto, dtype = out if accumulate else None, dtype if out is None else out.dtype
    if torch.compiler.is_compiling():
        operands = operators.operands(dy, {}, [x, offs, onto, dtype], epilogues, options)
        dw: Tensor = torch.ops.grouptile.grouped_wgrad(*operands)[0]
    else:
        if out is not None:
            require_writable("out", out)
            arguments = {"dy": dy, "x": x, "offs": offsets_beside(offs, dy)} | epilogues.arguments()
            if wanted := write_in_place("dw", out, accumulate, arguments):
                launch(layer_for("grouped_wgrad", LINEAR, options), Request("inference", [wanted]), arguments)
                return out
        [dw] = _wgrad(dy, x, offs, onto, dtype, epilogues, options)
    if out is None:
        return dw
    out.detach().copy_(dw)
    return out


def _wgrad(
    dy: Tensor,
    x: Tensor,
    offs: Tensor,
    onto: Tensor | None,
    dtype: torch.dtype | None,
    epilogues: Epilogues,
    options: Options,
) -> list[Tensor]:
    arguments = {"dy": dy, "x": x, "offs": offsets_beside(offs, dy)} | epilogues.arguments()
    arguments |= {} if onto is None else {"dw.onto": onto.contiguous()}
    request = Request("inference", [("dw", dtype or (dy.dtype if dy.is_floating_point() else torch.float32), False)])
    return [launch(layer_for("grouped_wgrad", LINEAR, options), request, arguments)["dw"]]


operators.define("grouped_wgrad", "Tensor dy, Tensor x, Tensor offs, Tensor? onto, ScalarType? dtype", _wgrad)
