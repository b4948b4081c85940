"""Tensors in the FP8, MX and NVFP4 formats."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from . import _native
from ._memory import resolved
from ._record import _devices_used, note
from ._tensors import (
    _FLOATS,
    DTYPES,
    Composite,
    _describe,
    _unfilled,
    code_of,
    is_watched,
    require_memory,
    require_number,
    require_tensor,
)

# What a tensor of each of Rust's narrow types is held as, and then what else may be viewed as that.
_DTYPES = {
    "e4m3": (torch.float8_e4m3fn,),
    "e2m1": (torch.uint8, torch.float4_e2m1fn_x2),
    "e8m0": (torch.float8_e8m0fnu, torch.uint8),
    "f32": (torch.float32,),
}
_MXFP4_BLOCK_BYTES = 16
_RUNS = {"fp8_1x128": 128, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}


@dataclass(frozen=True, eq=False, init=False)
class Quantized(Composite):
    """Narrow values and their scales. An element stands for `value * scale`, times `tensor_scale` in nvfp4.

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
        value_dtypes, scale_dtypes = _dtypes_of(format)
        values, scales = _held_as("values", values, value_dtypes), _held_as("scales", scales, scale_dtypes)
        if format == "mxfp4" and values.ndim > 2 and values.shape[:-1] == scales.shape:
            values = _blocks_joined(values)
        tensor_scale = _tensor_scale(tensor_scale, values.device)
        shape = _native.quantized_shape(
            format,
            _outline("values", values, values.device),
            _outline("scales", scales, values.device),
            None if tensor_scale is None else _outline("tensor_scale", tensor_scale, values.device),
        )
        vars(self).update(
            format=format, values=values, scales=scales, tensor_scale=tensor_scale, shape=torch.Size(shape)
        )

    @classmethod
    def _of(cls, format: str, values: Tensor, scales: Tensor, tensor_scale: Tensor | None = None) -> Quantized:
        """Wraps parts that are known to fit, and that may have no memory."""
        (value_dtype, *_), (scale_dtype, *_) = _dtypes_of(format)
        quantized = cls.__new__(cls)
        vars(quantized).update(
            format=format,
            values=values if values.dtype == value_dtype else values.view(value_dtype),
            scales=scales if scales.dtype == scale_dtype else scales.view(scale_dtype),
            tensor_scale=tensor_scale,
            shape=torch.Size([*values.shape[:-1], values.shape[-1] * _per_byte(format)]),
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
        return Quantized._of(self.format, *self.parts)

    def to(self, device: torch.device | str | int) -> Quantized:
        """The same values and scales on `device`."""
        require_memory(self=self)
        moved = Quantized._of(self.format, *(part.to(torch.device(device)) for part in self.parts))
        if (handle := self._handle) is None:
            return moved
        return moved._with_handle(_straight_through(handle, lambda: moved._new_handle(handle.dtype)))


class Transposed(Composite):
    """Stands in for `source.mT`."""

    def __init__(self, source: Tensor | Quantized) -> None:
        self.mT, self.ndim = source, source.ndim
        self.parts = source.parts if isinstance(source, Quantized) else (source,)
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


_straight_through: Callable[..., Tensor] = _StraightThrough.apply


def quantize(x: Tensor, format: str, *, tensor_scale: Tensor | float | None = None) -> Quantized:
    """Quantises a tensor in blocks along its last dimension. No gradient passes through.

    `format` is fp8_tensor, fp8_row, fp8_1x128, fp8_128x128, mxfp8, mxfp4 or nvfp4. Only nvfp4 and fp8_tensor take a
    `tensor_scale`, and without one they compute one from all of `x`.
    """
    value_dtypes, scale_dtypes = _dtypes_of(format)
    if require_tensor("x", x).dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(f"`x` has type {x.dtype}; expected bf16, f16 or f32")
    given = _tensor_scale(tensor_scale, x.device)
    _require_ordinary("x", x, given)
    held = (
        _described("x", _stack(resolved(x)), x.device),
        None if given is None else _described("tensor_scale", given, x.device),
    )
    if x.is_cuda:
        return Quantized._of(format, *_run(_native.Conversion.quantize(format, *held, x.get_device()), x.device))
    values, scales, used = _native.quantize(format, *held)
    return Quantized(
        format,
        _tensor_of(*values, value_dtypes[0]),
        _tensor_of(*scales, scale_dtypes[0]),
        None if used is None else _tensor_of(*used, torch.float32),
    )


def dequantize(quantized: Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """The exact product of each value and its scales, rounded once to `dtype`."""
    if not isinstance(quantized, Quantized):
        raise TypeError(f"`quantized` is a {type(quantized).__name__}; expected a gt.Quantized")
    if dtype not in _FLOATS:
        raise TypeError(f"`dtype` is {dtype!r}; expected torch.bfloat16, float16, float32 or float64")
    require_memory(quantized=quantized)
    if quantized.requires_grad:
        return _straight_through(quantized._handle, lambda: dequantize(quantized.detach(), dtype))
    values, scales, tensor_scale = quantized.values, quantized.scales, quantized.tensor_scale
    _require_ordinary("quantized", values, scales, tensor_scale)
    arguments = (
        quantized.format,
        _described("values", _stack(values), values.device),
        _described("scales", _stack(scales), values.device),
        None if tensor_scale is None else _described("tensor_scale", tensor_scale, values.device),
        code_of("dtype", dtype),
    )
    if values.is_cuda:
        return _run(_native.Conversion.dequantize(*arguments, values.get_device()), values.device)[0]
    return _tensor_of(*_native.dequantize(*arguments), dtype)


def _stack(tensor: Tensor) -> Tensor:
    """A kernel takes any strides, but only one for the matrices."""
    return tensor.contiguous() if tensor.is_cuda and tensor.ndim > 3 else tensor


def _run(conversion: _native.Conversion, device: torch.device) -> list[Tensor]:
    outputs = [_unfilled(shape, dtype=DTYPES[code], device=device) for shape, code in conversion.outputs]
    workspace = _unfilled([conversion.workspace], dtype=torch.uint8, device=device)
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    conversion.run([output.data_ptr() for output in outputs], workspace.data_ptr(), stream)
    _devices_used.add(device.index)
    note(conversion)
    return outputs


def blank(like: Tensor, format: str, shape: Sequence[int]) -> Quantized:
    """Unwritten parts beside `like`, laid out as `quantize` would. Sizes may be symbolic."""
    (value_dtype, *_), (scale_dtype, *_) = _dtypes_of(format)
    *stack, n, k = shape
    if format in _RUNS:
        grid = [*stack, n, (k + _RUNS[format] - 1) // _RUNS[format]]
    elif format == "fp8_128x128":
        grid = [*stack, (n + 127) // 128, (k + 127) // 128]
    else:
        grid = [*stack, n, 1] if format == "fp8_row" else []
    values = like.new_empty([*stack, n, k // _per_byte(format)], dtype=value_dtype)
    tensor_scale = like.new_empty([], dtype=torch.float32) if format == "nvfp4" else None
    return Quantized._of(format, values, like.new_empty(grid, dtype=scale_dtype), tensor_scale)


def dtype_of(operand: Any) -> torch.dtype:
    """The type of a GEMM's outputs, if this is its first operand."""
    return torch.bfloat16 if isinstance(operand, Quantized) else operand.dtype


def handle_of(operand: Tensor | Quantized) -> Tensor | None:
    """What autograd sees of an operand."""
    return operand._handle if isinstance(operand, Quantized) else operand


# What is left of an operand without its tensors: any format, and whether it is `Transposed`.
Shell: TypeAlias = tuple[str | None, bool]
PLAIN: Shell = None, False


def taken_apart(operand: Any) -> tuple[Shell, Sequence[Tensor]]:
    """For operators and for autograd, which hold only tensors. Codes go as bytes, which every tool can handle."""
    if not isinstance(operand, (Quantized, Transposed)):
        return PLAIN, (operand,)
    source = operand.mT if isinstance(operand, Transposed) else operand
    if isinstance(source, Tensor):
        return (None, True), (source,)
    parts = [part.view(torch.uint8) if part.itemsize == 1 else part for part in source.parts]
    return (source.format, source is not operand), parts


def assembled(shell: Shell, tensors: Iterator[Tensor]) -> Any:
    """The inverse of `taken_apart`. It takes as many of `tensors` as it needs."""
    format, is_transposed = shell
    first = next(tensors)
    if format is None:
        return Transposed(first) if is_transposed else first
    quantized = Quantized._of(format, first, next(tensors), next(tensors) if format == "nvfp4" else None)
    return quantized.mT if is_transposed else quantized


def described_parts(name: str, operand: Quantized | Transposed, describe: Callable[[str, Tensor], object]) -> Any:
    """A quantised operand as `_native.prepare` takes it."""
    shell, parts = taken_apart(operand)
    return (*shell, *(describe(name, part) for part in parts), None)[:5]


def _per_byte(format: str) -> int:
    return 2 if _native.format_types(format)[0] == "e2m1" else 1


def _dtypes_of(format: str) -> tuple[Sequence[torch.dtype], Sequence[torch.dtype]]:
    if not isinstance(format, str):
        raise TypeError(f"`format` is a {type(format).__name__}; expected a name, such as 'mxfp4'")
    values, scales = _native.format_types(format)
    return _DTYPES[values], _DTYPES[scales]


def _held_as(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> Tensor:
    if require_tensor(name, tensor).dtype not in dtypes:
        raise TypeError(f"`{name}` has type {tensor.dtype}; expected {' or '.join(map(str, dtypes))}")
    tensor = resolved(tensor)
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
    return torch.full([], require_number("tensor_scale", given), dtype=torch.float32, device=device)


def _require_ordinary(name: str, first: Tensor, *others: Tensor | None) -> None:
    if not (first.is_cpu or first.is_cuda):
        raise ValueError(f"`{name}` is on {first.device}; expected the CPU or a CUDA device")
    if is_watched(first, *others):
        raise TypeError(f"`{name}` involves a tensor subclass or a dispatch mode; expected ordinary tensors")


def _described(name: str, tensor: Tensor, device: torch.device) -> _native._Held:
    """Narrow types go as bytes. The tensor goes too, as `torch.compile` may free a local after its last use."""
    return tensor, *_describe(name, tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor, device)


def _outline(name: str, tensor: Tensor, device: torch.device) -> _native._Held:
    """A description with no address, for a check of shapes and types."""
    if tensor.device != device:
        raise ValueError(f"`{name}` is on {tensor.device}; expected {device}, where the first operand is")
    return (
        tensor,
        0,
        code_of(name, torch.uint8 if tensor.itemsize == 1 else tensor.dtype),
        tensor.shape,
        tensor.stride(),
    )


def _tensor_of(data: bytearray, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(shape).clone()  # into memory that PyTorch aligns and can resize
