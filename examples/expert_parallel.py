"""Expert parallelism: each rank keeps some of the experts, and tokens travel to them by all-to-all."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import grouptile as gt


def all_to_all(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """Sends `sent[r]` rows to each rank `r`, and receives `received[r]` from it."""
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent)
    return arrived


class Exchange(torch.autograd.Function):
    """`all_to_all`, whose gradient travels the other way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        ctx.counts = received, sent
        return all_to_all(rows, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return all_to_all(gradient, *ctx.counts), None, None


exchange: Callable[[Tensor, list[int], list[int]], Tensor] = Exchange.apply


class ExpertParallel(nn.Module):
    """Stands in for `Experts` that are spread over the ranks. `local` holds this rank's run of them."""

    def __init__(self, local: gt.nn.Experts) -> None:
        super().__init__()
        self.local = local

    def forward(self, tokens: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        world, groups = dist.get_world_size(), self.local.groups
        ids, order = topk_ids.flatten().sort(stable=True)
        counts = torch.bincount(ids // groups, minlength=world)
        # The host must know the sizes of an all-to-all, so it waits here.
        sent, received = counts.tolist(), all_to_all(counts, [1] * world, [1] * world).tolist()

        rows = exchange(tokens[order // topk_ids.shape[1]], sent, received)
        weights = exchange(topk_weights.flatten()[order], sent, received)
        # Each row that arrives is a token with one expert.
        y = self.local(rows, all_to_all(ids % groups, sent, received)[:, None], weights[:, None])
        returned = exchange(y, received, sent)
        return returned[order.argsort().view_as(topk_ids)].sum(1)
