"""The forward of an experts module, as one `moe` over views of its weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch._dynamo.comptime import comptime

import grouptile as gt

from ._activation import has_epilogue
from ._comparison import compare_with_own_forward
from ._weights import Weight, plain_weight, precision_for, weight_names, weight_of

# No flag says what an activation or a gate computes, so each is known by its full name. A subclass is not.
_DEFAULT_GATE = "transformers.integrations.moe._default_apply_gate"
_GPT_OSS_GATE = "transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts._apply_gate"
_FP8_GATE = "transformers.integrations.finegrained_fp8.FP8Experts._apply_gate"  # the default, but for a `limit`
_GATED = {
    "torch.nn.functional.silu": "swiglu",
    "torch.nn.modules.activation.SiLU": "swiglu",
    "torch.nn.modules.activation.ReLU": "reglu",
    "transformers.activations.SiLUActivation": "swiglu",
    "transformers.activations.GELUActivation": "geglu",
}
_PLAIN = {
    "torch.nn.modules.activation.SiLU": "silu",
    "torch.nn.modules.activation.ReLU": "relu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.ReLUSquaredActivation": "srelu",
}

# For each module that has passed the check: its `_activation_parts` then, and the `_built_in` that they stand for.
_checked: WeakKeyDictionary[nn.Module, tuple[object, gt.Epilogue | None]] = WeakKeyDictionary()


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """What transformers calls in place of an experts module's own forward."""
    if torch.compiler.is_dynamo_compiling():
        built_in = _built_in(module)
        comptime(_check_while_tracing)
    else:
        built_in = _checked_built_in(module)
    # `act_fn` is called, not read, as sharding, offloading and PEFT supply its parameters during the call.
    act = module.act_fn(hidden_states.device) if built_in is None else built_in
    precision = module.__dict__.get("_grouptile_precision")
    return _moe(module, weight_of, act, precision, hidden_states, top_k_index, top_k_weights)


def _moe(
    module: Any,
    read: Callable[[Any, str], Weight],
    act: gt.Epilogue | gt.Bound,
    precision: str | None,
    tokens: Tensor,
    ids: Tensor,
    weights: Tensor,
) -> Tensor:
    if act is gt.clamped_swiglu:  # gpt-oss's own gate; one from `set_activation` arrives bound
        act = gt.clamped_swiglu(alpha=module.alpha, limit=module.limit)
    first, second = weight_names(module)
    w1, w2 = read(module, first), read(module, second)
    y: Tensor = gt.moe(
        tokens,
        w1,
        w2,
        ids,
        weights,
        act,
        bias1=getattr(module, f"{first}_bias") if module.has_bias else None,
        bias2=module.down_proj_bias if module.has_bias else None,
        pairs="interleave:1" if module.has_gate and not module.is_concatenated else "halves",
        precision=precision or precision_for(w1),
    )
    return y


def _checked_built_in(module: Any) -> gt.Epilogue | None:
    """`_built_in`, after a check on the module's first call and whenever its activation has been replaced."""
    parts, found = _activation_parts(module), _checked.get(module)
    if found is None or found[0] != parts:
        found = _checked[module] = parts, _check(module)
    return found[1]


def _activation_parts(module: Any) -> object:
    attributes = module.__dict__
    return module._modules.get("act_fn"), attributes.get("act_fn"), attributes.get("_apply_gate")


def _check(module: Any) -> gt.Epilogue | None:
    """Refuses a module that computes anything but `_moe`, and returns its `_built_in`."""
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError(
            f"`{type(module).__name__}` normalises each expert's output (`has_post_expert_norm`), "
            "which grouptile cannot do; choose another `experts_implementation`"
        )
    built_in = _built_in(module)
    # The comparison puts SiLU in the place of an epilogue, which the module's own forward cannot run.
    act = built_in or (gt.swiglu if module.has_gate else gt.silu)
    compare_with_own_forward(module, lambda small, *routed: _moe(small, plain_weight, act, None, *routed))
    return built_in


def _check_while_tracing(context: Any) -> None:
    """Runs outside the graph and adds no guard. Dynamo's public `assume_constant_result` takes no module."""
    _checked_built_in(context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().value)


# Dynamo cannot trace the names of a function.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _full_name(thing: Any) -> str:
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{named.__module__}.{named.__qualname__}"


def _built_in(module: Any) -> gt.Epilogue | None:
    """The built-in epilogue for the module's own activation and gate, or `None` after `set_activation`."""
    if has_epilogue(module):
        return None
    act_fn = getattr(module, "act_fn", None)
    owner = module if "_apply_gate" in module.__dict__ else type(module)
    gate = _full_name(owner._apply_gate) if module.has_gate else _DEFAULT_GATE
    if gate == _GPT_OSS_GATE:
        return gt.clamped_swiglu
    if gate == _FP8_GATE and module.limit is None:
        gate = _DEFAULT_GATE
    known = _GATED if module.has_gate else _PLAIN
    name = _full_name(type(act_fn) if isinstance(act_fn, nn.Module) else act_fn)
    if gate != _DEFAULT_GATE or name not in known:
        unknown = f"activation `{name}`" if gate == _DEFAULT_GATE else f"gate `{gate}`"
        raise ValueError(
            f"grouptile does not know the {unknown} of `{type(module).__name__}`; "
            "write it as an epilogue and pass that to `grouptile.transformers.set_activation`"
        )
    built_in: gt.Epilogue = getattr(gt, known[name])
    return built_in
