"""The layers of a model that grouptile runs: those behind transformers' experts interface, and patched ones."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ._linears import unwrapped
from ._weights import is_transposed, like_plain


def is_experts(module: Any) -> bool:
    return (
        hasattr(module, "has_gate") and hasattr(module, "_apply_gate") and not hasattr(module, "_grouptile_is_patched")
    )


def is_patched(module: Any) -> bool:
    return "_grouptile_is_patched" in module.__dict__


def is_mlp(layer: Any) -> bool:
    return hasattr(layer, "_grouptile_linears")


def is_layer(module: Any) -> bool:
    return is_experts(module) or is_patched(module)


def uses_grouptile(layer: Any) -> bool:
    return is_patched(layer) or layer.config._experts_implementation == "grouptile"


def experts_of(model: Any) -> list[Any]:
    """The model's layers of routed experts. It is an error to have none."""
    layers = [module for module in model.modules() if is_experts(module)]
    if not layers:
        raise ValueError(
            f"`{type(model).__name__}` has no experts behind transformers' experts interface, "
            'so it does not support `experts_implementation="grouptile"`'
        )
    return layers


class Sizes(NamedTuple):
    groups: int
    hidden: int
    ffn: int


def sizes_of(layer: Any) -> Sizes:
    return Sizes(*like_down(layer).shape)


def like_down(layer: Any) -> torch.Tensor:
    """A tensor with the device and the unquantised type of the last weight, and its shape as `[groups, out, in]`."""
    if not is_mlp(layer):
        weight = like_plain(layer, "down_proj").detach()
        return weight.mT if is_transposed(layer) else weight
    down = unwrapped(getattr(layer, layer._grouptile_linears[-1]))
    dtype = down.weight.dtype if down.weight.itemsize > 1 else torch.float32
    return torch.empty((), dtype=dtype, device=down.weight.device).expand(1, down.out_features, down.in_features)


def device_of(layer: Any) -> torch.device:
    """Where the layer computes. accelerate keeps offloaded weights on the meta device between calls."""
    offloaded_from = getattr(getattr(layer, "_hf_hook", None), "execution_device", None)
    return torch.device(like_down(layer).device if offloaded_from is None else offloaded_from)
