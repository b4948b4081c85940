"""grouptile as the experts of torchtitan's MoE layer. Written for torchtitan 0.3.

Put `Experts.Config` where a model's config has `GroupedExperts.Config`. The parameters, their sharding and the
checkpoints stay torchtitan's.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchtitan.models.common.moe import GroupedExperts

import grouptile as gt


class Experts(GroupedExperts):  # type: ignore[misc]
    @dataclass(kw_only=True, slots=True)
    class Config(GroupedExperts.Config):  # type: ignore[misc]
        act: Any = gt.swiglu

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.act = config.act

    def forward(self, x: Tensor, tokens_per_expert: Tensor) -> Tensor:
        # Under expert parallelism the weights are DTensors, and the counts are those of this rank's experts.
        rows, w1, w2, w3 = (each.bfloat16() for each in (x, self.w1_EFD, self.w2_EDF, self.w3_EFD))
        offs = tokens_per_expert.cumsum(0, dtype=torch.int32)
        y: Tensor = gt.expert_mlp(rows, gt.Pair(w1, w3), w2, offs, self.act)
        return y.type_as(x)
