"""A layer's weights as grouptile's operands, from each layout that transformers holds them in.

A weight called NAME is one of:

    NAME                       a plain tensor
    NAME, NAME_scale_inv       FP8 in blocks of 128 x 128, MXFP8, or MXFP4 as int8, in `FP8Experts` and `FP8Linear`
    NAME_blocks, NAME_scales   MXFP4, as in gpt-oss's checkpoints
"""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized

from .._quantized import Quantized
from .._weights import LoRA, Weight

DEQUANTIZE_ADVICE = "load the model with `dequantize=True` in its `quantization_config`"
_FP8_FORMATS = {(128, 128): "fp8_128x128", (1, 32): "mxfp8"}


def weight_names(layer: Any) -> tuple[str, str]:
    return "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"


def is_quantized(layer: Any, name: str) -> bool:
    return _has_tensor(layer, f"{name}_blocks") or _has_tensor(layer, f"{name}_scale_inv")


def _has_tensor(layer: Any, name: str) -> bool:
    """Every forward asks, and `hasattr` is slow to fail on a module."""
    return name in layer._parameters or name in layer._buffers or name in layer.__dict__


def is_transposed(layer: Any) -> bool:
    """Llama 4's experts are, and get no flag from `patch`, as PEFT would then lay out their adapters differently."""
    return getattr(layer, "is_transposed", True)


def weight_of(layer: Any, name: str) -> Weight:
    """The weight as `[experts, out, in]`, where it lies."""
    return _quantized_weight(layer, name) if is_quantized(layer, name) else plain_weight(layer, name)


def plain_weight(layer: Any, name: str) -> Tensor:
    weight: Tensor = getattr(layer, name)
    return weight.mT if is_transposed(layer) else weight


def like_plain(layer: Any, name: str) -> Tensor:
    """A plain weight as it is stored, or for a quantised one a placeholder with the same device and unpacked shape."""
    # Computing a parametrisation here, without gradients, could leave that result in `parametrize.cached`.
    stored: Any = layer.parametrizations[name].original if is_parametrized(layer, name) else getattr(layer, name, None)
    if stored is not None:
        if stored.itemsize > 1:
            return cast(Tensor, stored)
        experts, rows, cols = stored.shape
        shape = experts, rows, cols if stored.is_floating_point() else 2 * cols
    else:
        stored = getattr(layer, f"{name}_blocks")
        shape = len(stored), 32 * stored.shape[2], stored.shape[1]
    return torch.empty((), dtype=torch.float32, device=stored.device).expand(shape)


def precision_for(weight: Weight) -> str | None:
    """FP8 weights need FP8 on the other side too."""
    while isinstance(weight, LoRA):
        weight = weight.base
    return "fp8_block" if isinstance(weight, Quantized) and weight.format == "fp8_128x128" else None


@torch.compiler.disable(reason="grouptile's quantised weights cannot be compiled")  # type: ignore[untyped-decorator]
def _quantized_weight(layer: Any, name: str) -> Quantized:
    if is_parametrized(layer, name):
        raise ValueError(
            f"`{name}` of `{type(layer).__name__}` is quantised, so a parametrisation cannot change it; "
            + DEQUANTIZE_ADVICE
        )
    if hasattr(layer, f"{name}_blocks"):
        return Quantized("mxfp4", getattr(layer, f"{name}_blocks"), getattr(layer, f"{name}_scales"))
    weight = block_scaled(layer, getattr(layer, name), getattr(layer, f"{name}_scale_inv"))
    # A checkpoint may have scaled gate and up apart or together, and only whole blocks make that the same.
    if name == "gate_up_proj" and weight.format == "fp8_128x128" and (ffn := weight.shape[1] // 2) % 128:
        raise ValueError(
            f"`{type(layer).__name__}` has {ffn} rows each of gate and up, so one block of 128 x 128 would hold both; "
            + DEQUANTIZE_ADVICE
        )
    return weight


def block_scaled(layer: Any, values: Tensor, scales: Tensor) -> Quantized:
    """Tensors of an `FP8Experts` or an `FP8Linear`. Only scales of 128 x 128 blocks are copied, if not float32."""
    if values.dtype == torch.int8:
        return Quantized("mxfp4", values.view(torch.uint8), scales)
    format = fp8_format(layer.block_size, layer.activation_scheme)
    if values.dtype != torch.float8_e4m3fn:
        raise TypeError(
            f"`{type(layer).__name__}` has weights of type {values.dtype} beside FP8's scales; do not cast a quantised "
            "model, and list any layers that its checkpoint leaves unquantised in `modules_to_not_convert`"
        )
    if format == "fp8_128x128":
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).detach().float()
    return Quantized(format, values, scales)


def fp8_format(block_size: Any, activation_scheme: str) -> str:
    """The format that these settings of a `FineGrainedFP8Config` stand for."""
    if activation_scheme != "dynamic":
        raise ValueError(
            f'grouptile does not run FP8 with `activation_scheme="{activation_scheme}"`; {DEQUANTIZE_ADVICE}'
        )
    if (format := _FP8_FORMATS.get(block_size and tuple(block_size))) is None:
        raise ValueError(
            f"grouptile runs FP8 in blocks of 128 x 128 or 1 x 32, and `weight_block_size` is {block_size}; "
            + DEQUANTIZE_ADVICE
        )
    return format
