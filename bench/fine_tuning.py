"""Races a LoRA step on Qwen3-30B's layer, and a step of Llama-3-8B's dense MLP."""

import argparse
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.nn import functional as F

import grouptile as gt
from problem import Problem, peak_mib, saved_mib
from workloads import NAMED, Contestant, race, require_gpu

SCALE = 2.0


def leaf(*shape: int) -> Tensor:
    return (torch.randn(shape, device="cuda", dtype=torch.bfloat16) / shape[-1] ** 0.5).requires_grad_()


def merged_moe(problem: Problem, w1: gt.LoRA, w2: gt.LoRA) -> Tensor:
    """What PEFT's `target_parameters` does on transformers' `grouped_mm`: it merges each weight, then multiplies."""
    merged = [w.base + w.scale * (w.b @ w.a) for w in (w1, w2)]
    ids, tokens = problem.ids, problem.tokens
    experts, choices = ids.flatten().sort()
    offs = torch.histc(experts.int(), len(merged[0]), 0, len(merged[0]) - 1).cumsum(0, dtype=torch.int32)
    gate, up = torch._grouped_mm(tokens[choices // ids.shape[1]], merged[0].mT, offs).chunk(2, -1)
    rows = torch._grouped_mm(F.silu(gate) * up, merged[1].mT, offs) * problem.weights.flatten()[choices, None]
    y: Tensor = rows[choices.argsort()].unflatten(0, ids.shape).sum(1)
    return y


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
        "rank 16, block FP8": step(lambda *w: ours(*w, "fp8_block"), [gt.quantize(w, "fp8_128x128") for w in frozen]),
        "rank 16, MXFP4": step(ours, [gt.quantize(w, "mxfp4") for w in frozen]),
        "rank 16, merged on grouped_mm": step(lambda *w: merged_moe(problem, *w), frozen),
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


def main() -> None:
    require_gpu(parser := argparse.ArgumentParser(description=__doc__))
    parser.parse_args()
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    race_lora()
    race_dense()


if __name__ == "__main__":
    main()
