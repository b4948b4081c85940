"""Tensors in the FP8, MX and NVFP4 formats."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor, nn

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
_PART_NAMES = ("values", "scales", "tensor_scale")


@dataclass(eq=False, init=False)
class Quantized(Composite, nn.Module):
    """Low-precision values and their scales. An element stands for `value * scale`, times `tensor_scale` in nvfp4.

    It wraps tensors on any device without a copy, and checks their shapes and types. The `values` of mxfp4 may also
    come as gpt-oss stores them, `[..., blocks, 16]`.

    As an attribute of a module, it moves with that module and is in its `state_dict`. The parts are not registered
    as buffers, which DDP would broadcast at every step and mixed precision would cast.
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
        parts = {name: part for name, part in zip(_PART_NAMES, (values, scales, tensor_scale)) if part is not None}
        for name, part in parts.items():
            if part.device != values.device:
                raise ValueError(f"`{name}` is on {part.device}; expected {values.device}, where `values` is")
        _native.check_quantized(
            format, [("u8" if part.itemsize == 1 else "f32", part.shape) for part in parts.values()]
        )
        vars(self).update(vars(Quantized._of(format, list(parts.values()))))

    @classmethod
    def from_modelopt(cls, weight: Tensor, weight_scale: Tensor, weight_scale_2: Tensor) -> Quantized:
        """NVFP4 as NVIDIA's Model Optimizer stores it, where the global scale is a factor.

        The tensors are those of one matrix, or stacks of them. If gate and up are joined along the rows, the global
        scales may have a last dimension of 2, with gate's and up's.
        """
        return cls("nvfp4", weight, weight_scale, _global_scales("weight_scale_2", weight_scale_2, weight))

    @classmethod
    def from_compressed_tensors(
        cls, weight_packed: Tensor, weight_scale: Tensor, weight_global_scale: Tensor
    ) -> Quantized:
        """The same for NVFP4 as compressed-tensors stores it, where the global scale is a divisor."""
        divisors = _global_scales("weight_global_scale", weight_global_scale, weight_packed)
        return cls("nvfp4", weight_packed, weight_scale, divisors.reciprocal())

    @classmethod
    def _of(cls, format: str, parts: Sequence[Tensor]) -> Quantized:
        """Wraps parts that are known to fit, and that may have no memory."""
        (value_dtype, *_), (scale_dtype, *_) = dtypes_of(format)
        values, scales, *tensor_scale = parts
        quantized = cls.__new__(cls)
        nn.Module.__init__(quantized)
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

    def to(self, device: torch.device | str | int) -> Quantized:  # type: ignore[override]
        """The same values and scales on `device`. Like a tensor, it stays where it is itself."""
        return self._moved(lambda part: part.to(torch.device(device)))

    def cuda(self, device: torch.device | int | None = None) -> Quantized:
        return self._moved(lambda part: part.cuda(device))

    def cpu(self) -> Quantized:
        return self._moved(Tensor.cpu)

    def _moved(self, move: Callable[[Tensor], Tensor]) -> Quantized:
        require_memory("self", self)
        moved = Quantized._of(self.format, [move(part) for part in self.parts])
        if (handle := self._handle) is None:
            return moved
        return moved._with_handle(straight_through(handle, lambda: moved._new_handle(handle.dtype)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Quantized:
        """Follows the module that holds it to another device, but not to another type."""

        def move(part: Tensor) -> Tensor:
            bits = part.view(torch.uint8 if part.itemsize == 1 else torch.int32)  # `Module.to` casts only floats
            moved = fn(bits)
            return moved.view(part.dtype) if moved.dtype == bits.dtype else part.to(moved.device)

        vars(self).update(self._moved(move).__getstate__())
        return self

    def _as_buffers(self) -> nn.Module:
        module = nn.Module()
        for name, part in zip(_PART_NAMES, self.parts):
            module.register_buffer(name, part.detach())
        return module

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._as_buffers()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool, *reports: list[str]
    ) -> None:
        *_, errors = reports
        stored = {name: state_dict[prefix + name] for name in _PART_NAMES if prefix + name in state_dict}
        if not stored and "version" not in metadata and not self.values.is_meta:  # as grouptile 0.1.0 saved a module
            warnings.warn(f"the state dict has no `{prefix}values`, so that Quantized stays as it is", stacklevel=2)
            return
        for name, part in zip(_PART_NAMES, self.parts):
            if (dtype := getattr(stored.get(name), "dtype", part.dtype)) != part.dtype:
                errors.append(f"`{prefix}{name}` has type {dtype}; expected {part.dtype}, as {self.format} has")
                return
        module = self._as_buffers()
        module._load_from_state_dict(state_dict, prefix, metadata, strict, *reports)
        vars(self).update(module._buffers)

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__init__(self)
        vars(self).update(state)


class Transposed(Composite, nn.Module):
    """Stands in for `source.mT`."""

    def __init__(self, source: Quantized) -> None:
        super().__init__()
        self.mT, self.ndim = source, source.ndim
        self.shape = (*source.shape[:-2], *source.shape[-2:][::-1])

    @property
    def parts(self) -> Sequence[Tensor]:  # type: ignore[override]
        return self.mT.parts

    def __getstate__(self) -> dict[str, Any]:
        return {"mT": self.mT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Transposed.__init__(self, state["mT"])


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


def _global_scales(name: str, scales: Tensor, weight: Tensor) -> Tensor:
    """A checkpoint's global scales as a `tensor_scale`. Writers store one as [] or [1], so stacks may end in a 1."""
    scales, stack = _held_as(name, scales, _DTYPES["f32"]).detach(), list(require_tensor("weight", weight).shape[:-2])
    if list(scales.shape) not in ([], [1], stack, [*stack, 1], [*stack, 2]):
        each = f", or {stack} with one for each matrix" if stack else ""
        raise ValueError(
            f"`{name}` has shape {list(scales.shape)}; expected one number{each}, or {[*stack, 2]} for gate and up"
        )
    if not scales.is_meta and (unusable := scales[~(scales.isfinite() & (scales > 0))]).numel():
        raise ValueError(f"`{name}` holds {unusable[0].item()}; expected finite positive numbers")
    return scales.squeeze(-1)


def checked_tensor_scale(given: Tensor | float | None, device: torch.device) -> Tensor | None:
    if isinstance(given, Tensor):
        return _held_as("tensor_scale", given, _DTYPES["f32"])
    if given is None:
        return None
    return torch.full([], require_number("tensor_scale", given), dtype=torch.float32, device=device)
