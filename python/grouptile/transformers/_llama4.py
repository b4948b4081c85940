"""The forward of Llama 4's experts, which are not behind the experts interface, and of the block around them.

Their own multiplies every token by every expert, after scaling it by a routing weight that is mostly zero.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._forward import Adapters, routed
from ._linears import unwrapped
from ._weights import weight_of


def block_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
    scores, logits = block.router(tokens)
    weight = unwrapped(block.experts).down_proj
    if hasattr(weight, "placements") or len(weight) != logits.shape[1]:
        raise ValueError(f"grouptile cannot run `{type(block).__name__}` under expert or tensor parallelism")
    ids = scores.topk(top := block.router.top_k).indices  # the others are 0
    rows = tokens[:, None] * scores.gather(1, ids)[..., None]
    y = block.experts(rows.flatten(0, 1), ids.flatten()).view(rows.shape)
    return block.shared_expert(tokens) + (y[:, 0] if top == 1 else y.sum(1)), logits


def rows_forward(experts: Any, rows: Tensor, ids: Tensor | None = None, *, adapters: Adapters | None = None) -> Tensor:
    """Each row through its expert. Without `ids`, as in the class's own forward, each expert has an equal run."""
    if ids is None:
        rows, groups = rows.flatten(0, -2), len(experts.down_proj)
        ids = torch.arange(groups, device=rows.device).repeat_interleave(len(rows) // groups)
    precision = experts.__dict__.get("_grouptile_precision")
    return routed(experts, rows, ids[:, None], rows.new_ones(len(rows), 1), weight_of, precision, adapters)


def swiglu(experts: Any, product: Tensor) -> Any:
    gate, up = product.chunk(2, dim=-1)
    return experts.act_fn(gate) * up
