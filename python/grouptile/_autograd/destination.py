"""Has a kernel write a weight gradient straight into the caller's memory."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.tensors import is_lazy, is_transposed, is_watched, tensors_of
from .._runtime.layer import Arguments, Wanted


def write_in_place(name: str, out: Tensor | list[Tensor], accumulate: bool, arguments: Arguments) -> Wanted | None:
    """Adds `out` to the arguments and gives the gradient to ask for, or `None` if it must pass through a temporary."""
    matrices = tensors_of(out)
    first, transposed = matrices[0], is_transposed(matrices[0])
    is_dense = (first.mT if transposed else first).is_contiguous()
    is_alike = all(matrix.stride() == first.stride() and not is_lazy(matrix) for matrix in matrices)
    # An operator may not write to its arguments, so a call that is watched gets a temporary too.
    if not is_dense or not is_alike or is_watched([out, *arguments.values()], first):
        return None
    arguments |= {f"{name}.onto": out, f"{name}.out": out} if accumulate else {f"{name}.out": out}
    torch.autograd.graph.increment_version(matrices)
    return name, first.dtype, transposed
