"""The forward of a block-FP8 checkpoint's dense layers. transformers 5.17 has no backward for them."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor

import grouptile as gt

from ._weights import block_scaled, precision_for


def fp8_linear_forward(layer: Any, x: Tensor) -> Tensor:
    """For an `FP8Linear`, or an `FP8GroupedLinear`, whose input is `[..., groups, k]`."""
    if layer.weight.itemsize > 1:  # transformers left it unquantised
        return cast(Tensor, type(layer).forward(layer, x))
    groups = getattr(layer, "n_groups", 1)
    w = block_scaled(layer, *(each.unflatten(0, (groups, -1)) for each in (layer.weight, layer.weight_scale_inv)))
    rows = x.reshape(-1, groups, x.shape[-1]).transpose(0, 1)
    offs = torch.arange(1, groups + 1, dtype=torch.int32, device=x.device) * rows.shape[1]
    product = gt.grouped_linear(rows.flatten(0, 1), w, offs, precision=precision_for(w))
    y: Tensor = product.unflatten(0, rows.shape[:2]).transpose(0, 1)
    if layer.bias is not None:
        y = y + layer.bias.view(groups, -1).to(y.dtype)
    return y.reshape(*x.shape[:-1], w.shape[1])
