"""The forward of an experts module, as one `moe` over views of its weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch._dynamo.comptime import comptime

import grouptile as gt

from .._core import compat
from .._trace.calls import Act
from .._trace.recording import groups_of
from .._weights import Weight
from ._activation import check_sharding, has_epilogue
from ._adapters import Adapter, adapted
from ._comparison import compare_with_own_forward
from ._outputs import keep
from ._weights import plain_weight, precision_for, weight_names, weight_of

Adapters = Mapping[str, Sequence[Adapter]]  # by the name of the weight

# For each module that has passed the check: its `_activation_parts` then.
_checked: WeakKeyDictionary[nn.Module, object] = WeakKeyDictionary()


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, adapters: Adapters | None = None
) -> Tensor:
    """What transformers calls in place of an experts module's own forward. `adapters` come from PEFT's wrappers."""
    if torch.compiler.is_dynamo_compiling():
        comptime(_check_while_tracing)
    else:
        _check_once(module)
    precision = module.__dict__.get("_grouptile_precision")
    return routed(module, hidden_states, top_k_index, top_k_weights, weight_of, precision, adapters)


def routed(
    module: Any,
    tokens: Tensor,
    ids: Tensor,
    weights: Tensor,
    read: Callable[[Any, str], Weight] = plain_weight,
    precision: str | None = None,
    adapters: Adapters | None = None,
) -> Tensor:
    first, second = weight_names(module)
    w1, w2 = read(module, first), read(module, second)
    y = gt.moe(
        tokens if precision else _cast_for(w1, tokens),
        adapted(w1, adapters.get(first, ())) if adapters else w1,
        adapted(w2, adapters.get(second, ())) if adapters else w2,
        ids,
        weights,
        _activation(module, tokens.device),
        bias1=getattr(module, f"{first}_bias") if module.has_bias else None,
        bias2=module.down_proj_bias if module.has_bias else None,
        post=partial(_norm, module) if module.__dict__.get("has_post_expert_norm") else None,
        pairs="interleave:1" if module.has_gate and not module.is_concatenated else "halves",
        precision=precision or precision_for(w1),
    )
    output: Tensor = y if isinstance(y, Tensor) else keep(module, y)
    return output if output.dtype == tokens.dtype else output.to(tokens.dtype)


def _cast_for(weight: Weight, tokens: Tensor) -> Tensor:
    """The tokens in the type of plain weights, as `grouped_mm` takes them. Under autocast, `moe` casts both."""
    if not isinstance(weight, Tensor) or tokens.dtype == weight.dtype:
        return tokens
    is_autocast = not tokens.is_meta and torch.is_autocast_enabled(tokens.device.type)
    return tokens if is_autocast else tokens.to(weight.dtype)


def _activation(module: Any, device: torch.device) -> Act:
    """The one from `set_activation`, or else what transformers' own implementations call, for `moe` to trace."""
    if has_epilogue(module):  # called, not read, as sharding, offloading and PEFT supply its parameters in the call
        return cast(Act, module.act_fn(device))
    return cast(Act, module._apply_gate if module.has_gate else module.act_fn)


def _norm(module: Any, y: Tensor) -> Any:
    return module._apply_post_expert_norm(y, groups_of(y))


def _check_once(module: Any) -> None:
    """Refuses a module that computes anything but `routed`, on its first call and after its activation is replaced."""
    if _checked.get(module) != (parts := _activation_parts(module)):
        if has_epilogue(module):
            check_sharding(module)
        compare_with_own_forward(module, routed)
        _checked[module] = parts


def _activation_parts(module: Any) -> object:
    attributes = module.__dict__
    return module._modules.get("act_fn"), attributes.get("act_fn"), attributes.get("_apply_gate")


def _check_while_tracing(context: Any) -> None:
    """Runs outside the graph and adds no guard. Dynamo's public `assume_constant_result` takes no module."""
    _check_once(compat.dynamo_local(context, "module").value)
