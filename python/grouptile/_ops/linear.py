"""A grouped GEMM with its epilogue, and the epilogue alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd.function import forward
from .._core.tensors import require_memory, require_tensor
from .._epilogue import LINEAR, Epilogue
from .._quantized import Quantized
from .._runtime.layer import Arguments, Options, checked_options
from .._trace.calls import Act
from .._weights import Weight
from . import operators
from .arguments import is_dense, offsets_beside, operand, optional
from .epilogues import Epilogues, checked_epilogues
from .rows import run_on_rows
from .weights import weight

_LINEAR_PAIR = Epilogue("epilogue linear(acc[row, 2*col]) { out y[row, 2*col] = acc }")


def offsets(sizes: Tensor | Sequence[int], device: torch.device | str | None = None) -> Tensor:
    """Each group's end row, as int32, from the groups' sizes. A tensor stays on its device."""
    if isinstance(sizes, Tensor):
        require_memory("sizes", sizes)
    counts = torch.as_tensor(sizes, device=device)
    if counts.ndim != 1:
        raise ValueError(f"`sizes` has shape {list(counts.shape)}; expected [groups]")
    if counts.is_floating_point() and counts.numel():
        raise TypeError(f"`sizes` has type {counts.dtype}; expected integers")
    return counts.cumsum(0, dtype=torch.int32)


def grouped_linear(
    x: Tensor | Quantized,
    w: Weight,
    offs: Tensor | None = None,
    act: Act | None = None,
    *,
    seed: int | Tensor | None = None,
    pairs: str = "halves",
    deterministic: bool | None = None,
    schedule: str | None = None,
    precision: str | None = None,
    main_grad: bool = False,
) -> Any:
    """`act(x @ w[group].T)` in one kernel, for `x[rows, k]`, `w[groups, n, k]` and end rows `offs[groups]`.

    Without `offs` it is dense: `w` is `[n, k]`, and `x` is `[..., k]`.

    `w` may be a `LoRA`, a `Pair`, or a list of `[n, k]` tensors. With `main_grad`, its gradient is added to the
    attribute `main_grad` of each of its tensors. Returns a tensor, or a named tuple if `act` has several outputs.

    `seed` is for an `act` that calls `uniform()`, and for the rounding of gradients in nvfp4. Without it, a seed is
    drawn from PyTorch's generator.

    `x` and `w` may be `Quantized`, as is an output that has a format. A `precision`, which is fp8_block, mxfp8, mxfp4
    or nvfp4, quantises the operands that are not yet, in the backward pass too.
    """
    weights = weight("w", w, operand("x", x), is_dense(offs))
    if act is None:
        act = _LINEAR_PAIR if "w.gate" in weights else LINEAR
    epilogues = checked_epilogues(act, None, seed, x, pairs, precision)
    options = checked_options(pairs, deterministic, schedule, precision)
    if not torch.compiler.is_compiling():
        outputs = _linear(x, weights, offs, epilogues, options, main_grad)
    elif (
        main_grad
        or isinstance(x, Quantized)
        or operators.has_quantized(epilogues.act.epilogue._formats, *weights.values())
    ):
        outputs = operators.uncompiled(_linear)(x, weights, offs, epilogues, options, main_grad)
    else:
        outputs = torch.ops.grouptile.grouped_linear(*operators.operands(x, weights, [offs], epilogues, options))
    return epilogues.act.epilogue._results(*outputs) if len(outputs) > 1 else outputs[0]


def _linear(
    x: Tensor | Quantized,
    weights: Arguments,
    offs: Tensor | None,
    epilogues: Epilogues,
    options: Options,
    main_grad: bool = False,
) -> Sequence[Any]:
    return run_on_rows("grouped_linear", x, weights, offs, {}, epilogues, options, main_grad)


def apply(
    act: Act,
    c: Tensor,
    offs: Tensor | None = None,
    *,
    seed: int | Tensor | None = None,
    pairs: str = "halves",
    deterministic: bool | None = None,
    schedule: str | None = None,
) -> Any:
    """The epilogue alone, with `c[..., n]` as its product. Without `offs`, all rows are one group.

    Inputs and outputs that vary by `row` have the leading dimensions of `c`, but a quantised output is a matrix.
    """
    c, options = require_tensor("c", c), checked_options(pairs, deterministic, schedule, None)
    epilogues = checked_epilogues(act, None, seed, c, pairs, None)
    if not torch.compiler.is_compiling():
        outputs = _apply(c, offs, epilogues, options)
    elif operators.has_quantized(epilogues.act.epilogue._formats):
        outputs = operators.uncompiled(_apply)(c, offs, epilogues, options)
    else:
        outputs = torch.ops.grouptile.apply(*operators.operands(c, {}, [offs], epilogues, options))
    return epilogues.act.epilogue._results(*outputs) if len(outputs) > 1 else outputs[0]


def _apply(c: Tensor, offs: Tensor | None, epilogues: Epilogues, options: Options) -> Sequence[Any]:
    rows, shape = c, None if c.ndim == 2 else c.shape[:-1]
    if shape is not None:  # a number is one row of one column
        require_memory("c", c)
        rows = c.reshape(math.prod(shape), c.shape[-1] if c.ndim else 1)
    arguments = {"c": rows} | optional(offs=None if offs is None else offsets_beside(offs, rows))
    outputs = forward(epilogues.layer("apply", options), arguments | epilogues.arguments(shape, "c"))
    if shape is None:
        return outputs
    outputs = epilogues.unflattened(outputs, shape)
    if c.ndim:
        return outputs
    is_number = [axes == ("row", "col") for axes in epilogues.act.epilogue._output_axes]
    return [each.view(()) if one and isinstance(each, Tensor) else each for each, one in zip(outputs, is_number)]


operators.define("grouped_linear", "Tensor x, Tensor[] w, Tensor? offs", _linear)
operators.define("apply", "Tensor c, Tensor? offs", _apply)
