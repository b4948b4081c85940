"""A step of OLMoE's layer with a traced function, row statistics or dropout, against SwiGLU and `torch.compile`."""

import argparse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import grouptile as gt
from overheads import microseconds
from problem import Problem, saved_mib
from workloads import NAMED, Contestant, race, require_gpu

EXAMPLES = Path(__file__).parents[1] / "examples"


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def dropout(gate: Tensor, up: Tensor) -> Tensor:
    return F.dropout(F.silu(gate) * up, 0.1)


def polynorm(gate: Tensor, up: Tensor, *, a1: Tensor, a2: Tensor, a3: Tensor, b: Tensor) -> Tensor:
    first, second, third = (F.rms_norm(gate**power, gate.shape[-1:], eps=1e-6) for power in (1, 2, 3))
    return (a1 * first + a2 * second + a3 * third + b) * up


def with_grouped_mm(
    problem: Problem, function: Callable[..., Tensor], inputs: dict[str, Tensor]
) -> Callable[[], Tensor]:
    """The whole layer as one compiled graph."""

    @torch.compile(fullgraph=True, dynamic=False)
    def layer(tokens: Tensor, ids: Tensor, weights: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
        experts, choices = ids.flatten().sort(stable=True)
        offs = torch.searchsorted(experts, torch.arange(len(w1), device=ids.device), right=True, out_int32=True)
        gate, up = torch._grouped_mm(tokens[choices // ids.shape[1]], w1.mT, offs).float().chunk(2, -1)
        h = function(gate, up, **inputs) * weights.flatten()[choices, None]
        rows = torch.empty_like(choices).scatter(0, choices, torch.arange(len(choices), device=ids.device))
        y: Tensor = torch._grouped_mm(h.to(tokens.dtype), w2.mT, offs)[rows.view(ids.shape)].sum(1)
        return y

    return lambda: layer(problem.tokens, problem.ids, problem.weights, problem.w1, problem.w2)


def host_microseconds() -> dict[str, float]:
    """A warm call on the host, with each form of SwiGLU. The forms take turns, and the least time of each counts."""
    x, w = (torch.randn(shape, device="cuda").bfloat16() for shape in [(64, 64), (4, 128, 64)])
    call = partial(gt.grouped_linear, x, w, gt.offsets([16] * 4, "cuda"))
    acts: dict[str, Any] = {"gt.swiglu": gt.swiglu, "gt.trace(function)": gt.trace(swiglu), "a function": swiglu}
    acts["a function that must run"] = partial(swiglu)
    laps = [{name: microseconds(partial(call, act), 200, wait=False) for name, act in acts.items()} for _ in range(5)]
    return {name: min(lap[name] for lap in laps) for name in acts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alone", action="store_true", help="leaves out torch.compile, which takes a minute")
    arguments = parser.parse_args()
    require_gpu(parser)
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    problem = Problem(NAMED["olmoe"])
    learned = {name: torch.tensor(0.3, device="cuda", requires_grad=True) for name in ("a1", "a2", "a3", "b")}

    def ours(act: gt.Epilogue | gt.Bound | Callable[..., Tensor]) -> Callable[[], Tensor]:
        return lambda: gt.moe(problem.tokens, problem.w1, problem.w2, problem.ids, problem.weights, act)

    def step(name: str) -> Contestant:
        leaves = [problem.tokens, problem.weights, problem.w1, problem.w2]
        leaves += learned.values() if "polynorm" in name else []
        return lambda: problem.backward(forwards[name](), leaves)

    forwards = {
        "swiglu": ours(gt.swiglu),
        "swiglu, traced": ours(swiglu),
        "dropout": ours(gt.Epilogue.load(EXAMPLES / "dropout.gt")),
        "polynorm": ours(gt.Epilogue.load(EXAMPLES / "polynorm.gt")(**learned)),
    }
    with ThreadPoolExecutor(8) as pool:  # to compile side by side
        list(pool.map(lambda name: step(name)() is None, forwards))
    peers: list[tuple[Any, dict[str, Tensor]]] = [(swiglu, {}), (dropout, {}), (polynorm, learned)]
    for function, inputs in [] if arguments.alone else peers:
        forwards[f"{function.__name__}, torch.compile"] = with_grouped_mm(problem, function, inputs)
    ms = race({name: step(name) for name in forwards}, total_ms=3000)
    saved = {name: saved_mib(forward) for name, forward in forwards.items()}
    for name, time in ms.items():
        shares = f"{time / ms['swiglu']:.3f}x SwiGLU's time, {saved[name] / saved['swiglu']:.3f}x its saved bytes"
        print(f"{name:26}{time:6.2f} ms {saved[name]:6.0f} MiB  {shares}")
    host = host_microseconds()
    for name, time in host.items():
        print(f"host time of a warm grouped_linear with {name}: {time:.1f} µs ({time - host['gt.swiglu']:+.1f})")


if __name__ == "__main__":
    main()
