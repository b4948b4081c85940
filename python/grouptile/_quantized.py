"""Tensors in the FP8, MX and NVFP4 formats."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from . import _native
from ._launch import _FLOATS, _describe, code_of, is_watched, require_number, require_tensor

# What a tensor of each of Rust's narrow types is held as, and then what else may be viewed as that.
_DTYPES = {
    "e4m3": (torch.float8_e4m3fn,),
    "e2m1": (torch.uint8, torch.float4_e2m1fn_x2),
    "e8m0": (torch.float8_e8m0fnu, torch.uint8),
    "f32": (torch.float32,),
}
_MXFP4_BLOCK_BYTES = 16


@dataclass(frozen=True, eq=False, init=False)
class Quantized:
    """Narrow values and their scales. An element stands for `value * scale`, times `tensor_scale` in nvfp4.

    It wraps tensors on any device without a copy, and checks their shapes and types. The `values` of mxfp4 may also
    come as gpt-oss stores them, `[..., blocks, 16]`.
    """

    format: str
    values: Tensor
    scales: Tensor
    tensor_scale: Tensor | None
    shape: torch.Size = field(init=False)  # of the tensor that it stands for

    def __init__(self, format: str, values: Tensor, scales: Tensor, tensor_scale: Tensor | float | None = None) -> None:
        value_dtypes, scale_dtypes = _dtypes_of(format)
        values, scales = _held_as("values", values, value_dtypes), _held_as("scales", scales, scale_dtypes)
        if format == "mxfp4" and values.ndim > 2 and values.shape[:-1] == scales.shape:
            values = _blocks_joined(values)
        tensor_scale = _tensor_scale(tensor_scale, values.device)
        shape = _native.quantized_shape(
            format,
            _described("values", values, values.device),
            _described("scales", scales, values.device),
            None if tensor_scale is None else _described("tensor_scale", tensor_scale, values.device),
        )
        vars(self).update(
            format=format, values=values, scales=scales, tensor_scale=tensor_scale, shape=torch.Size(shape)
        )

    def to(self, device: torch.device | str | int) -> Quantized:
        """The same values and scales on `device`."""
        device = torch.device(device)
        tensor_scale = None if self.tensor_scale is None else self.tensor_scale.to(device)
        return Quantized(self.format, self.values.to(device), self.scales.to(device), tensor_scale)


def quantize(x: Tensor, format: str, *, tensor_scale: Tensor | float | None = None) -> Quantized:
    """Quantises a CPU tensor in blocks along its last dimension. No gradient passes through.

    `format` is fp8_tensor, fp8_row, fp8_1x128, fp8_128x128, mxfp8, mxfp4 or nvfp4. Only nvfp4 takes a `tensor_scale`,
    and without one it computes one from all of `x`.
    """
    value_dtypes, scale_dtypes = _dtypes_of(format)
    if require_tensor("x", x).dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(f"`x` has type {x.dtype}; expected bf16, f16 or f32")
    given = _tensor_scale(tensor_scale, x.device)
    _require_cpu("x", x, given)
    values, scales, used = _native.quantize(
        format,
        _described("x", x, x.device),
        None if given is None else _described("tensor_scale", given, x.device),
    )
    return Quantized(
        format,
        _tensor_of(*values, value_dtypes[0]),
        _tensor_of(*scales, scale_dtypes[0]),
        None if used is None else _tensor_of(*used, torch.float32),
    )


def dequantize(quantized: Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """The exact product of each value and its scales, rounded once to `dtype`, on the CPU."""
    if not isinstance(quantized, Quantized):
        raise TypeError(f"`quantized` is a {type(quantized).__name__}; expected a gt.Quantized")
    if dtype not in _FLOATS:
        raise TypeError(f"`dtype` is {dtype!r}; expected torch.bfloat16, float16, float32 or float64")
    values, scales, tensor_scale = quantized.values, quantized.scales, quantized.tensor_scale
    _require_cpu("quantized", values, scales, tensor_scale)
    result = _native.dequantize(
        quantized.format,
        _described("values", values, values.device),
        _described("scales", scales, values.device),
        None if tensor_scale is None else _described("tensor_scale", tensor_scale, values.device),
        code_of("dtype", dtype),
    )
    return _tensor_of(*result, dtype)


def _dtypes_of(format: str) -> tuple[Sequence[torch.dtype], Sequence[torch.dtype]]:
    if not isinstance(format, str):
        raise TypeError(f"`format` is a {type(format).__name__}; expected a name, such as 'mxfp4'")
    values, scales = _native.format_types(format)
    return _DTYPES[values], _DTYPES[scales]


def _held_as(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> Tensor:
    if require_tensor(name, tensor).dtype not in dtypes:
        raise TypeError(f"`{name}` has type {tensor.dtype}; expected {' or '.join(map(str, dtypes))}")
    if tensor.layout is not torch.strided:
        raise TypeError(f"`{name}` is sparse; expected an ordinary dense tensor")
    return tensor if tensor.dtype == dtypes[0] else tensor.view(dtypes[0])


def _blocks_joined(blocks: Tensor) -> Tensor:
    if blocks.shape[-1] != _MXFP4_BLOCK_BYTES:
        raise ValueError(
            f"`values` has shape {list(blocks.shape)}, with {blocks.shape[-1]} bytes for each of `scales`; "
            f"expected {_MXFP4_BLOCK_BYTES}, as mxfp4 has blocks of 1 x 32"
        )
    return blocks.flatten(-2)


def _tensor_scale(given: Tensor | float | None, device: torch.device) -> Tensor | None:
    if isinstance(given, Tensor):
        return _held_as("tensor_scale", given, _DTYPES["f32"])
    if given is None:
        return None
    return torch.tensor(require_number("tensor_scale", given), dtype=torch.float32, device=device)


def _require_cpu(name: str, first: Tensor, *others: Tensor | None) -> None:
    if not first.is_cpu:
        raise ValueError(
            f"`{name}` is on {first.device}, and only the CPU converts these formats; move it with `{name}.to('cpu')`"
        )
    if is_watched(first, *others):
        raise TypeError(f"`{name}` involves a tensor subclass or a dispatch mode; expected ordinary tensors")


def _described(name: str, tensor: Tensor, device: torch.device) -> _native._Held:
    """Narrow types go as bytes. The tensor goes too, as `torch.compile` may free a local after its last use."""
    return tensor, *_describe(name, tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor, device)


def _tensor_of(data: bytearray, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(shape).clone()  # into memory that PyTorch aligns and can resize
