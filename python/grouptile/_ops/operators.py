"""The public functions as operators, which is how `torch.compile` and `torch.export` see them.

Each is a composite: its kernel is the eager code, which a compiler traces down to `grouptile::launch`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._core import compat
from .._core.tensors import require_number
from .._epilogue import Bound, named
from .._quantized import Quantized, Transposed
from .._runtime.launch import LIBRARY
from .._runtime.layer import Arguments, Options
from .epilogues import Epilogues

_VERSION = _native.VERSION
_SHARED = (
    "str act, str names, Tensor[] inputs, str pairs, bool? deterministic, str? schedule, str? precision=None, "
    "str? post=None, Tensor? seed=None"
)


def define(name: str, operands: str, eager: Callable[..., Any]) -> None:
    """Registers `eager(rows, weights, *others, epilogues, options)`. Any operands that are lists are the weights."""
    declared = [operand.split() for operand in operands.split(",")]

    def composite(*arguments: Any) -> list[Tensor]:
        if compat.is_func_active():  # a compiler breaks its graph at this type of error
            raise NotImplementedError(f"`grouptile.{name}` cannot be compiled inside a transform of `torch.func`")
        # The dispatcher leaves out the last ones if they have their defaults.
        shared: Any = (*arguments[len(declared) :], None, None, None)[:9]
        act, names, inputs, *options, post, seed = shared
        weights = {label: each for (kind, label), each in zip(declared, arguments) if kind == "Tensor[]"}
        rows, *others = (each for (kind, _), each in zip(declared, arguments) if kind != "Tensor[]")
        scopes: dict[str, dict[str, Any]] = {"": {}, "post": {}}
        for label, tensor in zip(names.split(), inputs):
            scope, _, own = label.rpartition(".")
            if scope in scopes:
                scopes[scope][own] = tensor
            else:
                weights.setdefault(label, []).append(tensor)
        # What is not a list of matrices comes as a list of one.
        weights = {label: each if each[0].ndim == 2 else each[0] for label, each in weights.items()}
        bound = Bound(named(act.partition(" ")[2]), scopes[""]), post and Bound(named(post), scopes["post"])
        leading = (rows, weights) if weights else (rows,)
        return list(eager(*leading, *others, Epilogues(*bound, seed), Options(*options)))

    LIBRARY.define(f"{name}({operands}, {_SHARED}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, composite, "CompositeImplicitAutograd")


def operands(
    x: Tensor, weights: Arguments, others: Sequence[object], epilogues: Epilogues, options: Options
) -> tuple[Any, ...]:
    """An operator's arguments. The further parts of the weights go among the epilogues' inputs.

    Numbers become tensors, so that a new value is no new graph. The version keeps a compiler's cache from serving
    the trace of another release.
    """
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    (act, post, seed), names, inputs = epilogues, [], []
    values = act.inputs | ({} if post is None else {f"post.{name}": value for name, value in post.inputs.items()})
    for name, value in (values | {name: part for name, part in weights.items() if "." in name}).items():
        if not isinstance(value, Tensor) and not (name in weights and isinstance(value, list)):
            number = value if isinstance(value, (float, int)) else require_number(name, value)
            value = torch.ones((), dtype=dtype, device=x.device) * number
        names += [name] * len(_listed(value))
        inputs += _listed(value)
    own = [_listed(w) for name, w in weights.items() if "." not in name]
    keys = _VERSION + " " + act.epilogue._key, None if post is None else post.epilogue._key
    return x, *own, *others, keys[0], " ".join(names), inputs, *options, keys[1], seed


def _listed(w: Tensor | list[Tensor]) -> list[Tensor]:
    return w if isinstance(w, list) else [w]


def has_quantized(formats: Sequence[str | None], *operands: object) -> bool:
    """Whether a call's results, which have these `formats`, or its operands are more than an operator can hold."""
    return any(format is not None for format in formats) or any(
        isinstance(operand, (Quantized, Transposed)) for operand in operands
    )


def uncompiled(eager: Callable[..., Any]) -> Callable[..., Any]:
    """Breaks the graph: for a `Quantized`, or for `main_grad=True`, which sets attributes of the weights."""
    reason = "grouptile's `main_grad=True`, and `Quantized` arguments and results, cannot be compiled"
    return torch.compiler.disable(eager, reason=reason)  # type: ignore[no-any-return]
