"""The public functions as operators, which is how `torch.compile` and `torch.export` see them.

Each is a composite: its kernel is the eager code, which a compiler traces down to `grouptile::launch`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._core.tensors import require_number
from .._epilogue import Bound, named
from .._quantized import Quantized, Transposed
from .._runtime.launch import LIBRARY
from .._runtime.layer import Options

_VERSION = _native.VERSION
_SHARED = "str act, str names, Tensor[] inputs, str pairs, bool? deterministic, str? schedule, str? precision=None"


def define(name: str, operands: str, eager: Callable[..., Any]) -> None:
    """Registers `eager(*operands, act, options)`."""
    count = len(operands.split(","))

    def composite(*arguments: Any) -> list[Tensor]:
        act, names, inputs, *options = arguments[count:]  # the dispatcher leaves out a last one that has its default
        bound = Bound(named(act.partition(" ")[2]), dict(zip(names.split(), inputs)))
        # A stack of weights comes as a list of one.
        given = (each[0] if isinstance(each, list) and each[0].ndim == 3 else each for each in arguments[:count])
        return list(eager(*given, bound, Options(*options)))

    LIBRARY.define(f"{name}({operands}, {_SHARED}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, composite, "CompositeImplicitAutograd")


def listed(w: Tensor | list[Tensor]) -> list[Tensor]:
    return w if isinstance(w, list) else [w]


def shared(act: Bound, x: Tensor, options: Options) -> tuple[Any, ...]:
    """The arguments that every operator ends with.

    Numbers become tensors, so that a new value is no new graph. The version keeps a compiler's cache from serving
    the trace of another release.
    """
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    inputs = []
    for name, value in act.inputs.items():
        if not isinstance(value, Tensor):
            number = value if isinstance(value, (float, int)) else require_number(name, value)
            value = torch.ones((), dtype=dtype, device=x.device) * number
        inputs.append(value)
    return _VERSION + " " + act.epilogue._key, " ".join(act.inputs), inputs, *options


def has_quantized(formats: Sequence[str | None], *operands: object) -> bool:
    """Whether a call's results, which have these `formats`, or its operands are more than an operator can hold."""
    return any(format is not None for format in formats) or any(
        isinstance(operand, (Quantized, Transposed)) for operand in operands
    )


def uncompiled(eager: Callable[..., Any]) -> Callable[..., Any]:
    """Breaks the graph: for a `Quantized`, or for `main_grad=True`, which sets attributes of the weights."""
    reason = "grouptile's `main_grad=True`, and `Quantized` arguments and results, cannot be compiled"
    return torch.compiler.disable(eager, reason=reason)  # type: ignore[no-any-return]
