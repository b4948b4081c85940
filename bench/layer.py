"""Races one layer of experts, forward and backward with its routing, against transformers' `grouped_mm` experts."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import grouptile as gt
from workloads import WORKLOADS, Workload, race, require_gpu

TOP = 8
LAYERS = {load.name: load for load in WORKLOADS if load.name in ("qwen3-30b", "olmoe")}

FIRST_STEP = """
import time, torch, grouptile as gt
tokens = torch.randn(8192, 2048, device="cuda", dtype=torch.bfloat16, requires_grad=True)
weights, ids = torch.randn(8192, 128, device="cuda", requires_grad=True).softmax(-1).topk(8)
layer = gt.nn.Experts(128, 2048, 768, device="cuda", dtype=torch.bfloat16)
torch.cuda.synchronize()
began = time.perf_counter()
act = gt.Epilogue("epilogue mine(acc[row, 2*col]) { let gate, up = acc; out h[row, col] = gelu(gate) * up }")
gt.moe(tokens, layer.w1, layer.w2, ids, weights, act).sum().backward()
gt.synchronize()
print(time.perf_counter() - began)
"""

Forward = Callable[[Tensor, Tensor, Tensor], Tensor]


class Problem:
    """Both layers on the same weights, and a batch for them."""

    def __init__(self, load: Workload, device: str = "cuda") -> None:
        torch.manual_seed(0)
        self.ours = gt.nn.Experts(load.experts, load.hidden, load.ffn, device=device, dtype=torch.bfloat16)
        # OLMoE's experts differ from Qwen's only in their sizes.
        sizes: Any = {"num_experts": load.experts, "hidden_size": load.hidden, "moe_intermediate_size": load.ffn}
        config = Qwen3MoeConfig(**sizes | {"experts_implementation": "grouped_mm"})
        with torch.device("meta"):
            self.theirs = Qwen3MoeExperts(config)  # type: ignore[no-untyped-call]
        self.theirs.gate_up_proj, self.theirs.down_proj = self.ours.w1, self.ours.w2

        count = load.rows // TOP
        popularity = (load.skew * torch.randn(load.experts, device=device)).exp()
        self.ids = torch.multinomial(popularity.expand(count, -1), TOP)
        self.weights = torch.randn(count, TOP, device=device).softmax(-1).bfloat16().requires_grad_()
        self.tokens = torch.randn(count, load.hidden, device=device).bfloat16().requires_grad_()
        self.dy = torch.randn_like(self.tokens)
        self.leaves = (self.tokens, self.weights, self.ours.w1, self.ours.w2)

    def entries(self) -> dict[str, Forward]:
        eager: dict[str, Forward] = {"grouped_mm": self.theirs, "grouptile": self.ours}
        return eager | {f"{name}, compiled": torch.compile(call, dynamic=False) for name, call in eager.items()}

    def step(self, forward: Forward) -> tuple[Tensor, ...]:
        y = forward(self.tokens, self.ids, self.weights)
        return y.detach(), *torch.autograd.grad(y, self.leaves, self.dy)

    def saved_bytes(self, forward: Forward) -> int:
        """What autograd holds for the backward pass, the layer's input included and its weights left out."""
        saved: dict[int, torch.UntypedStorage] = {}

        def note(tensor: Tensor) -> None:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: self.dy):
            forward(self.tokens, self.ids, self.weights)
        weights = {w.data_ptr() for w in self.ours.parameters()}
        return sum(storage.nbytes() for address, storage in saved.items() if address not in weights)

    def peak_bytes(self, forward: Forward) -> int:
        """The most that a step adds to the weights and the batch, gradients included."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.step(forward)
        return torch.cuda.max_memory_allocated() - before

    def difference(self, forward: Forward) -> float:
        """The worst difference from `grouped_mm` in the output or a gradient, over that tensor's largest element."""
        pairs = zip(self.step(forward), self.step(self.theirs))
        return max(float((ours - theirs).abs().max() / theirs.abs().max()) for ours, theirs in pairs)


def compare(load: Workload, problem: Problem, compiled: bool) -> None:
    entries = {name: forward for name, forward in problem.entries().items() if compiled or "compiled" not in name}
    steps: dict[str, Any] = {name: lambda forward=forward: problem.step(forward) for name, forward in entries.items()}
    ms, saved = race(steps), {name: problem.saved_bytes(forward) for name, forward in entries.items()}
    for name, forward in entries.items():
        print(
            f"{load.name:11}{name:22}{ms[name]:6.2f} ms {ms['grouped_mm'] / ms[name]:5.2f}x"
            f"  saved {saved[name] / 2**20:5.0f} MiB ({saved[name] / saved['grouped_mm']:4.0%})"
            f"  peak {problem.peak_bytes(forward) / 2**20:5.0f} MiB  difference {problem.difference(forward):.1%}",
            flush=True,
        )


def first_step() -> None:
    with tempfile.TemporaryDirectory() as cache:
        # The driver has a cache of its own, which NVRTC uses.
        environment = os.environ | {"GROUPTILE_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        seconds = float(subprocess.check_output([sys.executable, "-c", FIRST_STEP], env=environment))
    print(f"the first step with a new activation, cold cache: {seconds:.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*LAYERS, "first_step"], default=[*LAYERS, "first_step"])
    parser.add_argument("--eager", action="store_true", help="leaves out the entries under torch.compile")
    arguments = parser.parse_args()
    require_gpu(parser)
    print(torch.cuda.get_device_name(), "torch", torch.__version__, flush=True)
    if "first_step" in arguments.only:
        first_step()
    for name, load in LAYERS.items():
        if name in arguments.only:
            compare(load, Problem(load), not arguments.eager)


if __name__ == "__main__":
    main()
