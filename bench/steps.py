"""A whole step at OLMoE's sizes with each activation, against SwiGLU if it is gated and else against squared ReLU."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

import grouptile as gt
from peers import Layer
from workloads import NAMED, Contestant, race, require_gpu

EXAMPLES = Path(__file__).parents[1] / "examples"

# With the axes of each input that is learned.
GATED: dict[str, dict[str, str]] = {name: {} for name in ("swiglu", "geglu", "reglu", "clamped_swiglu", "situglu")}
PLAIN: dict[str, dict[str, str]] = {
    **{name: {} for name in ("srelu", "softcap_srelu", "gelu", "gelu_tanh", "silu", "relu", "mish", "elu")},
    "starrelu": {"scale": "group", "shift": "group"},
    "xielu": {"p": "", "n": ""},
    "dyt": {"alpha": "", "gamma": "col", "beta": "col"},
    "snake": {"a": "group col"},
    "polyrelu": dict.fromkeys(["a0", "a1", "a2", "a3"], ""),
    "jumprelu": {"theta": "col"},
    "scaled_residual": {"residual": "row col", "alpha": "group", "beta": "group"},
    "statistics": {},
}


def step(layer: Layer, name: str, learned: dict[str, str]) -> Contestant:
    """Forward and backward, with `prob`, and every gradient."""

    def drawn(axes: str) -> Tensor:
        extents = {"group": layer.load.experts, "row": layer.load.rows, "col": layer.load.ffn}
        values = torch.rand([extents[axis] for axis in axes.split()], device="cuda") + 0.5
        return (values.bfloat16() if "row" in axes else values).requires_grad_()

    inputs = {input: drawn(axes) for input, axes in learned.items()}
    act = getattr(gt, name, None) or gt.Epilogue.load(EXAMPLES / f"{name}.gt")
    x, w1, w2, prob = (tensor.detach().requires_grad_() for tensor in (layer.x, layer.w1, layer.w2, layer.prob))

    def run() -> object:
        result = gt.expert_mlp(x, w1, w2, layer.ends, act(**inputs), prob=prob)
        outputs = [output for output in (result if isinstance(result, tuple) else [result]) if output.requires_grad]
        seeds = [layer.dy, *(layer.prob for _ in outputs[1:])]
        return torch.autograd.grad(outputs, [x, w1, w2, prob, *inputs.values()], seeds)

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    require_gpu(parser)
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for family, yardstick in ((GATED, "swiglu"), (PLAIN, "srelu")):
        layer = Layer(replace(NAMED["olmoe"], gated=family is GATED))
        steps = {name: step(layer, name, learned) for name, learned in family.items()}
        with ThreadPoolExecutor(4) as pool:  # to compile side by side
            list(pool.map(lambda run: run() is None, steps.values()))
        ms = race(steps)
        for name, time in ms.items():
            print(f"{name:16}{time:5.2f} ms  {ms[yardstick] / time:6.1%} of the rate of {yardstick}", flush=True)


if __name__ == "__main__":
    main()
