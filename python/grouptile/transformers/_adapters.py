"""The factors of PEFT's LoRA layers, as `gt.LoRA` takes them. Nothing here imports PEFT."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from .._core import compat
from .._weights import LoRA, Weight

Adapter = tuple[Tensor, Tensor, float]  # `a`, `b` and `scale`


def adapted(base: Weight, adapters: Iterable[Adapter]) -> Weight:
    for a, b, scale in adapters:
        base = LoRA(base, a, b, scale)
    return base


def active_adapters(layer: Any, name: str, read: Callable[[Any], Any] = lambda factor: factor.weight) -> list[Adapter]:
    """What the layer's own forward would add to its base now. `name` is the layer's in an error."""
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    if layer.disable_adapters or layer.merged:
        return []
    adapters = []
    for adapter in layer.active_adapters:
        if adapter in layer.lora_A:
            if reason := _objection(layer, adapter):
                raise ValueError(f"grouptile cannot run the adapter `{adapter}` on {name}, which has {reason}")
            adapters.append((read(layer.lora_A[adapter]), read(layer.lora_B[adapter]), layer.scaling[adapter]))
    return adapters


def _objection(layer: Any, adapter: str) -> str | None:
    a, b, dropout = layer.lora_A[adapter], layer.lora_B[adapter], layer.lora_dropout[adapter]
    if adapter in layer.lora_variant:
        return f"the variant `{type(layer.lora_variant[adapter]).__name__}`"
    if b.bias is not None:
        return "`lora_bias=True`"
    if type(dropout) not in (nn.Identity, nn.Dropout):
        return f"a `{type(dropout).__name__}` as its `lora_dropout`"
    if is_dropping(dropout):
        return f"`lora_dropout={dropout.p}`"
    if has_hooks(a) or has_hooks(b) or has_hooks(dropout):
        return "hooks on `lora_A`, `lora_B` or `lora_dropout`"
    return None


def is_dropping(module: Any) -> bool:
    return isinstance(module, nn.Dropout) and module.training and module.p > 0


def has_hooks(module: Any) -> bool:
    """Whether it has any that must run if its weight is used. accelerate's only move the input, unless they offload."""
    if compat.has_registered_hooks(module):
        return True
    hook = module.__dict__.get("_hf_hook")
    return hook is not None and (type(hook).__name__ != "AlignDevicesHook" or hook.offload)
