"""A grouped GEMM with its epilogue, and the epilogue alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd.function import forward
from .._core.tensors import require_memory, require_tensor
from .._epilogue import LINEAR, Bound, Epilogue, bound
from .._quantized import Quantized
from .._runtime.layer import Options, checked_options, layer_for
from . import operators
from .arguments import Weight, autocast, main_grad_owners, offsets_beside, operand, optional, weight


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
    offs: Tensor,
    act: Epilogue | Bound | None = None,
    *,
    pairs: str = "halves",
    deterministic: bool | None = None,
    schedule: str | None = None,
    precision: str | None = None,
    main_grad: bool = False,
) -> Any:
    """`act(x @ w[group].T)` in one kernel, for `x[rows, k]`, `w[groups, n, k]` and end rows `offs[groups]`.

    `w` may be a list of `[n, k]` tensors. With `main_grad`, its gradient is added to the attribute
    `main_grad` of each of its tensors. Returns a tensor, or a named tuple if `act` has several outputs.

    `x` and `w` may be `Quantized`, as is an output that has a format. A `precision`, which is fp8_block, mxfp8, mxfp4
    or nvfp4, quantises the operands that are not yet, in the backward pass too.
    """
    act, x, checked = bound(LINEAR if act is None else act), operand("x", x), weight("w", w)
    options = checked_options(pairs, deterministic, schedule, precision)
    if not torch.compiler.is_compiling():
        outputs = _linear(x, checked, offs, act, options, main_grad)
    elif main_grad or isinstance(x, Quantized) or operators.has_quantized(act.epilogue._formats, w):
        outputs = operators.uncompiled(_linear)(x, checked, offs, act, options, main_grad)
    else:
        shared = operators.shared(act, x, options)
        outputs = torch.ops.grouptile.grouped_linear(x, operators.listed(checked), offs, *shared)
    return act.epilogue._results(*outputs) if len(outputs) > 1 else outputs[0]


def _linear(
    x: Tensor | Quantized, w: Any, offs: Tensor, act: Bound, options: Options, main_grad: bool = False
) -> Sequence[Any]:
    arguments = {"x": x, "w": w, "offs": offsets_beside(offs, x)} | optional(act)
    owners = main_grad_owners(main_grad, arguments)
    return forward(layer_for("grouped_linear", act.epilogue, options), autocast(arguments, options.precision), owners)


def apply(
    act: Epilogue | Bound,
    c: Tensor,
    offs: Tensor | None = None,
    *,
    pairs: str = "halves",
    deterministic: bool | None = None,
    schedule: str | None = None,
) -> Any:
    """The epilogue alone, with `c[..., n]` as its product. Without `offs`, all rows are one group.

    Inputs and outputs that vary by `row` have the leading dimensions of `c`, but a quantised output is a matrix.
    """
    act, c, options = bound(act), require_tensor("c", c), checked_options(pairs, deterministic, schedule, None)
    if not torch.compiler.is_compiling():
        outputs = _apply(c, offs, act, options)
    elif operators.has_quantized(act.epilogue._formats):
        outputs = operators.uncompiled(_apply)(c, offs, act, options)
    else:
        outputs = torch.ops.grouptile.apply(c, offs, *operators.shared(act, c, options))
    return act.epilogue._results(*outputs) if len(outputs) > 1 else outputs[0]


def _apply(c: Tensor, offs: Tensor | None, act: Bound, options: Options) -> Sequence[Any]:
    if c.ndim != 2:
        return _apply_to_rows(c, offs, act, options)
    arguments = {"c": c} | optional(act, offs=None if offs is None else offsets_beside(offs, c))
    return forward(layer_for("apply", act.epilogue, options), arguments)


def _apply_to_rows(c: Tensor, offs: Tensor | None, act: Bound, options: Options) -> Sequence[Any]:
    """The leading dimensions become one of rows, and back. A number is one row of one column."""
    epilogue, inputs, leading = act.epilogue, dict(act.inputs), c.shape[:-1]
    for name, value in act.inputs.items():
        if "row" in (axes := epilogue._input_axes[name]) and isinstance(value, Tensor):
            if value.shape[: len(leading)] != leading or value.ndim != len(leading) + len(axes) - 1:
                expected = ", ".join([*map(str, leading), *axes[1:]])
                raise ValueError(
                    f"`{name}` has shape {list(value.shape)}; expected [{expected}], as `c` has those rows"
                )
            require_memory(name, value)
            inputs[name] = value.reshape(math.prod(leading), *value.shape[len(leading) :])
    require_memory("c", c)
    outputs = _apply(
        c.reshape(math.prod(leading), c.shape[-1] if c.ndim else 1), offs, Bound(epilogue, inputs), options
    )
    return [
        output.view((*leading, *output.shape[1:]) if c.ndim or output.numel() > 1 else ())
        if "row" in axes and isinstance(output, Tensor)
        else output
        for output, axes in zip(outputs, epilogue._output_axes)
    ]


operators.define("grouped_linear", "Tensor x, Tensor[] w, Tensor offs", _linear)
operators.define("apply", "Tensor c, Tensor? offs", _apply)
