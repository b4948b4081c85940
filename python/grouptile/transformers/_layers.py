"""The layers of a model that are behind transformers' experts interface."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ._weights import like_plain


def is_experts(module: Any) -> bool:
    return hasattr(module, "has_gate") and hasattr(module, "_apply_gate")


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
    groups, rows, cols = like_plain(layer, "down_proj").shape
    return Sizes(groups, cols, rows) if layer.is_transposed else Sizes(groups, rows, cols)


def device_of(layer: Any) -> torch.device:
    """Where the layer computes. accelerate keeps offloaded weights on the meta device between calls."""
    offloaded_from = getattr(getattr(layer, "_hf_hook", None), "execution_device", None)
    return torch.device(like_plain(layer, "down_proj").device if offloaded_from is None else offloaded_from)
