"""Weights, which are one tensor, a list of matrices, or quantised."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ._quantized import Quantized, Transposed
from ._tensors import Composite, require_memory, require_tensor

Weight: TypeAlias = Tensor | Sequence[Tensor] | Quantized | Transposed


class Matrices(Composite):
    """Each group's matrix, standing in for their stack. With `flipped`, for that of their transposes."""

    def __init__(self, parts: Sequence[Tensor], flipped: bool = False) -> None:
        self.parts, self.flipped = parts, flipped
        self.first = parts[0].mT if flipped else parts[0]
        self.shape, self.dtype = (len(parts), *self.first.shape), self.first.dtype

    @property
    def mT(self) -> Matrices:
        return Matrices(self.parts, not self.flipped)

    def stride(self) -> tuple[int, ...]:
        return (self.first.numel(), *self.first.stride())

    def stacked(self) -> Tensor:
        whole = torch.stack([part.detach() for part in self.parts])
        return whole.mT if self.flipped else whole


Operand: TypeAlias = Tensor | Matrices
AnyOperand: TypeAlias = Operand | Quantized | Transposed


def parts_of(name: str, w: Weight) -> list[Any]:
    """The tensors of a weight, checked: one of three dimensions, which may be quantised, or several of two."""
    if isinstance(w, (Tensor, Quantized, Transposed)):
        require_memory(**{name: w})
        if w.ndim != 3:
            raise ValueError(f"`{name}` has shape {list(w.shape)}; expected [groups, n, k]")
        return [w]
    if not isinstance(w, (list, tuple, torch.nn.ParameterList)):
        raise TypeError(f"`{name}` is a {type(w).__name__}; expected a tensor, or a list of one for each group")
    parts = list(w)
    if not parts:
        raise ValueError(f"`{name}` is an empty list; expected a matrix for each group")
    first = parts[0]
    for at, part in enumerate(parts):
        require_tensor(f"{name}[{at}]", part)
        if part.ndim != 2 or part.shape != first.shape:
            expected = f"{list(first.shape)}, as `{name}[0]` has" if at else "[n, k]"
            raise ValueError(f"`{name}[{at}]` has shape {list(part.shape)}; expected {expected}")
        if part.dtype != first.dtype:
            raise TypeError(f"`{name}[{at}]` has type {part.dtype}; expected {first.dtype}, as `{name}[0]` has")
        if part.device != first.device:
            raise ValueError(f"`{name}[{at}]` is on {part.device}; expected {first.device}, where `{name}[0]` is")
    return parts


def joined(parts: Sequence[Tensor]) -> Operand:
    return parts[0] if parts[0].ndim == 3 else Matrices(parts)


def transposed(w: AnyOperand, precision: str | None) -> AnyOperand:
    """`w.mT`. In low precision no view is made yet, so that the cache sees the weight itself in a compiled graph."""
    return Transposed(w) if precision is not None and isinstance(w, Tensor) else w.mT


def is_transposed(w: Operand) -> bool:
    """Whether `n`, and not `k`, is the contiguous dimension of `[groups, n, k]`."""
    *_, along_n, along_k = w.stride()
    return bool(along_n == 1 and along_k != 1)


def autocast(x: Any, precision: str | None, *weights: list[Any]) -> tuple[Any, list[list[Any]]]:
    """The operands as autocast would hand them to a matmul. Weights that will be quantised stay as they are."""
    held = x.values if isinstance(x, Quantized) else x
    kind = "cuda" if held.is_cuda else "cpu"
    if held.is_meta or not torch.is_autocast_enabled(kind):
        return x, list(weights)
    dtype = torch.get_autocast_dtype(kind)

    def cast(given: Any) -> Any:
        is_eligible = isinstance(given, Tensor) and given.is_floating_point() and given.dtype != torch.float64
        return given.to(dtype) if is_eligible else given

    return cast(x), [parts if precision else [cast(part) for part in parts] for parts in weights]
