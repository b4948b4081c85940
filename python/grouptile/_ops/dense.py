"""A call without `offs`, whose rows are one group and may have any leading dimensions."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._core.tensors import require_memory, tensors_of
from .._quantized import Quantized
from .._runtime.layer import Arguments
from .epilogues import Epilogues, flattened


def one_group(x: Tensor | Quantized, weights: Arguments, others: Arguments, epilogues: Epilogues) -> Arguments:
    """The arguments of the grouped call. `others` has any `prob` and biases."""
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
