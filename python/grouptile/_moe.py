"""A whole layer of experts: sort, expert MLP, combine."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._epilogue import Bound, Epilogue, bound, results
from ._expert import expert_mlp


def moe(
    tokens: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    act: Epilogue | Bound,
    **options: Any,
) -> Any:
    """The sum over each token's experts of `topk_weights * expert(token)`. Ids out of range add nothing."""
    groups, top, names = len(w1), topk_ids.shape[-1], bound(act).epilogue.outputs
    keys, order = topk_ids.flatten().long().clamp(-1, groups).remainder(groups + 1).sort(stable=True)
    offs = torch.searchsorted(keys, torch.arange(groups, device=keys.device), right=True, out_int32=True)
    x, prob = tokens.flatten(0, -2)[order // top], topk_weights.flatten()[order]
    outputs = expert_mlp(x, w1, w2, offs, act, prob=prob, **options)
    y, *further = outputs if len(names) > 1 else [outputs]
    return results(("y", *names[1:]), [y[order.argsort().view(topk_ids.shape)].sum(-2), *further])
