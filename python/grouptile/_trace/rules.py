"""What each of PyTorch's operators is in the language.

A formula's names are the operator's arguments, with `x` for the first. An entry that depends on a setting is a function
of the arguments, which gives the formula, or `None` to refuse. In-place operators share the entries of the others.
"""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional as F

Rule: TypeAlias = str | Callable[[SimpleNamespace], str | None]

_TRUNCATED = "sign({0}) * floor(abs({0}))"
_CASTS = {
    torch.float64: "x",
    torch.float32: "x",
    torch.bfloat16: "to_bf16(x)",
    torch.float16: "to_f16(x)",
    torch.float8_e4m3fn: "to_e4m3(x)",
    torch.float8_e5m2: "to_e5m2(x)",
    torch.bool: "x != 0",
    **dict.fromkeys((torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64), _TRUNCATED.format("x")),
}
_QUOTIENTS = {None: "x / other", "floor": "floor(x / other)", "trunc": _TRUNCATED.format("x / other")}


def _are(*pairs: tuple[object, float]) -> bool:
    """Whether arguments are these constants. One that is an input could be anything."""
    return all(isinstance(given, (int, float)) and given == number for given, number in pairs)


def _softplus(a: SimpleNamespace) -> str:
    is_usual = _are((a.beta, 1), (a.threshold, 20))
    return "softplus(x)" if is_usual else "where(beta * x > threshold, x, log1p(exp(beta * x)) / beta)"


def _logical(formula: str) -> Rule:
    return lambda a: formula if a.x.dtype == torch.bool else None


_SAME_NAME = "abs sign floor ceil exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos atan tanh erf sigmoid relu silu"
_SAME_VALUES = "alias clone expand _unsafe_view squeeze unsqueeze"

ELEMENTWISE: dict[str, Rule] = {
    **{name: f"{name}(x)" for name in _SAME_NAME.split()},
    **dict.fromkeys(_SAME_VALUES.split(), "x"),
    "view": lambda a: None if hasattr(a, "dtype") else "x",
    "detach": "detach(x)",
    "_to_copy": lambda a: "x" if a.dtype in (None, a.x.dtype) else _CASTS.get(a.dtype),
    # Arithmetic
    "add": "x + alpha * other",
    "sub": "x - alpha * other",
    "rsub": "other - alpha * x",
    "mul": "x * other",
    "div": lambda a: _QUOTIENTS[getattr(a, "rounding_mode", None)],
    "floor_divide": _QUOTIENTS["floor"],
    "neg": "-x",
    "reciprocal": "1 / x",
    "pow": "x ** exponent",
    "round": lambda a: None if hasattr(a, "decimals") else "round(x)",
    "trunc": _TRUNCATED.format("x"),
    "sgn": "sign(x)",
    "tan": "sin(x) / cos(x)",
    "sinh": "(expm1(x) - expm1(-x)) / 2",
    "cosh": "(exp(x) + exp(-x)) / 2",
    "log10": "log(x) / log(10)",
    # Tests and selection
    "lt": "x < other",
    "le": "x <= other",
    "gt": "x > other",
    "ge": "x >= other",
    "eq": "x == other",
    "ne": "x != other",
    "isnan": "x != x",
    "logical_and": "x and other",
    "logical_or": "x or other",
    "logical_not": "not x",
    "bitwise_and": _logical("x and other"),
    "bitwise_or": _logical("x or other"),
    "bitwise_xor": _logical("x != other"),
    "bitwise_not": _logical("not x"),
    "where": "where(x, self, other)",
    "masked_fill": "where(mask, value, x)",
    "minimum": "min(x, other)",
    "maximum": "max(x, other)",
    "clamp": lambda a: f"clamp(x, {'-inf' if a.min is None else 'min'}, {'inf' if a.max is None else 'max'})",
    "clamp_min": "clamp(x, min, inf)",
    "clamp_max": "clamp(x, -inf, max)",
    # Activations that the language has
    "gelu": lambda a: "gelu_tanh(x)" if a.approximate == "tanh" else "gelu(x)",
    "softplus": _softplus,
    "leaky_relu": "leaky_relu(x, negative_slope)",
    "_prelu_kernel": "leaky_relu(x, weight)",
    "elu": lambda a: "scale * elu(x, alpha)" if _are((a.input_scale, 1)) else None,
    # Activations whose decompositions have another gradient at a kink, or lose digits
    "celu": "where(x <= 0, alpha * expm1(x / alpha), x)",
    "hardtanh": "where(x <= min_val, min_val, where(x >= max_val, max_val, x))",
    "hardsigmoid": "where(x <= -3, 0, where(x >= 3, 1, (x + 3) / 6))",
    "hardswish": "where(x <= -3, 0, where(x >= 3, x, x * (x + 3) / 6))",
    # Constants
    **dict.fromkeys(("zeros_like", "new_zeros", "zero", "empty_like"), "0"),
    **dict.fromkeys(("ones_like", "new_ones"), "1"),
    **dict.fromkeys(("full_like", "new_full"), "fill_value"),
    "fill": "value",
    "copy": lambda a: "src" if a.src.dtype == a.x.dtype else None,
    "scalar_tensor": "x",
}

