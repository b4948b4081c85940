"""vLLM's Triton `fused_moe`, as flag-gems 5.0.2 ports it. It only decodes: it has no backward pass."""

import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from problem import Forward, Problem

from .peer import DECODING, Peer

NAMES = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
# For each case: vLLM's tuned entry for this shape on an H200, its default, and neighbours.
CONFIGS = {
    "decode-1": [
        (16, 64, 64, 1, 4, 5),
        (16, 64, 128, 1, 4, 3),
        (16, 32, 128, 1, 4, 4),
        (16, 32, 256, 1, 4, 3),
        (16, 64, 256, 1, 4, 3),
    ],
    "decode-16": [(16, 64, 256, 1, 4, 2), (16, 64, 128, 1, 4, 3), (16, 128, 128, 1, 4, 3), (16, 64, 128, 1, 4, 5)],
    "decode-256": [
        (32, 256, 128, 16, 4, 2),
        (16, 128, 64, 1, 8, 3),
        (32, 128, 128, 1, 4, 3),
        (64, 128, 64, 1, 4, 3),
        (64, 128, 128, 1, 8, 3),
    ],
}


@triton.jit  # type: ignore[untyped-decorator]
def swiglu_kernel(
    gate: tl.tensor, up: tl.tensor, out: tl.tensor, width: tl.tensor, stride: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row, col = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + row * stride + col, col < width).to(tl.float32)
    u = tl.load(up + row * stride + col, col < width).to(tl.float32)
    tl.store(out + row * width + col, g * tl.sigmoid(g) * u, col < width)


def swiglu(gate: Tensor, up: Tensor, out0: Tensor) -> None:
    """One launch, as in vLLM. The port generates this kernel with its runtime."""
    rows, width = out0.shape
    swiglu_kernel[(rows, triton.cdiv(width, 1024))](gate, up, out0, width, gate.stride(0), 1024)


def replace_runtime() -> None:
    """The port's files import flag-gems' runtime, which needs SQLAlchemy and adds nothing to these kernels."""

    def module(name: str, **members: object) -> None:
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(members)

    def unchanged(*arguments: object, **options: object) -> Callable[[object], object]:
        return lambda function: function

    decorators = dict.fromkeys(("libentry", "libtuner", "pointwise_dynamic"), unchanged)
    module("flag_gems.utils", has_triton_tle=lambda *version: False, **decorators)
    module("flag_gems.runtime", torch_device_fn=torch.cuda, __path__=[])
    module("flag_gems.runtime.backend", vendor_module=None)


class Vllm(Peer):
    cases = list(DECODING)

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        replace_runtime()
        from flag_gems.fused import fused_moe

        fused_moe._silu_and_mul_kernel = swiglu
        self.api, self.sort = fused_moe, fused_moe.moe_align_block_size

    def retune(self) -> None:
        sys.modules["flag_gems.fused.moe_sum"].moe_sum_kernel.cache.clear()

    def decoding(self, problem: Problem) -> dict[str, dict[str, Forward]]:
        w1, w2 = problem.w1.detach(), problem.w2.detach()
        kept: dict[tuple[int, int], object] = {}

        def sort_once(ids: Tensor, block: int, *rest: object) -> object:
            if (ids.data_ptr(), block) not in kept:
                kept[ids.data_ptr(), block] = self.sort(ids, block, *rest)
            return kept[ids.data_ptr(), block]

        def candidate(config: Sequence[int], sort: Callable[..., object]) -> Forward:
            def forward(x: Tensor, ids: Tensor, scores: Tensor) -> Any:
                self.api.try_get_optimal_moe_config = lambda *arguments, **options: dict(zip(NAMES, config))
                self.api.moe_align_block_size = sort
                return self.api.fused_experts_impl(x, w1, w2, scores, ids)

            return forward

        # The port sorts in six launches, and vLLM's own CUDA in one or two. The real vLLM lies between these entries.
        sorts = {"vllm": self.sort, "vllm, sort untimed": sort_once}
        configs = CONFIGS[problem.load.name]
        return {name: {str(config): candidate(config, sort) for config in configs} for name, sort in sorts.items()}
