"""Low precision against grouptile's own bf16: block FP8 in training, and MXFP4 weights in small batches."""

import argparse

import torch
from torch import Tensor

import entry
import grouptile as gt
from peers import Layer
from problem import Problem
from small import ROWS, small
from workloads import NAMED, WORKLOADS, Contestant, race, require_gpu


def scaled_grouped_mm(layer: Layer, x: Tensor, w: Tensor) -> Contestant:
    """PyTorch's FP8 grouped GEMM, on quantised operands. On Hopper it has a scale for each row, and no epilogue."""
    a, b = gt.quantize(x, "fp8_row"), gt.quantize(w, "fp8_row")
    operands = a.values, b.values.mT, a.scales.squeeze(-1), b.scales.squeeze(-1)
    return lambda: torch._scaled_grouped_mm(*operands, offs=layer.ends, out_dtype=torch.bfloat16)


def whole_step(layer: Layer, precision: str | None) -> Contestant:
    """Forward and backward, with `prob`. Under `cache_weights`, the weights are quantised once."""
    x, w1, w2, prob = leaves = [each.detach().requires_grad_() for each in (layer.x, layer.w1, layer.w2, layer.prob)]

    def run() -> object:
        y = gt.expert_mlp(x, w1, w2, layer.ends, entry.activation(layer), prob=prob, precision=precision)
        return torch.autograd.grad(y, leaves, layer.dy)

    return run


def training(layer: Layer) -> str:
    step = gt.Step(layer.ends, entry.activation(layer), prob=layer.prob, precision="fp8_block")
    x, h = gt.quantize(layer.x, "fp8_1x128"), gt.quantize(layer.h, "fp8_1x128")
    entries = {kernel: entry.grouptile(layer, kernel) for kernel in ("fc1", "fc2")}
    entries |= {
        "fc1 fp8": lambda: step.fc1(x, layer.w1),
        "fc1 from bf16": lambda: step.fc1(layer.x, layer.w1),
        "fc2 fp8": lambda: step.fc2(h, layer.w2),
        "fc1 torch": scaled_grouped_mm(layer, layer.x, layer.w1),
        "fc2 torch": scaled_grouped_mm(layer, layer.h, layer.w2),
    }
    ms, line = race(entries), ""
    for kernel, weights in (("fc1", layer.w1), ("fc2", layer.w2)):
        ours, operations = ms[f"{kernel} fp8"], 2 * layer.load.rows * weights[0].numel()
        line += f"  {kernel} {operations / ours / 1e9:4.0f} TFLOP/s, {ms[kernel] / ours:.2f}x bf16, "
        line += f"{ms[f'{kernel} torch'] / ours:.2f}x PyTorch"
    steps = race({"bf16": whole_step(layer, None), "fp8": whole_step(layer, "fp8_block")})
    return f"{line}  fc1 from bf16 {ms['fc1'] / ms['fc1 from bf16']:.2f}x  step {steps['bf16'] / steps['fp8']:.2f}x"


def uncached(problem: Problem) -> float:
    """The speed of a step of `moe` that quantises its weights too, over bf16's."""

    def in_fp8(tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        y: Tensor = gt.moe(tokens, problem.w1, problem.w2, ids, weights, gt.swiglu, precision="fp8_block")
        return y

    ms = race({"bf16": problem.step(problem.ours), "fp8": problem.step(in_fp8)})
    return ms["bf16"] / ms["fp8"]


def stored(layer: Layer, format: str) -> float:
    """The speed of `fc1` on bf16 rows, with weights in `format` over bf16 ones."""
    act, w1 = entry.activation(layer), gt.quantize(layer.w1, format)
    step = gt.Step(layer.ends, act, prob=layer.prob)
    ms = race({"bf16": lambda: step.fc1(layer.x, layer.w1, False), format: lambda: step.fc1(layer.x, w1, False)}, 100)
    return ms["bf16"] / ms[format]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    require_gpu(parser)
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for load in WORKLOADS:
        with gt.cache_weights():
            print(f"{load.name:14}{training(Layer(load))}", flush=True)
    print(f"deepseek-v3 through moe, without cached weights: {uncached(Problem(NAMED['deepseek-v3'])):.2f}x")
    for load in WORKLOADS:
        few = "".join(f"  {rows} rows {stored(small(load, rows), 'mxfp4'):.2f}x" for rows in ROWS)
        print(f"{load.name:14}  MXFP4 weights:{few}  all rows {stored(Layer(load), 'mxfp4'):.2f}x", flush=True)


if __name__ == "__main__":
    main()