RANDOM: dict[str, Rule] = {
    "rand_like": "uniform()",
    "uniform": lambda a: "uniform()" if _are((a.low, 0), (a.to, 1)) else "low + (to - low) * uniform()",
    "bernoulli": lambda a: "uniform() < p" if hasattr(a, "p") else "uniform() < x",
}


def _variance(a: SimpleNamespace) -> str:
    squares = "(x - row_mean(x)) ** 2"
    if _are((a.correction, 0)):
        return f"row_mean({squares})"
    return f"row_sum({squares}) / (cols - {1 if a.correction is None else 'correction'})"


def _root(formula: str, power: str = "sqrt({})") -> str:
    """PyTorch gives a norm or a deviation of 0 the gradient 0."""
    return f"where({formula} == 0, 0, {power.format(formula)})"


def _norm(a: SimpleNamespace) -> str | None:
    if not isinstance(a.ord, (int, float)) or a.ord < 1:
        return None
    special = {1: "row_sum(abs(x))", 2: _root("row_sum(x ** 2)"), torch.inf: "row_max(abs(x))"}
    return special.get(a.ord, _root("row_sum(abs(x) ** ord)", "{} ** (1 / ord)"))


_SHIFTED = "(x - detach(row_max(x)))"

ALONG_ROW: dict[str, Rule] = {
    "sum": "row_sum(x)",
    "mean": "row_mean(x)",
    "amax": "row_max(x)",
    "amin": "-row_max(-x)",
    "var": _variance,
    "std": lambda a: _root(_variance(a)),
    "linalg_vector_norm": _norm,
    "_softmax": f"exp({_SHIFTED}) / row_sum(exp({_SHIFTED}))",
    "_log_softmax": f"{_SHIFTED} - log(row_sum(exp({_SHIFTED})))",
}

# PyTorch's decompositions of these have the operator's own gradient, and read no size.
_DECOMPOSED = "addcdiv addcmul frac glu hardshrink lerp log_sigmoid_forward logsumexp mish softshrink threshold"
DECOMPOSED = frozenset(_DECOMPOSED.split())


def _require_last_dimension(normalized_shape: Any) -> None:
    if len(normalized_shape) != 1:
        raise ValueError("`normalized_shape` must be the columns alone")


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: Any = None) -> Tensor:
    _require_last_dimension(normalized_shape)
    eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps
    y: Tensor = input * torch.rsqrt(input.square().mean(-1, keepdim=True) + eps)
    return y if weight is None else y * weight


def _layer_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, bias: Tensor | None = None, eps: Any = 1e-5
) -> Tensor:
    y = _rms_norm(input - input.mean(-1, keepdim=True), normalized_shape, weight, eps)
    return y if bias is None else y + bias


def _dropout(input: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if isinstance(p, (int, float)) and not 0 <= p <= 1:
        raise ValueError(f"`p` is {p}; expected a probability")
    if not training or _are((p, 0)):
        return input
    p = p if isinstance(p, Tensor) else input.new_full((), p)
    y = torch.where(torch.rand_like(input) < p, 0, input / (1 - p))
    return input.copy_(y) if inplace else y


def _rrelu(
    input: Tensor, lower: Any = 1 / 8, upper: Any = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    slope = torch.empty_like(input).uniform_(lower, upper) if training else (lower + upper) / 2
    y = torch.where(input > 0, input, slope * input)
    return input.copy_(y) if inplace else y


# These stand in for whole functions, whose own code would compare the columns with a size, or branch on a number.
FUNCTIONS: dict[object, Callable[..., Any]] = {
    F.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
    F.layer_norm: _layer_norm,
    F.dropout: _dropout,
    F.rrelu: _rrelu,
    "__rtruediv__": lambda x, other: torch.div(other, x),  # PyTorch's multiplies by a reciprocal
}
