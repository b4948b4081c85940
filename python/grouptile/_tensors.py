"""Checks, describes and allocates the tensors that the native library sees."""

from __future__ import annotations

import numbers
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ._memory import address_of, require_storage

# In the order of Rust's `DType`.
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
DTYPES = (*_FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}

_ORDINARY = frozenset({Tensor, torch.nn.Parameter, float, int, type(None)})
_dispatch_modes = torch._C._len_torch_dispatch_stack


class Composite:
    """An operand that is made of several tensors."""

    parts: Sequence[Tensor]


def require_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"`{name}` is a {type(value).__name__}; expected a tensor")
    if not torch.compiler.is_dynamo_compiling():  # a compiled graph's operators check when they run
        require_storage(name, value)
    return value


def require_memory(**arguments: object) -> None:
    """`require_tensor` for each tensor in the arguments, before anything views, casts or copies it."""
    for name, value in arguments.items():
        for part in value.parts if isinstance(value, Composite) else (value,):
            if isinstance(part, Tensor):
                require_tensor(name, part)


def require_number(name: str, value: object) -> float:
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"`{name}` is a {type(value).__name__}; expected a tensor or a number")
    return float(value)


@contextmanager
def calling(**names: str) -> Iterator[None]:
    """Makes errors speak of tensors by the names that the user knows."""
    try:
        yield
    except (TypeError, ValueError) as error:
        message = str(error)
        for ours, theirs in names.items():
            message = re.sub(rf"`{ours}(?=[`.[])", f"`{theirs}", message)
        raise type(error)(message) from None


def code_of(name: str, dtype: torch.dtype) -> int:
    if dtype not in _CODES:
        raise TypeError(f"`{name}` has type {dtype}; expected bf16, f16, f32, f64, bool, uint8 or a signed integer")
    return _CODES[dtype]


def _describe(name: str, tensor: Tensor, device: torch.device) -> tuple[int, int, Sequence[int], Sequence[int]]:
    if tensor.device != device:
        raise ValueError(f"`{name}` is on {tensor.device}; expected {device}, where the first operand is")
    address = address_of(name, tensor)
    code = _CODES.get(tensor.dtype)
    return address, code_of(name, tensor.dtype) if code is None else code, tensor.shape, tensor.stride()


def is_watched(first: Tensor | Composite, *others: object) -> bool:
    """Whether a call must go through PyTorch's dispatcher: for a mode, a tensor subclass or the meta device."""
    if isinstance(first, Composite):
        return is_watched(*first.parts, *others)
    if _dispatch_modes() or first.is_meta or type(first) not in _ORDINARY:
        return True
    return not _ORDINARY.issuperset(map(type, others)) and any(
        isinstance(other, (Tensor, Composite)) and is_watched(other) for other in others
    )


def _unfilled(shape: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty` without the NaN fill that deterministic mode gives it, as every element will be written."""
    storage = torch.UntypedStorage(torch.Size(shape).numel() * dtype.itemsize, device=device)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, ())  # no strides means contiguous
