"""What each of these costs: determinism, the epilogue alone, the portable back end, a first call, the host."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

import entry
import grouptile as gt
from peers import KERNELS, Layer
from workloads import WORKLOADS, Contestant, race, require_gpu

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


def first_call() -> None:
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm"):
            environment = os.environ | {"GROUPTILE_CACHE_DIR": cache}
            seconds = float(subprocess.check_output([sys.executable, "-c", FIRST_CALL], env=environment))
            print(f"from new text to the first result, {state} cache: {seconds:.3f} s")


def host_time() -> None:
    x, w = (torch.randn(shape, device="cuda").bfloat16() for shape in [(64, 64), (4, 128, 64)])
    offs, laps = gt.offsets([16] * 4, "cuda"), []
    for _ in range(20):
        gt.synchronize()
        began = time.perf_counter()
        for _ in range(200):
            gt.grouped_linear(x, w, offs, gt.swiglu)
        laps.append((time.perf_counter() - began) / 200)
    print(f"host time of a warm grouped_linear: {sorted(laps)[10] * 1e6:.1f} µs")


def main() -> None:
    measures = {measure.__name__: measure for measure in (determinism, apply, portable, first_call, host_time)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    chosen = parser.parse_args().only
    require_gpu(parser)
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for name in chosen:
        measures[name]()


if __name__ == "__main__":
    main()
