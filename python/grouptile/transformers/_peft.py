"""Everything that grouptile changes in PEFT, so that `target_parameters` on experts becomes `gt.LoRA`.

PEFT's `ParamWrapper` merges its adapters into the weight for the length of each call. Around experts that grouptile
runs, it passes the factors on as a keyword argument instead. Any other wrapper is unchanged.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any
from weakref import WeakSet

import torch
import wrapt
from torch import Tensor, nn
from torch._dynamo.comptime import comptime

from .._core import compat
from ._adapters import active_adapters
from ._comparison import on_new_thread
from ._layers import is_experts, is_mlp, is_patched, uses_grouptile
from ._linears import has_other_forward, own_forward_key
from ._llama4 import rows_forward
from ._weights import DEQUANTIZE_ADVICE, is_quantized, is_transposed, like_plain, weight_names

Method = Callable[..., Any]

_checked: WeakSet[nn.Module] = WeakSet()  # wrappers whose layout is the one that we read


def extend_wrappers(lora_layer: Any) -> None:
    if not hasattr(lora_layer, "ParamWrapper"):  # a PEFT from before `target_parameters`
        return
    base = lora_layer.ParamWrapper
    merging_forward = base.forward

    @wraps(merging_forward)  # Dynamo cannot trace wrapt's wrappers
    def forward(wrapper: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not _takes_factors(wrapper) or "adapter_names" in kwargs:  # which PEFT refuses
            return merging_forward(wrapper, x, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            comptime(_check_while_tracing)
        else:
            _check_once(wrapper)
        adapters = dict(kwargs.pop("adapters", {}))
        for a, b, scale in active_adapters(wrapper, _name(wrapper)):
            a, b = _as_stored(wrapper, a, b)
            adapter = (b.mT, a.mT, scale) if is_transposed(wrapper.get_base_layer()) else (a, b, scale)
            adapters[wrapper.parameter_name] = (*adapters.get(wrapper.parameter_name, ()), adapter)
        return wrapper.base_layer(x, *args, adapters=adapters, **kwargs)

    base.forward = forward
    stored_parameter = base.get_param

    @wraps(stored_parameter)
    def get_param(wrapper: Any) -> Any:
        """Adapters take their shape and type from this."""
        if _is_quantized(wrapper):
            return like_plain(wrapper.get_base_layer(), wrapper.parameter_name)
        return stored_parameter(wrapper)

    base.get_param = get_param

    @wrapt.patch_function_wrapper(base, "merge")
    def merge(method: Method, wrapper: Any, args: Any, kwargs: Any) -> Any:
        if _is_quantized(wrapper):
            raise ValueError(f"{_name(wrapper)} is quantised, so no adapter can be merged into it; {DEQUANTIZE_ADVICE}")
        return method(*args, **kwargs)


def extend_tuners(tuners_utils: Any) -> None:
    if not hasattr(tuners_utils.BaseTuner, "_inject_parameters"):
        return

    @wrapt.patch_function_wrapper(tuners_utils.BaseTuner, "_inject_parameters")
    def inject(method: Method, _: Any, args: Any, kwargs: Any) -> Any:
        """Lets PEFT find gpt-oss's MXFP4 weights under their plain names, so that an adapter fits either model."""
        layers = filter(is_experts, (kwargs["model"] if "model" in kwargs else args[1]).modules())
        packed = [(each, name) for each in layers for name in weight_names(each) if hasattr(each, f"{name}_blocks")]
        for layer, name in packed:
            layer._parameters[name] = nn.Parameter(like_plain(layer, name), requires_grad=False)
        try:
            return method(*args, **kwargs)
        finally:
            for layer, name in packed:
                del layer._parameters[name]


def _is_ours(wrapper: Any) -> bool:
    layer = wrapper.get_base_layer()
    is_routed = is_experts(layer) or (is_patched(layer) and not is_mlp(layer))
    return is_routed and uses_grouptile(layer) and wrapper.parameter_name in weight_names(layer)


def _takes_factors(wrapper: Any) -> bool:
    """A subclass's forward or a replaced one might drop the factors, or read the weight itself."""
    if not _is_ours(wrapper):
        return False
    layer = wrapper.get_base_layer()
    if is_patched(layer):
        return getattr(layer.__dict__.get(own_forward_key(layer)), "func", None) is rows_forward
    return hasattr(type(layer).forward, "__wrapped__") and not has_other_forward(layer)


def _is_quantized(wrapper: Any) -> bool:
    return _is_ours(wrapper) and is_quantized(wrapper.get_base_layer(), wrapper.parameter_name)


def _name(wrapper: Any) -> str:
    return f"`{wrapper.parameter_name}` of `{type(wrapper.get_base_layer()).__name__}`"


def _as_stored(wrapper: Any, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Each expert's factors, such that `b @ a` has the parameter's shape.

    `lora_A` is `[experts * rank, in]` and `lora_B` is `[out, rank * experts]`. The parameter is `[experts, in, out]`,
    unless the wrapper has swapped those two, as it can since PEFT 0.19.
    """
    a, b = a.unflatten(0, (wrapper.num_experts, -1)), b.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    return (a, b) if getattr(wrapper, "_did_swap_in_out_features", False) else (b.mT, a.mT)


def _check_once(wrapper: Any) -> None:
    if wrapper not in _checked:
        try:
            on_new_thread(_compare_layout, wrapper)
        except Exception as cause:
            raise ValueError(
                f"grouptile does not know how this release of PEFT lays out `lora_A` and `lora_B` for "
                f"{_name(wrapper)}; use PEFT 0.22, or another `experts_implementation`"
            ) from cause
        _checked.add(wrapper)


def _compare_layout(wrapper: Any) -> None:
    """Compares `_as_stored` with the change that a copy of the wrapper would merge, for small whole numbers."""
    small, rank = copy.copy(wrapper), 2
    small.num_experts = min(wrapper.num_experts, 3)
    ranks = rank * small.num_experts
    a, b = (torch.arange(ranks * size, dtype=torch.float32) for size in (5, 7))
    a, b = a.view(ranks, 5), b.view(7, ranks)
    ours = torch.matmul(*reversed(_as_stored(small, a, b)))
    base, lora_a, lora_b = nn.Module(), nn.Module(), nn.Module()
    vars(base)[wrapper.parameter_name], lora_a.weight, lora_b.weight = ours, a, b
    vars(small).update(base_layer=base, lora_A={"": lora_a}, lora_B={"": lora_b}, scaling={"": 2.0}, r={"": rank})
    torch.testing.assert_close(small.get_delta_weight("").expand_as(ours), 2 * ours)


def _check_while_tracing(context: Any) -> None:
    _check_once(compat.dynamo_local(context, "wrapper").value)
