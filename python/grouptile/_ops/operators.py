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
from .._runtime.layer import Options
from .epilogues import Epilogues

_VERSION = _native.VERSION
_SHARED = (
    "str act, str names, Tensor[] inputs, str pairs, bool? deterministic, str? schedule, str? precision=None, "
    "str? post=None, Tensor? seed=None"
)


def define(name: str, operands: str, eager: Callable[..., Any]) -> None:
    """Registers `eager(*operands, epilogues, options)`."""
    count = len(operands.split(","))

    def composite(*arguments: Any) -> list[Tensor]:
        if compat.is_func_active():  # a compiler breaks its graph at this type of error
            raise NotImplementedError(f"`grouptile.{name}` cannot be compiled inside a transform of `torch.func`")
        # The dispatcher leaves out the last ones if they have their defaults.
        shared: Any = (*arguments[count:], None, None, None)[:9]
        act, names, inputs, *options, post, seed = shared
        of_act = dict(zip(names.split(), inputs))
        of_post = {name.removeprefix("post."): of_act.pop(name) for name in names.split() if "." in name}
        epilogues = Epilogues(Bound(named(act.partition(" ")[2]), of_act), post and Bound(named(post), of_post), seed)
        # A stack of weights comes as a list of one.
        given = (each[0] if isinstance(each, list) and each[0].ndim == 3 else each for each in arguments[:count])
        return list(eager(*given, epilogues, Options(*options)))

    LIBRARY.define(f"{name}({operands}, {_SHARED}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, composite, "CompositeImplicitAutograd")


def listed(w: Tensor | list[Tensor]) -> list[Tensor]:
    return w if isinstance(w, list) else [w]


def shared(epilogues: Epilogues, x: Tensor, options: Options) -> tuple[Any, ...]:
    """The arguments that every operator ends with.

    Numbers become tensors, so that a new value is no new graph. The version keeps a compiler's cache from serving
    the trace of another release.
    """
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    (act, post, seed), inputs = epilogues, []
    values = act.inputs | ({} if post is None else {f"post.{name}": value for name, value in post.inputs.items()})
    for name, value in values.items():
        if not isinstance(value, Tensor):
            number = value if isinstance(value, (float, int)) else require_number(name, value)
            value = torch.ones((), dtype=dtype, device=x.device) * number
        inputs.append(value)
    post_key = None if post is None else post.epilogue._key
    return _VERSION + " " + act.epilogue._key, " ".join(values), inputs, *options, post_key, seed


def has_quantized(formats: Sequence[str | None], *operands: object) -> bool:
    """Whether a call's results, which have these `formats`, or its operands are more than an operator can hold."""
    return any(format is not None for format in formats) or any(
        isinstance(operand, (Quantized, Transposed)) for operand in operands
    )


def uncompiled(eager: Callable[..., Any]) -> Callable[..., Any]:
    """Breaks the graph: for a `Quantized`, or for `main_grad=True`, which sets attributes of the weights."""
    reason = "grouptile's `main_grad=True`, and `Quantized` arguments and results, cannot be compiled"
    return torch.compiler.disable(eager, reason=reason)  # type: ignore[no-any-return]
