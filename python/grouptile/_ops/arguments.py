"""Checks the arguments that several functions take, and gives them the names that a layer's programs use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._core import compat
from .._core.tensors import ORDINARY, require_memory, require_tensor, resolved, tensors_of
from .._quantized import Quantized
from .._runtime.layer import TORCH, WEIGHTS, Arguments


def operand(name: str, x: object) -> Tensor | Quantized:
    if not isinstance(x, (Tensor, Quantized)):
        raise TypeError(f"`{name}` is a {type(x).__name__}; expected a tensor or a gt.Quantized")
    return x


def optional(**tensors: Tensor | None) -> Arguments:
    """Those of `tensors` that are given."""
    return {name: require_tensor(name, given) for name, given in tensors.items() if given is not None}


def is_dense(offs: object) -> bool:
    """Whether `offs` is left out. Call it before the weights are checked, as it decides their shape."""
    if offs is not None:
        require_tensor("offs", offs)
    return offs is None


def offsets_beside(offs: Tensor, rows: Tensor | Quantized) -> Tensor:
    """Offsets on the device of the `rows` that they divide. Those that come from the CPU are checked on the way."""
    first = tensors_of(rows)[0]
    if not (require_tensor("offs", offs).is_cpu and first.is_cuda and first.ndim):
        return offs
    require_memory("offs", offs)
    if type(offs) in ORDINARY and not compat.is_func_active():  # a transform's tensors have no memory of their own
        _native.check_offsets(TORCH, {"offs": offs}, offs.device, len(first))
    return resolved(offs).to(first.device)


def main_grad_owners(main_grad: object, arguments: Arguments) -> dict[str, Sequence[Tensor]] | None:
    """The parameters behind each weight, before autocast replaces them."""
    if not isinstance(main_grad, bool):
        raise TypeError(f"`main_grad` is a {type(main_grad).__name__}; expected True or False")
    return {name: tensors_of(arguments[name]) for name in WEIGHTS if name in arguments} if main_grad else None


def rows_dtype(rows: Tensor | Quantized) -> torch.dtype:
    """The type that a GEMM's rows count as, after any autocast."""
    if isinstance(rows, Quantized):
        return torch.bfloat16
    kind = "cuda" if rows.is_cuda else "cpu"
    is_cast = not rows.is_meta and rows.dtype != torch.float64 and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else rows.dtype


def autocast(arguments: Arguments, precision: str | None) -> Arguments:
    """Casts the operands as autocast would for a matmul. Weights that will be quantised stay as they are."""
    if not compat.is_any_autocast_enabled():
        return arguments
    first = tensors_of(next(iter(arguments.values())))[0]
    kind = "cuda" if first.is_cuda else "cpu"
    if first.is_meta or not torch.is_autocast_enabled(kind):
        return arguments

    def cast(given: Any) -> Any:
        if isinstance(given, list):
            return [cast(matrix) for matrix in given]
        is_eligible = isinstance(given, Tensor) and given.is_floating_point() and given.dtype != torch.float64
        return given.to(torch.get_autocast_dtype(kind)) if is_eligible else given

    for name in ("x", "tokens") if precision else ("x", "tokens", *WEIGHTS):
        if name in arguments:
            require_memory(name, arguments[name])
            arguments[name] = cast(arguments[name])
    return arguments
