"""grouptile's entry in the race: the kernels that `expert_mlp` launches, through the public API."""

import grouptile as gt
from peers import Layer
from workloads import Contestant


def activation(layer: Layer) -> gt.Epilogue:
    return gt.swiglu if layer.load.gated else gt.srelu


def grouptile(layer: Layer, kernel: str, schedule: str | None = None) -> Contestant:
    """`fc1` also weights its rows by `prob`, which the peers leave out. `dact` includes the sum of its slots."""
    step = gt.Step(layer.ends, activation(layer), prob=layer.prob, schedule=schedule)
    return {
        "fc1": lambda: step.fc1(layer.x, layer.w1),
        "fc2": lambda: step.fc2(layer.h, layer.w2),
        "dact": lambda: step.dact(layer.dy, layer.w2, layer.c, ("dc", "dprob", "h")),
        "dx": lambda: step.dx(layer.c, layer.w1),
        "dw1": lambda: step.dw1(layer.c, layer.x),
        "dw2": lambda: step.dw2(layer.dy, layer.h),
    }[kernel]
