"""Checks that a tensor's address and strides lead to its values, before PyTorch or a kernel follows them."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from . import compat

# In the order of Rust's `DType`.
FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
DTYPES = (*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

ORDINARY = frozenset({Tensor, torch.nn.Parameter, float, int})


class Composite:
    """An operand that is made of several tensors."""

    parts: Sequence[Tensor]


def tensors_of(value: object) -> Sequence[Tensor]:
    """Those of a tensor, a list, a quantised operand or a number."""
    if isinstance(value, Tensor):
        return (value,)
    return value.parts if isinstance(value, Composite) else value if isinstance(value, list) else ()


def is_watched(values: Collection[object], first: Tensor) -> bool:
    """Whether a call must go through PyTorch's dispatcher: for a mode, a tensor subclass or the meta device."""
    if compat.dispatch_modes() or first.is_meta:
        return True
    return not ORDINARY.issuperset(map(type, values)) and not all(
        type(tensor) in ORDINARY for value in values for tensor in tensors_of(value)
    )


def require_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"`{name}` is a {type(value).__name__}; expected a tensor")
    if value.is_nested or value.layout is not torch.strided:
        kind = "nested" if value.is_nested else "sparse" if "sparse" in str(value.layout) else "an MKL-DNN tensor"
        raise TypeError(f"`{name}` is {kind}; expected an ordinary dense tensor")
    return value


def require_number(name: str, value: object) -> float:
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"`{name}` is a {type(value).__name__}; expected a tensor or a number")
    return float(value)


def require_memory(name: str, value: object) -> None:
    """Refuses an operand that PyTorch's own copies would read out of bounds. Call it before any view, cast or copy."""
    if torch.compiler.is_dynamo_compiling():  # a compiled graph's operators check when they run
        return
    for at, tensor in enumerate(tensors_of(value)):
        label = f"{name}[{at}]" if isinstance(value, list) else name
        require_tensor(label, tensor)
        # A subclass that sees operators answers for its own memory.
        is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ or compat.is_below_subclass()
        if is_plain and compat.has_storage(tensor) and (held := tensor.untyped_storage().nbytes()) < _extent(tensor):
            raise ValueError(
                f"`{label}` needs {_extent(tensor)} bytes, but its storage has {held}; it was freed or resized"
            )


def _extent(tensor: Tensor) -> int:
    """The bytes from the start of the storage to the end of the last element."""
    if not (count := tensor.numel()):
        return 0
    if not tensor.is_contiguous():
        count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (int(tensor.storage_offset()) + count) * tensor.itemsize


def is_lazy(tensor: Tensor) -> bool:
    """Whether it is one of autograd's zero tensors, or a view that is yet to be negated."""
    return compat.is_zero_tensor(tensor) or tensor.is_neg()


def resolved(tensor: Tensor) -> Tensor:
    """The same values, in memory."""
    return tensor.clone() if is_lazy(tensor) else tensor


def require_writable(name: str, tensor: Tensor) -> None:
    require_memory(name, tensor)
    if compat.is_zero_tensor(tensor):
        raise ValueError(f"`{name}` is one of autograd's zero tensors, which cannot be written; clone it first")


def readable(name: str, value: object, device: torch.device, is_part: bool) -> Tensor:
    """For an argument that Rust cannot read as it lies: says why, or makes a copy that it can."""
    tensor = require_tensor(name, value)
    require_memory(name, tensor)
    if tensor.device != device:
        raise ValueError(f"`{name}` is on {tensor.device}; expected {device}, where the first operand is")
    if tensor.dtype not in DTYPES and not (is_part and tensor.itemsize == 1):
        raise TypeError(
            f"`{name}` has type {tensor.dtype}; expected bf16, f16, f32, f64, bool, uint8 or a signed integer"
        )
    if not is_lazy(tensor):
        raise TypeError(f"`{name}` does not hold its values in memory of its own; expected an ordinary dense tensor")
    return tensor.clone()


def stacked(matrices: Sequence[Tensor]) -> Tensor:
    return matrices[0].detach()[None] if len(matrices) == 1 else torch.stack([each.detach() for each in matrices])


def is_transposed(w: Tensor) -> bool:
    """Whether `n`, and not `k`, is the contiguous dimension of `[..., n, k]`."""
    *_, along_n, along_k = w.stride()
    return bool(along_n == 1 and along_k != 1)


def unfilled(shape: Sequence[int], strides: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A dense `torch.empty_strided` without the NaN that deterministic mode fills it with: every element is written."""
    storage = torch.UntypedStorage(torch.Size(shape).numel() * dtype.itemsize, device=device)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)
