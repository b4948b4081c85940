"""The further outputs of an activation, for which transformers' models have no place."""

from __future__ import annotations

import warnings
from typing import Any, cast

import torch
from torch import Tensor

from .._core import compat
from ._activation import has_epilogue
from ._layers import is_layer


def further_outputs(model: torch.nn.Module) -> dict[str, dict[str, Tensor]]:
    """What each layer's activation gave beside its first output in the layer's last call, by layer and by name."""
    layers: list[tuple[str, Any]] = [(name, each) for name, each in model.named_modules() if is_layer(each)]
    return {name: dict(each.act_fn._outputs) for name, each in layers if has_epilogue(each) and each.act_fn._outputs}


def keep(layer: Any, results: Any) -> Tensor:
    """Keeps all but the first of `moe`'s results, and returns that. A checkpoint's second run changes nothing."""
    activation, (y, *further) = layer.act_fn, results
    kept, outputs = activation._outputs, dict(zip(activation._act.epilogue.outputs[1:], further))
    if torch.compiler.is_dynamo_compiling() or compat.backward_pass() < 0:
        kept.update(outputs)
    elif lost := [name for name, old in kept.items() if _has_gradient(outputs[name]) and not _has_gradient(old)]:
        message = f"no gradient flows from the activation's output `{lost[0]}` under reentrant checkpointing"
        warnings.warn(f"{message}; pass `use_reentrant=False`, or `detach` it in the epilogue", stacklevel=2)
    return cast(Tensor, y)


def _has_gradient(output: object) -> bool:
    return isinstance(output, Tensor) and output.requires_grad
