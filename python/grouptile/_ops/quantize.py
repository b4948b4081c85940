"""Conversions to and from the low-precision formats."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.tensors import FLOATS, is_watched, require_memory, require_tensor
from .._epilogue import LINEAR
from .._quantized import Quantized, checked_tensor_scale, dtypes_of, straight_through
from .._runtime.layer import INFERENCE, Arguments, Options, layer_for


def quantize(x: Tensor, format: str, *, tensor_scale: Tensor | float | None = None) -> Quantized:
    """Quantises a tensor in blocks along its last dimension. No gradient passes through.

    `format` is fp8_tensor, fp8_row, fp8_1x128, fp8_128x128, mxfp8, mxfp4 or nvfp4. Only nvfp4 and fp8_tensor take a
    `tensor_scale`, and without one they compute one from all of `x`.
    """
    dtypes_of(format)  # refuses an unknown one
    if require_tensor("x", x).dtype not in FLOATS[:3]:
        raise TypeError(f"`x` has type {x.dtype}; expected bf16, f16 or f32")
    require_memory("x", x)
    given = checked_tensor_scale(tensor_scale, x.device)
    arguments = {"x": _evenly_spaced(x)} | ({} if given is None else {"tensor_scale": given})
    quantized: Quantized = _convert(format, arguments, x)["values"]
    return quantized


def dequantize(quantized: Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """The exact product of each value and its scales, rounded once to `dtype`."""
    if not isinstance(quantized, Quantized):
        raise TypeError(f"`quantized` is a {type(quantized).__name__}; expected a gt.Quantized")
    if dtype not in FLOATS:
        raise TypeError(f"`dtype` is {dtype!r}; expected torch.bfloat16, float16, float32 or float64")
    require_memory("quantized", quantized)
    if quantized.requires_grad:
        return straight_through(quantized._handle, lambda: dequantize(quantized.detach(), dtype))
    spaced = Quantized._of(quantized.format, [_evenly_spaced(part) for part in quantized.parts])
    word = ("bf16", "f16", "f32", "f64")[FLOATS.index(dtype)]
    values: Tensor = _convert(word, {"quantized": spaced}, quantized.values)["values"]
    return values


def _evenly_spaced(tensor: Tensor) -> Tensor:
    """A kernel takes any strides, but only one for the matrices."""
    return tensor.contiguous() if tensor.is_cuda and tensor.ndim > 3 else tensor


def _convert(to: str, arguments: Arguments, first: Tensor) -> Arguments:
    if not first.is_meta and is_watched(arguments.values(), first):
        name = next(iter(arguments))
        raise TypeError(f"`{name}` involves a tensor subclass or a dispatch mode; expected ordinary tensors")
    return layer_for(to, LINEAR, Options()).run(INFERENCE, arguments, first)
