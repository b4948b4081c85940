"""Checks the arguments that several functions take, and gives them the names that a layer's programs use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _native
from .._core import compat
from .._core.tensors import ORDINARY, require_memory, require_tensor, resolved, tensors_of
from .._quantized import Quantized, Transposed
from .._runtime.layer import TORCH, Arguments

Weight: TypeAlias = Tensor | Sequence[Tensor] | Quantized | Transposed


def weight(name: str, w: Weight) -> Any:
    """A tensor of three dimensions, which may be quantised, or a `list` of matrices."""
    if isinstance(w, (Tensor, Quantized, Transposed)):
        if (require_tensor(name, w) if isinstance(w, Tensor) else w).ndim != 3:
            raise ValueError(f"`{name}` has shape {list(w.shape)}; expected [groups, n, k]")
        return w
    if not isinstance(w, (list, tuple, torch.nn.ParameterList)):
        raise TypeError(f"`{name}` is a {type(w).__name__}; expected a tensor, or a list of one for each group")
    matrices = list(w)
    if not matrices:
        raise ValueError(f"`{name}` is an empty list; expected a matrix for each group")
    first = matrices[0]
    for at, matrix in enumerate(matrices):
        if require_tensor(f"{name}[{at}]", matrix).ndim != 2 or matrix.shape != first.shape:
            expected = f"{list(first.shape)}, as `{name}[0]` has" if at else "[n, k]"
            raise ValueError(f"`{name}[{at}]` has shape {list(matrix.shape)}; expected {expected}")
        if matrix.dtype != first.dtype:
            raise TypeError(f"`{name}[{at}]` has type {matrix.dtype}; expected {first.dtype}, as `{name}[0]` has")
        if matrix.device != first.device:
            raise ValueError(f"`{name}[{at}]` is on {matrix.device}; expected {first.device}, where `{name}[0]` is")
    return matrices


def operand(name: str, x: object) -> Tensor | Quantized:
    if not isinstance(x, (Tensor, Quantized)):
        raise TypeError(f"`{name}` is a {type(x).__name__}; expected a tensor or a gt.Quantized")
    return x


def optional(**tensors: Tensor | None) -> Arguments:
    """Those of `tensors` that are given."""
    return {name: require_tensor(name, given) for name, given in tensors.items() if given is not None}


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
    return {name: tensors_of(arguments[name]) for name in ("w", "w1", "w2") if name in arguments} if main_grad else None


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

    for name in ("x", "tokens") if precision else ("x", "tokens", "w", "w1", "w2"):
        if name in arguments:
            require_memory(name, arguments[name])
            arguments[name] = cast(arguments[name])
    return arguments
