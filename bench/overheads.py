"""What each of these costs: determinism, the epilogue alone, the portable back end, a first call, the host."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch
from torch import Tensor

import entry
import grouptile as gt
import measures
from peers import KERNELS, Layer
from problem import Problem, decoding
from workloads import NAMED, WORKLOADS, Contestant, race

FIRST_CALL = """
import time, torch, grouptile as gt
x, w = (torch.randn(shape, device="cuda").bfloat16() for shape in [(512, 256), (4, 512, 256)])
offs = gt.offsets([128] * 4, "cuda")
torch.cuda.synchronize()
began = time.perf_counter()
act = gt.Epilogue("epilogue mine(acc[row, 2*col]) { let gate, up = acc; out h[row, col] = silu(gate) * up }")
gt.grouped_linear(x, w, offs, act)
gt.synchronize()
print(time.perf_counter() - began)
"""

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


def whole_step(layer: Layer, deterministic: bool) -> Contestant:
    """Forward and backward, with `prob` and both biases, and every gradient."""
    bias1, bias2 = (torch.randn_like(w[:, :, 0]).contiguous() for w in (layer.w1, layer.w2))
    leaves = [tensor.detach().requires_grad_() for tensor in (layer.x, layer.w1, layer.w2, layer.prob, bias1, bias2)]
    x, w1, w2, prob, bias1, bias2 = leaves
    act = entry.activation(layer)

    def step() -> object:
        y = gt.expert_mlp(x, w1, w2, layer.ends, act, prob=prob, bias1=bias1, bias2=bias2, deterministic=deterministic)
        return torch.autograd.grad(y, leaves, layer.dy)

    return step


def determinism() -> None:
    for load in WORKLOADS:
        layer = Layer(load)
        steps = {"slots": whole_step(layer, True), "atomic": whole_step(layer, False)}
        with gt.record() as launches:
            steps["slots"]()
        workspace = sum(launch.workspace for launch in launches if launch.kind == "rows") / layer.c.nbytes
        ms = race(steps)
        cost = ms["slots"] / ms["atomic"] - 1
        print(
            f"{load.name:14}a step takes {ms['slots']:.2f} ms; slots cost {cost:+.1%}; workspace {workspace:.1%} of dc"
        )


def apply() -> None:
    def bandwidth(layer: Layer) -> str:
        act, copy = entry.activation(layer), torch.empty_like(layer.c)
        forward, backward = act(prob=layer.prob), act.grad()(acc=layer.c, prob=layer.prob)
        entries: dict[str, Contestant] = {
            "copy": lambda: copy.copy_(layer.c),
            "forward": lambda: gt.apply(forward, layer.c, layer.ends),
            "backward": lambda: gt.apply(backward, layer.h, layer.ends),
        }
        wide, narrow = layer.c.nbytes, layer.h.nbytes
        moved = {"copy": 2 * wide, "forward": wide + narrow, "backward": 2 * wide + narrow}
        rates = {name: moved[name] / ms / 1e9 for name, ms in race(entries, 300).items()}
        shares = (f"{name} {rates[name] / rates['copy']:.0%}" for name in ("forward", "backward"))
        return f"of a copy's {rates['copy']:.2f} TB/s: {', '.join(shares)} (with dprob and dbias)"

    for load in WORKLOADS:
        print(f"{load.name:14}apply, {bandwidth(Layer(load))}")


def portable() -> None:
    shares = []
    for load in WORKLOADS:
        layer, line = Layer(load), f"{load.name:14}portable over hopper:"
        for kernel in KERNELS:
            ms = race({name: entry.grouptile(layer, kernel, f"backend {name}") for name in ("hopper", "portable")}, 200)
            shares.append(ms["hopper"] / ms["portable"])
            line += f" {kernel} {shares[-1]:.3f}"
        print(line, flush=True)
    print(f"the geometric mean of {len(shares)} cells is {statistics.geometric_mean(shares):.3f}")


def seconds(program: str, cache: str) -> float:
    """What a program prints in a new process. The driver's own cache, which NVRTC uses, is off."""
    environment = os.environ | {"GROUPTILE_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
    return float(subprocess.check_output([sys.executable, "-c", program], env=environment))


def first_call() -> None:
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm"):
            print(f"from new text to the first result, {state} cache: {seconds(FIRST_CALL, cache):.3f} s", flush=True)


def first_step() -> None:
    with tempfile.TemporaryDirectory() as cache:
        print(f"the first step with a new activation, cold cache: {seconds(FIRST_STEP, cache):.2f} s", flush=True)


def microseconds(call: Contestant, calls: int, *, wait: bool, runs: int = 21) -> float:
    """The median time of a call, in runs of `calls` that start on an idle GPU. With `wait`, its work counts too."""
    times = []
    for _ in range(runs):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            call()
        if wait:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - began) / calls)
    return 1e6 * statistics.median(times)


class Allocating(torch.autograd.Function):
    """The least that a layer in Python costs: it allocates its output and its gradients, and launches nothing."""

    @staticmethod
    def forward(ctx: Any, *leaves: Tensor) -> Tensor:
        ctx.leaves = leaves
        return torch.empty_like(leaves[0])

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.leaves))


def host_time() -> None:
    x, w = (torch.randn(shape, device="cuda").bfloat16() for shape in [(64, 64), (4, 128, 64)])
    offs = gt.offsets([16] * 4, "cuda")
    linear = microseconds(lambda: gt.grouped_linear(x, w, offs, gt.swiglu), 200, wait=False)
    print(f"host time of a warm grouped_linear: {linear:.1f} µs", flush=True)
    problem = Problem(NAMED["qwen3-30b"])
    step = microseconds(problem.step(problem.ours), 10, wait=False)  # so few that the queue of launches never fills
    with torch.autograd.set_multithreading_enabled(False):
        alone = microseconds(problem.step(problem.ours), 10, wait=False)
    leaves = problem.tokens, problem.weights, problem.w1, problem.w2
    allocate: Any = Allocating.apply
    least = microseconds(problem.step(lambda *_: allocate(*leaves)), 10, wait=False)
    print(
        f"host time of a forward and backward pass of moe: {step:.0f} µs, or {alone:.0f} µs without autograd's thread;"
        f" a function that only allocates takes {least:.0f} µs",
        flush=True,
    )


def one_token() -> None:
    problem = Problem(decoding(1))
    batches = itertools.cycle(problem.batches())

    def forward() -> object:
        return problem.ours(*next(batches))

    with torch.no_grad():
        queued, alone = microseconds(forward, 200, wait=True), microseconds(forward, 1, wait=True, runs=501)
        host = microseconds(forward, 20, wait=False)
    print(
        f"an eager forward pass of one token through Qwen3-30B's layer: {queued:.1f} µs back to back,"
        f" {alone:.1f} µs with a wait after each, {host:.1f} µs of host time",
        flush=True,
    )


if __name__ == "__main__":
    measures.run(__doc__, determinism, apply, portable, first_call, first_step, host_time, one_token)
