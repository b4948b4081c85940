"""Races a LoRA step on Qwen3-30B's layer, and a step of Llama-3-8B's dense MLP."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, cast

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn import functional as F
from transformers.models.qwen3_moe.configuration_qwen3_moe import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import grouptile as gt
import measures
from problem import Problem, peak_mib, saved_mib
from workloads import NAMED, Contestant, race

SCALE = 2.0


def leaf(*shape: int) -> Tensor:
    values: Tensor = torch.randn(shape, device="cuda", dtype=torch.bfloat16) / shape[-1] ** 0.5
    return values.requires_grad_()


def peft_step(problem: Problem, implementation: str, rank: int = 16) -> Contestant:
    """transformers' layer with the problem's weights, under PEFT's `target_parameters` and its float32 adapters."""
    groups, hidden, ffn = problem.w2.shape
    config = Qwen3MoeConfig(hidden_size=hidden, moe_intermediate_size=ffn, num_experts=groups)
    config._experts_implementation = implementation
    with torch.device("meta"):
        block = torch.nn.ModuleDict({"experts": Qwen3MoeExperts(config)})  # type: ignore[no-untyped-call]
    # Copies, as each of PEFT's calls counts as a write to them, which would fail another contestant's backward.
    weights = {"gate_up_proj": problem.w1.detach().clone(), "down_proj": problem.w2.detach().clone()}
    block["experts"].load_state_dict(weights, assign=True)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    lora = LoraConfig(r=rank, lora_alpha=int(SCALE * rank), target_parameters=targets, init_lora_weights=False)
    get_peft_model(cast(Any, block), lora)
    leaves = [problem.tokens, problem.weights, *(each for each in block.parameters() if each.requires_grad)]
    return lambda: problem.backward(block["experts"](problem.tokens, problem.ids, problem.weights), leaves)


def lora_steps() -> dict[str, Contestant]:
    problem = Problem(NAMED["qwen3-30b"])
    frozen = problem.w1.detach(), problem.w2.detach()

    def ours(w1: gt.LoRA, w2: gt.LoRA, precision: str | None = None) -> Tensor:
        y: Tensor = gt.moe(problem.tokens, w1, w2, problem.ids, problem.weights, gt.swiglu, precision=precision)
        return y

    def step(forward: Callable[..., Tensor], bases: Sequence[Tensor | gt.Quantized], rank: int = 16) -> Contestant:
        w1, w2 = (
            gt.LoRA(base, leaf(base.shape[0], rank, base.shape[2]), leaf(*base.shape[:2], rank), SCALE)
            for base in bases
        )
        leaves = [problem.tokens, problem.weights, w1.a, w1.b, w2.a, w2.b]
        return lambda: problem.backward(forward(w1, w2), leaves)

    return {
        "full training": problem.step(problem.ours),
        "rank 16": step(ours, frozen),
        "rank 64": step(ours, frozen, 64),
        "rank 16, block FP8": step(
            partial(ours, precision="fp8_block"), [gt.quantize(w, "fp8_128x128") for w in frozen]
        ),
        "rank 16, MXFP4": step(ours, [gt.quantize(w, "mxfp4") for w in frozen]),
        "rank 16, PEFT on grouptile": peft_step(problem, "grouptile"),
        "rank 16, PEFT on grouped_mm": peft_step(problem, "grouped_mm"),
    }


def race_lora() -> None:
    steps = lora_steps()
    with ThreadPoolExecutor(8) as pool:  # to compile side by side
        list(pool.map(lambda step: step() is None, steps.values()))
    ms = race(steps, total_ms=3000)
    for name, time in ms.items():
        print(f"{name:32}{time:6.2f} ms {time / ms['full training']:6.3f}x, peak {peak_mib(steps[name]):5.0f} MiB")


def race_dense(tokens: int = 8192, hidden: int = 4096, ffn: int = 14336) -> None:
    leaves = x, gate, up, down = leaf(tokens, hidden), leaf(ffn, hidden), leaf(ffn, hidden), leaf(hidden, ffn)
    x.detach().normal_()
    dy = torch.randn_like(x)
    forwards: dict[str, Callable[[], Tensor]] = {
        "grouptile": lambda: gt.expert_mlp(x, gt.Pair(gate, up), down),
        "cuBLAS, compiled": torch.compile(lambda: F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)),
    }

    def step(forward: Callable[[], Tensor]) -> Contestant:
        return lambda: torch.autograd.grad(forward(), leaves, dy)

    for name, time in race({name: step(forward) for name, forward in forwards.items()}, total_ms=3000).items():
        print(f"{name:32}{time:6.2f} ms, saves {saved_mib(forwards[name]):5.0f} MiB")


if __name__ == "__main__":
    measures.run(__doc__, race_lora, race_dense)
