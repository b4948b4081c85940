"""`experts_implementation="grouptile"` for Hugging Face transformers. Importing this module registers it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import grouptile as gt

from ._epilogue import Bound, Epilogue, Value, bound
from ._launch import Settings

__all__ = ["Activation", "experts_forward", "set_activation", "set_precision"]

# No flag says what an activation or a gate computes, so each is known by its full name. A subclass is not.
_DEFAULT_GATE = "transformers.integrations.moe._default_apply_gate"
_GPT_OSS_GATE = "transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts._apply_gate"
_GATED = {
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


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The forward of an experts module, as one `moe` over views of its weights."""
    act = _activation_of(module)
    first = _first_weight(module)
    w1, w2 = getattr(module, first), module.down_proj
    y: Tensor = gt.moe(
        hidden_states,
        w1.mT if module.is_transposed else w1,
        w2.mT if module.is_transposed else w2,
        top_k_index,
        top_k_weights,
        act,
        bias1=getattr(module, f"{first}_bias") if module.has_bias else None,
        bias2=module.down_proj_bias if module.has_bias else None,
        pairs="interleave:1" if module.has_gate and not module.is_concatenated else "halves",
        precision=getattr(module, "_grouptile_precision", None),
    )
    return y


def _first_weight(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


# Dynamo cannot trace the names of a function.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _full_name(thing: Any) -> str:
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{named.__module__}.{named.__qualname__}"


def _activation_of(module: Any) -> Epilogue | Bound:
    act_fn = getattr(module, "act_fn", None)
    if isinstance(act_fn, Activation):
        return act_fn.bound()
    owner = module if "_apply_gate" in module.__dict__ else type(module)
    gate = _full_name(owner._apply_gate) if module.has_gate else _DEFAULT_GATE
    if gate == _GPT_OSS_GATE:
        return gt.clamped_swiglu(alpha=module.alpha, limit=module.limit)
    known = _GATED if module.has_gate else _PLAIN
    name = _full_name(type(act_fn) if isinstance(act_fn, nn.Module) else act_fn)
    if gate != _DEFAULT_GATE or name not in known:
        unknown = f"activation `{name}`" if gate == _DEFAULT_GATE else f"gate `{gate}`"
        raise ValueError(
            f"grouptile does not know the {unknown} of `{type(module).__name__}`; "
            "write it as an epilogue and pass that to `grouptile.transformers.set_activation`"
        )
    built_in: Epilogue = getattr(gt, known[name])
    return built_in


class Activation(nn.Module):
    """An epilogue as the `act_fn` of an experts module. Its parameters are the epilogue's learnable inputs."""

    def __init__(self, act: Bound, learnable: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._act = act
        for name, initial in learnable.items():
            self.register_parameter(name, nn.Parameter(initial))

    def bound(self) -> Bound:
        return Bound(self._act.epilogue, self._act.inputs | {name: getattr(self, name) for name in self._parameters})

    def forward(self, product: Tensor) -> NoReturn:
        """Only the other implementations call this, and they cannot run an epilogue."""
        raise RuntimeError(f'the activation `{self._act.epilogue.name}` needs `experts_implementation="grouptile"`')

    def extra_repr(self) -> str:
        return self._act.epilogue.name


def set_activation(
    model: Any, act: Epilogue | Bound | str | os.PathLike[str], *, learnable: Mapping[str, Value] | None = None
) -> list[nn.Parameter]:
    """Gives all of a model's routed experts the activation `act`, an epilogue or a `.gt` file, and selects grouptile.

    `learnable` gives inputs of `act` their first values. Each becomes a parameter of every experts module, named
    `act_fn.NAME` and shaped by its axes. They are returned. After an error the model is as it was.
    """
    act = bound(Epilogue.load(act) if isinstance(act, (str, os.PathLike)) else act)
    if len(act.epilogue.outputs) > 1:
        raise ValueError(f"`{act.epilogue.name}` has several outputs, and transformers has a place for one")
    layers = _experts_of(model)
    activations = [_fitted(act, learnable or {}, layer) for layer in layers]
    model.set_experts_implementation("grouptile")
    for layer, activation in zip(layers, activations):
        layer.act_fn = activation
        layer._apply_gate = activation.forward  # or another implementation would run gpt-oss's old gate unnoticed
    return [parameter for activation in activations for parameter in activation.parameters()]


def set_precision(model: Any, precision: str | None) -> None:
    """Runs all of a model's routed experts in a `precision` of `moe`'s, or in none, and selects grouptile."""
    Settings.of(gt.swiglu, "halves", None, None, precision)  # refuses an unknown one
    layers = _experts_of(model)
    model.set_experts_implementation("grouptile")
    for layer in layers:
        layer._grouptile_precision = precision


def _experts_of(model: Any) -> list[Any]:
    layers = [module for module in model.modules() if hasattr(module, "has_gate") and hasattr(module, "_apply_gate")]
    if not layers:
        raise ValueError(f"`{type(model).__name__}` has no experts behind transformers' experts interface")
    return layers


def _fitted(act: Bound, learnable: Mapping[str, Value], layer: Any) -> Activation:
    """`act` with parameters of the sizes that `layer` gives its axes."""
    axes = act.epilogue._input_axes
    product, needed = act.epilogue.inputs[0], "2*col" if layer.has_gate else "col"
    if axes[product][-1] != needed:
        kind = "gated" if layer.has_gate else "not gated"
        raise ValueError(
            f"`{type(layer).__name__}` is {kind}, so `{act.epilogue.name}` needs `{product}[row, {needed}]`"
        )

    weight = layer.down_proj
    cols = weight.shape[1 if layer.is_transposed else 2]
    sizes = {"group": weight.shape[0], "col": cols, "2*col": 2 * cols}
    act.epilogue(**learnable)  # refuses a name that is no input
    initial = {}
    for name, value in learnable.items():
        if name in act.inputs:
            raise ValueError(f"`{name}` is learnable and also bound in `act`; keep one")
        if "row" in axes[name]:
            raise ValueError(f"`{name}` varies by row, so it cannot be learnable")
        # FSDP shards no parameter without a dimension.
        initial[name] = weight.new_empty([sizes[axis] for axis in axes[name]] or [1])
        try:
            initial[name].copy_(torch.as_tensor(value, dtype=torch.float64).detach())
        except RuntimeError:
            raise ValueError(f"the first value of `{name}` does not broadcast to {list(initial[name].shape)}") from None
    return Activation(act, initial)


ALL_EXPERTS_FUNCTIONS.register("grouptile", experts_forward)
