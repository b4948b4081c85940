"""The linear layers of a dense MLP, as grouptile's weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .._quantized import Quantized
from .._weights import Weight
from ._adapters import active_adapters, adapted, has_hooks
from ._dense import fp8_linear_forward
from ._weights import block_scaled

_LORA = "peft.tuners.lora.layer", "Linear"
_FP8 = "transformers.integrations.finegrained_fp8", "FP8Linear"


def is_linear(module: Any) -> bool:
    return hasattr(module, "in_features") and hasattr(module, "out_features")


def unwrapped(module: Any) -> Any:
    """What is inside any layers of PEFT's."""
    return module.get_base_layer() if hasattr(type(module), "get_base_layer") else module


def own_forward_key(module: Any) -> str:
    """The attribute that holds the module's forward. accelerate puts its own around that."""
    return "_old_forward" if "_hf_hook" in module.__dict__ else "forward"


def has_other_forward(module: Any) -> bool:
    """Whether something, such as tensor parallelism or a library of kernels, has replaced the class's forward."""
    forward = module.__dict__.get(own_forward_key(module))
    if forward is None or getattr(forward, "func", None) is fp8_linear_forward:
        return False
    return getattr(forward, "__func__", None) is not type(module).forward


def linear_weight(linear: Any, name: str) -> tuple[Weight, Tensor | None]:
    """The weight and bias of a layer that does nothing but apply them. `name` is the layer's in an error."""
    kind = type(linear).__module__, type(linear).__name__
    if has_hooks(linear) or has_other_forward(linear):
        raise _refusal(name, "has hooks or a replaced forward, as from offloading or tensor parallelism")
    if kind == _LORA:
        adapters = active_adapters(linear, name, lambda factor: linear_weight(factor, f"an adapter on {name}")[0])
        base, bias = linear_weight(linear.base_layer, name)
        return adapted(base, adapters), bias
    if kind != _FP8 and type(linear).forward is not nn.Linear.forward:
        raise _refusal(name, f"is a `{'.'.join(kind)}`")
    if hasattr(weight := linear.weight, "placements"):  # read once, as a parametrisation may have state
        raise _refusal(name, "has a DTensor weight")
    return _fp8_weight(linear) if kind == _FP8 and weight.itemsize == 1 else weight, linear.bias


def _refusal(name: str, reason: str) -> ValueError:
    return ValueError(f"grouptile cannot run {name}, which {reason}; name its MLP in `patch`'s `exclude`")


@torch.compiler.disable(reason="grouptile's quantised weights cannot be compiled")  # type: ignore[untyped-decorator]
def _fp8_weight(linear: Any) -> Quantized:
    return block_scaled(linear, linear.weight, linear.weight_scale_inv)
