"""Every built-in and example activation, beside its formula in PyTorch."""

from functools import partial
from pathlib import Path

import torch
from oracle import Formula
from torch.nn import functional as F

import grouptile as gt

EXAMPLES = Path(__file__).parents[2] / "examples"
TWO_EPILOGUES = Path(__file__).parent / "stored" / "polynorm-0.1.0.gt"
POSITIVE = (0.5, 2)


def example(name):
    return gt.Epilogue.load(EXAMPLES / f"{name}.gt")


def plain(function):
    return lambda acc, bias=0, prob=1: prob * function(acc + bias)


def gated(function):
    return plain(lambda pair: function(pair[0]) * pair[1])


def branch(x, above, below):
    """`where(x > 0, ...)` in which the side not taken sees 0, so that it cannot make the gradient NaN."""
    return torch.where(x > 0, above(torch.where(x > 0, x, 0)), below(torch.where(x > 0, 0, x)))


def clamped_swiglu(acc, bias=0, prob=1, alpha=1.702, limit=7):
    gate, up = acc + bias
    capped = gate.clamp(max=limit)
    return prob * capped * torch.sigmoid(alpha * capped) * (up.clamp(-limit, limit) + 1)


def situglu(acc):
    gate, up = acc
    return 4 * torch.tanh(gate / 4) * torch.sigmoid(gate) * 25 * torch.tanh(up / 25)


def xielu(x, p, n):
    return branch(x, lambda x: F.softplus(p) * x**2, lambda x: (0.5 + F.softplus(n)) * (x.expm1() - x)) + x / 2


def jumprelu(x, theta, width):
    slope = torch.where((x - theta).abs() < width / 2, -theta / width, 0).detach()
    return torch.where(x > theta, x, 0) + slope * (theta - theta.detach())


def polyrelu(x, a0, a1, a2, a3):
    r = x.relu()
    return a0 + a1 * r + a2 * r**2 + a3 * r**3


def scaled_residual(x, residual, alpha, beta):
    return alpha * x + beta * residual


def statistics(x):
    h = F.silu(x)
    return h, h.abs(), h.abs()


def polynorm_moments(x):
    return x, *(x**power / x.shape[1] for power in (2, 4, 6))


def polynorm(x, m1, m2, m3, a1, a2, a3, b, eps=1e-6):
    return a1 * x / (m1 + eps).sqrt() + a2 * x**2 / (m2 + eps).sqrt() + a3 * x**3 / (m3 + eps).sqrt() + b


ACTIVATIONS = {
    "swiglu": Formula(gt.swiglu, gated(F.silu)),
    "geglu": Formula(gt.geglu, gated(F.gelu)),
    "reglu": Formula(gt.reglu, gated(F.relu)),
    "clamped_swiglu": Formula(gt.clamped_swiglu, clamped_swiglu, {"alpha": POSITIVE, "limit": (2, 2)}),
    "srelu": Formula(gt.srelu, plain(lambda x: x.relu() ** 2)),
    "gelu": Formula(gt.gelu, plain(F.gelu)),
    "gelu_tanh": Formula(gt.gelu_tanh, plain(partial(F.gelu, approximate="tanh"))),
    "silu": Formula(gt.silu, plain(F.silu)),
    "relu": Formula(gt.relu, plain(F.relu)),
    "situglu": Formula(example("situglu"), situglu),
    "softcap_srelu": Formula(
        example("softcap_srelu"), lambda x, cap=8: (cap * torch.tanh(x.relu() / cap)) ** 2, {"cap": (3, 3)}
    ),
    "mish": Formula(example("mish"), lambda x: x * torch.tanh(F.softplus(x))),
    "elu": Formula(
        example("elu"), lambda x, alpha=1: branch(x, lambda x: x, lambda x: alpha * x.expm1()), {"alpha": POSITIVE}
    ),
    "starrelu": Formula(example("starrelu"), lambda x, scale, shift: scale * x.relu() ** 2 + shift),
    "xielu": Formula(example("xielu"), xielu),
    "dyt": Formula(
        example("dyt"), lambda x, alpha, gamma, beta: gamma * torch.tanh(alpha * x) + beta, {"alpha": POSITIVE}
    ),
    "snake": Formula(example("snake"), lambda x, a: x + torch.sin(a * x) ** 2 / a, {"a": POSITIVE}),
    "polyrelu": Formula(example("polyrelu"), polyrelu, dict.fromkeys(["a1", "a2", "a3"], POSITIVE)),
    "jumprelu": Formula(example("jumprelu"), jumprelu, {"theta": (0.5, 1), "width": (1, 1)}),
    "scaled_residual": Formula(example("scaled_residual"), scaled_residual),
    "statistics": Formula(example("statistics"), statistics),
    "polynorm_moments": Formula(gt.Epilogue.load(TWO_EPILOGUES, "polynorm_moments"), polynorm_moments),
    "polynorm_of_moments": Formula(
        gt.Epilogue.load(TWO_EPILOGUES, "polynorm"),
        polynorm,
        dict.fromkeys(["m1", "m2", "m3", "a1", "a2", "a3", "eps"], POSITIVE),
        degree=3,
    ),
}
SWIGLU, SRELU, STATISTICS = ACTIVATIONS["swiglu"], ACTIVATIONS["srelu"], ACTIVATIONS["statistics"]

# A GEMM with no activation.
PLAIN = Formula(gt.Epilogue("epilogue plain(acc[row, col]) { out y[row, col] = acc }"), lambda x: x, exact=True)
