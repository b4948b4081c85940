"""An operand whose rows are picked by an index, so that `moe` need not store its tokens in sorted order."""

from __future__ import annotations

from typing import TypeAlias

from torch import Tensor

from ._tensors import Composite


def copy_rows(source: Tensor, index: Tensor) -> Tensor:
    """`source[index]`, unseen by autograd."""
    return source.detach().contiguous().index_select(0, index)


class Gathered(Composite):
    """Stands in for `source[index]`. Kernels trust `index`, so it must come from `route`."""

    def __init__(self, source: Tensor, index: Tensor) -> None:
        self.source, self.index, self.parts = source, index, (source, index)
        self.shape, self.dtype = (index.shape[0], source.shape[1]), source.dtype

    def suits_kernel(self) -> bool:
        """Whether its rows can be copied 16 bytes at a time, and its bytes counted in 31 bits."""
        is_whole = self.dtype.itemsize == 2 and self.shape[1] % 8 == 0
        return self.source.is_cuda and is_whole and 0 < self.source.numel() < 10**9

    def packed(self) -> Tensor:
        """The source, contiguous and aligned."""
        source = self.source.detach().contiguous()
        return source.clone() if source.data_ptr() % 16 else source

    def copy(self) -> Tensor:
        """`source[index]`, for a kernel that cannot gather."""
        return copy_rows(self.source, self.index)

    def blank(self) -> Tensor:
        return self.source.new_empty(self.shape)


Rows: TypeAlias = Tensor | Gathered
