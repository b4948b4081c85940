"""Weights that are made of several tensors, which kernels read where they lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from ._quantized import Quantized, Transposed


@dataclass(frozen=True, eq=False)
class LoRA:
    """The weight `base + scale * b @ a`, which is never formed, for `a[groups, rank, k]` and `b[groups, n, rank]`.

    `base` is any weight. Beside a matrix, `a` and `b` are matrices. They are cast to the type of the rows.
    """

    base: Weight
    a: Tensor
    b: Tensor
    scale: float = 1.0

    @property
    def mT(self) -> LoRA:
        """The same with `n` and `k` swapped."""
        if not isinstance(self.base, (Tensor, Quantized, Transposed, LoRA)):
            raise TypeError(f"`base` is a {type(self.base).__name__}, which has no transpose")
        return LoRA(self.base.mT, self.b.mT, self.a.mT, self.scale)


@dataclass(frozen=True, eq=False)
class Pair:
    """The weight `torch.cat([gate, up], -2)` of a gated activation, which is never formed."""

    gate: Weight
    up: Weight


Weight: TypeAlias = Tensor | Sequence[Tensor] | Quantized | Transposed | LoRA | Pair
