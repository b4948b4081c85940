"""grouptile as the experts of torchtitan's MoE layer. Written for torchtitan 0.3.

Put `Experts.Config` where a model's config has `GroupedExperts.Config`. The parameters, their sharding and the
checkpoints stay torchtitan's.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torchtitan.models.common.moe import GroupedExperts

import grouptile as gt


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


class Experts(GroupedExperts):  # type: ignore[misc]
    @dataclass(kw_only=True, slots=True)
    class Config(GroupedExperts.Config):  # type: ignore[misc]
        act: Callable[[Tensor, Tensor], Tensor] = swiglu

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        # Gate and up are two weights, so the gate's product is an input of the epilogue on the other.
        self.act = gt.trace(lambda up, *, gate: config.act(gate, up), axes={"gate": "row, col"})

    def forward(self, x: Tensor, tokens_per_expert: Tensor) -> Tensor:
        # Under expert parallelism the weights are DTensors, and the counts are those of this rank's experts.
        rows, w1, w2, w3 = (each.bfloat16() for each in (x, self.w1_EFD, self.w2_EDF, self.w3_EFD))
        offs = tokens_per_expert.cumsum(0, dtype=torch.int32)
        h = gt.grouped_linear(rows, w3, offs, self.act(gate=gt.grouped_linear(rows, w1, offs)))
        y: Tensor = gt.grouped_linear(h, w2, offs)
        return y.type_as(x)
