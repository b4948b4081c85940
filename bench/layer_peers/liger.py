"""Liger 0.8.7's fused MoE. It only trains here: it waits for the device, so no CUDA graph can hold it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import triton

from problem import Problem, Step

from .peer import TRAINING, Peer, restrict, toy

# Each job compiles one candidate of each list. The last two numbers are the warps and the stages.
ROWS = [(128, 64, 4, 3), (128, 64, 4, 4), (64, 64, 4, 4), (128, 64, 8, 4)]  # n and k: 4 of its own 32
# m, n and k: 3 of its own 16, and a deeper one that it never tries
WEIGHTS = [(128, 128, 32, 4, 2), (128, 128, 32, 8, 2), (64, 128, 32, 4, 2), (128, 128, 64, 8, 3)]
COMBINES = [(512, 8, 4, 4), (512, 4, 4, 4), (512, 8, 8, 4), (256, 8, 4, 4)]  # h and k


class Liger(Peer):
    cases = ["olmoe", "qwen3-30b"]  # each further size compiles all its kernels again

    def __init__(self, folder: Path) -> None:
        from liger_kernel.ops import fused_moe
        from liger_kernel.ops import fused_moe_kernels as kernels

        def configs(rows: Sequence[Sequence[int]], *names: str) -> list[Any]:
            return [triton.Config(dict(zip(names, row)), num_warps=row[-2], num_stages=row[-1]) for row in rows]

        super().__init__(folder)
        rows, weights = configs(ROWS, "BLOCK_N", "BLOCK_K"), configs(WEIGHTS, "BLOCK_M", "BLOCK_N", "BLOCK_K")
        self.function = fused_moe.LigerFusedMoEFunction
        self.kernels = {
            "fc1": (kernels._fused_up_proj_swiglu_kernel, rows),
            "fc2": (kernels._fused_down_proj_kernel, rows),
            "dact": (kernels._moe_bwd_down_proj_kernel, rows),
            "dx": (kernels._moe_bwd_dX_expanded_kernel, rows),
            "dw1": (kernels._moe_bwd_dW1_kernel, weights),
            "dw2": (kernels._moe_bwd_dW2_kernel, weights),
            "combine": (kernels._token_gather_weighted_sum_kernel, configs(COMBINES, "BLOCK_H", "BLOCK_K")),
        }

    @classmethod
    def jobs(cls, cases: Sequence[str]) -> list[str]:
        return [str(index) for index in range(len(ROWS))]

    def compile(self, job: str) -> None:
        self.allow([int(job)])
        for case in self.cases:
            self.training(toy(TRAINING[case]))()
        torch.cuda.synchronize()
        (self.folder / f"liger-{job}").touch()

    def allow(self, indices: Sequence[int]) -> None:
        for kernel, configs in self.kernels.values():
            restrict(kernel, [configs[index] for index in indices])

    def retune(self) -> None:
        marked = [index for index in range(len(ROWS)) if (self.folder / f"liger-{index}").exists()]
        if self.compiled and not marked:
            raise RuntimeError("no configuration of Liger was compiled")
        self.allow(marked if self.compiled else [0])

    def training(self, problem: Problem) -> Step:
        ids = problem.ids.int()
        return problem.step(lambda x, _, weights: self.function.apply(x, problem.w1, problem.w2, ids, weights))

    def settings(self) -> dict[str, str]:
        def chosen(kernel: Any) -> str:
            best = kernel.best_config
            return f"{(*best.kwargs.values(), best.num_warps, best.num_stages)} of {len(kernel.configs)}"

        return {role: chosen(kernel) for role, (kernel, _) in self.kernels.items()}
