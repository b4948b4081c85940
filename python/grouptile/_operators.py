"""The public functions as operators, which is how `torch.compile` and `torch.export` see them.

Each is a composite: its kernel is the eager code, which a compiler traces down to `grouptile::launch`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._dispatch import LIBRARY
from ._epilogue import Bound, named
from ._launch import check_options, require_number

_VERSION = _native.VERSION
_SHARED = "str act, str names, Tensor[] inputs, str pairs, bool? deterministic, str? schedule"


def define(name: str, operands: str, eager: Callable[..., Any]) -> None:
    """Registers `eager(*operands, act, pairs, deterministic, schedule)`."""

    def composite(*arguments: Any) -> list[Tensor]:
        *given, act, names, inputs, pairs, deterministic, schedule = arguments
        bound = Bound(named(act.partition(" ")[2]), dict(zip(names.split(), inputs)))
        return list(eager(*given, bound, pairs, deterministic, schedule))

    LIBRARY.define(f"{name}({operands}, {_SHARED}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, composite, "CompositeImplicitAutograd")


def shared(act: Bound, x: Tensor, pairs: str, deterministic: bool | None, schedule: str | None) -> tuple[Any, ...]:
    """The arguments that every operator ends with.

    Numbers become tensors, so that a new value is no new graph. The version keeps a compiler's cache from serving
    the trace of another release.
    """
    check_options(pairs, deterministic, schedule)
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    inputs = []
    for name, value in act.inputs.items():
        if not isinstance(value, Tensor):
            number = value if isinstance(value, (float, int)) else require_number(name, value)
            value = torch.ones((), dtype=dtype, device=x.device) * number
        inputs.append(value)
    return _VERSION + " " + act.epilogue._key, " ".join(act.inputs), inputs, pairs, deterministic, schedule


def uncompiled(eager: Callable[..., Any]) -> Callable[..., Any]:
    """Breaks the graph for `main_grad=True`, whose effects on attributes of the weights no graph can hold."""
    return torch.compiler.disable(eager, reason="grouptile's `main_grad=True` cannot be compiled")  # type: ignore[no-any-return]
