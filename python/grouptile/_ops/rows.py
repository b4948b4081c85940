"""A call on sorted rows. Without `offs` it is dense: the rows are one group, and may have any leading dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd.function import forward
from .._core.tensors import require_memory, tensors_of
from .._quantized import Quantized
from .._runtime.layer import Arguments, Options
from .arguments import autocast, main_grad_owners, offsets_beside
from .epilogues import Epilogues, flattened


def run_on_rows(
    operation: str,
    x: Tensor | Quantized,
    weights: Arguments,
    offs: Tensor | None,
    others: Arguments,
    epilogues: Epilogues,
    options: Options,
    main_grad: bool,
) -> Sequence[Any]:
    """The outputs of `grouped_linear` or `expert_mlp`. `others` has any `prob` and biases."""
    if offs is None:
        arguments = _one_group(x, weights, others, epilogues)
    else:
        arguments = {"x": x, **weights, "offs": offsets_beside(offs, x), **others, **epilogues.arguments()}
    owners = main_grad_owners(main_grad, arguments)
    outputs = forward(epilogues.layer(operation, options), autocast(arguments, options.precision), owners)
    return outputs if x.ndim == 2 else epilogues.unflattened(outputs, x.shape[:-1])


def _one_group(x: Tensor | Quantized, weights: Arguments, others: Arguments, epilogues: Epilogues) -> Arguments:
    """The arguments of the grouped call."""
    if isinstance(x, Tensor) and not x.ndim:
        raise ValueError("`x` has shape []; expected [..., k]")
    require_memory("x", x)
    leading = x.shape[:-1]
    rows = math.prod(leading)
    offs = torch.full((1,), rows, dtype=torch.int32, device=tensors_of(x)[0].device)
    arguments = {"x": x.reshape(rows, x.shape[-1]) if isinstance(x, Tensor) else x} | weights | {"offs": offs}
    arguments |= others | epilogues.arguments(leading, "x")
    if "prob" in others:
        arguments["prob"] = flattened("prob", others["prob"], ("row",), leading, "x")

    # What varies by group may leave that dimension out.
    ranks = {"bias1": 2, "bias2": 2}
    for scope, each in (("act", epilogues.act), ("post", epilogues.post)):
        declared = {} if each is None else each.epilogue._input_axes
        ranks |= {f"{scope}.{name}": len(axes) for name, axes in declared.items() if "group" in axes}
    for name, rank in ranks.items():
        if isinstance(value := arguments.get(name), Tensor) and value.ndim == rank - 1:
            require_memory(name, value)
            arguments[name] = value[None]
    return arguments
