"""Tensors in the FP8, MX and NVFP4 formats."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._core.tensors import Composite, require_memory, require_number, require_tensor, resolved

# What a tensor of each of Rust's low-precision types is held as, and then what else may be viewed as that.
_DTYPES = {
    "e4m3": (torch.float8_e4m3fn,),
    "e2m1": (torch.uint8, torch.float4_e2m1fn_x2),
    "e8m0": (torch.float8_e8m0fnu, torch.uint8),
    "f32": (torch.float32,),
}
_MXFP4_BLOCK_BYTES = 16


@dataclass(frozen=True, eq=False, init=False)
class Quantized(Composite):
    """Low-precision values and their scales. An element stands for `value * scale`, times `tensor_scale` in nvfp4.

    It wraps tensors on any device without a copy, and checks their shapes and types. The `values` of mxfp4 may also
    come as gpt-oss stores them, `[..., blocks, 16]`.
    """

    format: str
    values: Tensor
    scales: Tensor
    tensor_scale: Tensor | None
    shape: torch.Size = field(init=False)  # of the tensor that it stands for
    # Has that shape and no elements of its own. Autograd sees it in our place, so that gradients go straight through.
    _handle: Tensor | None = field(default=None, init=False, repr=False)

    def __init__(self, format: str, values: Tensor, scales: Tensor, tensor_scale: Tensor | float | None = None) -> None:
        value_dtypes, scale_dtypes = dtypes_of(format)
        values, scales = _held_as("values", values, value_dtypes), _held_as("scales", scales, scale_dtypes)
        if format == "mxfp4" and values.ndim > 2 and values.shape[:-1] == scales.shape:
            values = _blocks_joined(values)
        tensor_scale = checked_tensor_scale(tensor_scale, values.device)
        parts = {"values": values, "scales": scales} | ({} if tensor_scale is None else {"tensor_scale": tensor_scale})
        for name, part in parts.items():
            if part.device != values.device:
                raise ValueError(f"`{name}` is on {part.device}; expected {values.device}, where `values` is")
        _native.check_quantized(
            format, [("u8" if part.itemsize == 1 else "f32", part.shape) for part in parts.values()]
        )
        vars(self).update(vars(Quantized._of(format, list(parts.values()))))

    @classmethod
    def _of(cls, format: str, parts: Sequence[Tensor]) -> Quantized:
        """Wraps parts that are known to fit, and that may have no memory."""
        (value_dtype, *_), (scale_dtype, *_) = dtypes_of(format)
        values, scales, *tensor_scale = parts
        quantized = cls.__new__(cls)
        vars(quantized).update(
            format=format,
            values=values if values.dtype == value_dtype else values.view(value_dtype),
            scales=scales if scales.dtype == scale_dtype else scales.view(scale_dtype),
            tensor_scale=tensor_scale[0] if tensor_scale else None,
            shape=torch.Size([*values.shape[:-1], values.shape[-1] * (2 if value_dtype == torch.uint8 else 1)]),
        )
        return quantized

    def _with_handle(self, handle: Tensor) -> Quantized:
        quantized = self.detach()
        vars(quantized).update(_handle=handle)
        return quantized

    def _new_handle(self, dtype: torch.dtype) -> Tensor:
        return self.values.new_empty_strided(self.shape, [0] * self.ndim, dtype=dtype)

    @property
    def parts(self) -> Sequence[Tensor]:  # type: ignore[override]
        """The values, the scales, and the tensor scale if there is one."""
        return (self.values, self.scales) + (() if self.tensor_scale is None else (self.tensor_scale,))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def requires_grad(self) -> bool:
        """Whether it is an output that passes its gradient on."""
        return self._handle is not None and self._handle.requires_grad

    @property
    def mT(self) -> Transposed:
        """Weights with their last two dimensions swapped, for a GEMM to read."""
        return Transposed(self)

    def detach(self) -> Quantized:
        """The same values and scales, through which no gradient passes."""
        return Quantized._of(self.format, self.parts)

    def to(self, device: torch.device | str | int) -> Quantized:
        """The same values and scales on `device`."""
        require_memory("self", self)
        moved = Quantized._of(self.format, [part.to(torch.device(device)) for part in self.parts])
        if (handle := self._handle) is None:
            return moved
        return moved._with_handle(straight_through(handle, lambda: moved._new_handle(handle.dtype)))


class Transposed(Composite):
    """Stands in for `source.mT`."""

    def __init__(self, source: Quantized) -> None:
        self.mT, self.ndim, self.parts = source, source.ndim, source.parts
        self.shape = (*source.shape[:-2], *source.shape[-2:][::-1])


class _StraightThrough(torch.autograd.Function):
    """Gives what `make` makes, and hands its gradient to `handle`."""

    @staticmethod
    def forward(ctx: Any, handle: Tensor, make: Callable[[], Tensor]) -> Tensor:
        ctx.device = handle.device
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.to(ctx.device), None


straight_through: Callable[..., Tensor] = _StraightThrough.apply


def taken_apart(value: Any) -> tuple[Any, Sequence[Tensor]]:
    """An argument's structure, which JSON can hold, and its tensors: operators and autograd take nothing else.

    The structure is `None` for a tensor, a format, a dictionary for a transpose or a list, or else the number itself.
    """
    if isinstance(value, Tensor):
        return None, (value,)
    if isinstance(value, Quantized):  # as bytes, which every tool can handle
        return value.format, [part.view(torch.uint8) if part.itemsize == 1 else part for part in value.parts]
    if isinstance(value, Transposed):
        return {"transposed": value.mT.format}, taken_apart(value.mT)[1]
    return ({"matrices": len(value)}, value) if isinstance(value, list) else (value, ())


def assembled(structure: Any, tensors: Iterator[Tensor]) -> Any:
    """The inverse of `taken_apart`. It takes as many of `tensors` as it needs."""
    if structure is None:
        return next(tensors)
    if isinstance(structure, str):
        return Quantized._of(structure, [next(tensors) for _ in range(3 if structure == "nvfp4" else 2)])
    if not isinstance(structure, dict):
        return structure
    if "transposed" in structure:
        return assembled(structure["transposed"], tensors).mT
    return [next(tensors) for _ in range(structure["matrices"])]


def dtypes_of(format: str) -> tuple[Sequence[torch.dtype], Sequence[torch.dtype]]:
    """What a format's values and scales may be held as."""
    if not isinstance(format, str):
        raise TypeError(f"`format` is a {type(format).__name__}; expected a name, such as 'mxfp4'")
    values, scales = _native.format_types(format)
    return _DTYPES[values], _DTYPES[scales]


def _held_as(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> Tensor:
    if require_tensor(name, tensor).dtype not in dtypes:
        raise TypeError(f"`{name}` has type {tensor.dtype}; expected {' or '.join(map(str, dtypes))}")
    require_memory(name, tensor)
    tensor = resolved(tensor)
    return tensor if tensor.dtype == dtypes[0] else tensor.view(dtypes[0])


def _blocks_joined(blocks: Tensor) -> Tensor:
    if blocks.shape[-1] != _MXFP4_BLOCK_BYTES:
        raise ValueError(
            f"`values` has shape {list(blocks.shape)}, with {blocks.shape[-1]} bytes for each of `scales`; "
            f"expected {_MXFP4_BLOCK_BYTES}, as mxfp4 has blocks of 1 x 32"
        )
    return blocks.flatten(-2)


def checked_tensor_scale(given: Tensor | float | None, device: torch.device) -> Tensor | None:
    if isinstance(given, Tensor):
        return _held_as("tensor_scale", given, _DTYPES["f32"])
    if given is None:
        return None
    return torch.full([], require_number("tensor_scale", given), dtype=torch.float32, device=device)
