"""grouptile as the experts of megatron-core's MoE layer. Written for megatron-core 0.16.

Put `experts_spec(act)` where a model's spec has `MoESubmodules.experts`. The parameters, their initialisation and the
checkpoints stay those of `SequentialMLP`.
"""

from typing import Any

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

import grouptile as gt


class Experts(SequentialMLP):  # type: ignore[misc]
    """`act` takes the place of the config's activation."""

    def __init__(self, count: int, config: Any, *, act: Any, **others: Any) -> None:
        for option in ("add_bias_linear", "moe_apply_probs_on_input", "fp8", "fp4"):
            if getattr(config, option):
                raise ValueError(f"these experts do not support `{option}`")
        super().__init__(count, config, **others)
        self.act = act

    def forward(self, rows: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        w1 = [expert.linear_fc1.weight for expert in self.local_experts]
        w2 = [expert.linear_fc2.weight for expert in self.local_experts]
        return gt.expert_mlp(rows, w1, w2, tokens_per_expert.cumsum(0), self.act, prob=probs), None


def experts_spec(act: Any = gt.swiglu) -> ModuleSpec:
    linears = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
    return ModuleSpec(Experts, params={"act": act}, submodules=linears)
