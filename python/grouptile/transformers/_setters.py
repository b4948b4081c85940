"""Changes how a model's experts and MLPs run: through grouptile, with another activation, or in a precision."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from .. import Epilogue
from .._trace.calls import Act, is_function
from . import _config, _patch
from ._activation import Value, activation_for, install
from ._layers import experts_of, is_experts, is_layer, is_patched
from ._traced import traced_activation_for


def patch(model: Any, *, exclude: Iterable[str] = ()) -> list[str]:
    """Runs a model's routed experts, shared experts and gated dense MLPs through grouptile, and returns their names.

    `model` may also be a part of one. `exclude` has patterns, such as `"*.visual.*"`, for the names of modules to leave
    as they are. Any other that grouptile cannot run is an error, after which the model is as it was.
    """
    patterns = [exclude] if isinstance(exclude, str) else list(exclude)
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name, _ in model.named_modules()):
            raise ValueError(f"`exclude` has {pattern!r}, which is the name of no module of `{type(model).__name__}`")

    def is_wanted(name: str) -> bool:
        return not any(fnmatchcase(name, each) or fnmatchcase(name, f"{each}.*") for each in patterns)

    def refusal(name: str, module: Any, reason: object) -> ValueError:
        return ValueError(f"cannot patch `{name}`, a `{type(module).__name__}`, so name it in `exclude`: {reason}")

    names_of, patches = {module: name for name, module in model.named_modules()}, {}
    for name, module in _patch.candidates(model).items():
        if is_wanted(names_of[layer := _patch.layer_of(module)]) and not is_patched(layer):
            try:
                if change := _patch.patch_for(module):
                    patches[module] = change
            except Exception as cause:
                raise refusal(name, module, cause) from cause
    for name, module, reason in _patch.others(model, [*patches, *filter(is_patched, names_of)]):
        if is_wanted(name):
            raise refusal(name, module, reason)
    routed = {name: module for name, module in model.named_modules() if is_experts(module)}
    if any(map(is_wanted, routed)):
        if left_out := [name for name in routed if not is_wanted(name)]:
            raise ValueError(f"`exclude` has `{left_out[0]}`, but routed experts share one implementation")
        _select(model, list(routed.values()))
    for module, change in patches.items():
        change(module)
    names = [name for name, module in model.named_modules() if is_layer(module) and is_wanted(name)]
    if not names:
        raise ValueError(f"`{type(model).__name__}` has no experts and no gated MLPs to patch")
    return names


def set_activation(
    model: Any, act: Act | str | os.PathLike[str], *, learnable: Mapping[str, Value] | None = None
) -> list[nn.Parameter]:
    """Gives all of a model's routed experts and patched MLPs the activation `act`, and selects grouptile.

    `model` may also be a part of one, such as a decoder layer. `act` is an epilogue, a `.gt` file, a function
    or a module.

    `learnable` gives inputs of `act` their first values. Each becomes a parameter of every experts module, named
    `act_fn.NAME` and shaped by its axes. They are returned. The config records the change, so `from_pretrained`
    restores it. After an error the model is as it was.
    """
    act = Epilogue.load(act) if isinstance(act, (str, os.PathLike)) else act
    layers = _layers(model)
    make: Any = traced_activation_for if is_function(act) else activation_for
    activations = [make(layer, act, learnable or {}) for layer in layers]
    _select(model, layers)
    for layer, activation in zip(layers, activations):
        install(activation, layer)
    _record(model)
    return [parameter for activation in activations for parameter in activation.parameters()]


def set_precision(model: Any, precision: str | None) -> None:
    """Runs a model's routed experts and patched MLPs in a `precision` of `moe`'s, or in none, and selects grouptile.

    `model` may also be a part of one. The config records the change, so `from_pretrained` restores it.
    """
    _config.check_precision(precision)
    layers = _layers(model)
    _select(model, layers)
    for layer in layers:
        layer._grouptile_precision = precision
    _record(model)


def _is_whole(model: Any) -> bool:
    return hasattr(model, "set_experts_implementation")


def _layers(model: Any) -> list[Any]:
    layers = list(filter(is_layer, model.modules())) or experts_of(model)
    if not _is_whole(model) and any(map(_is_whole, model.modules())):
        raise TypeError(f"`model` is a {type(model).__name__} around a transformers model; expected the model itself")
    return layers


def _select(model: Any, layers: list[Any]) -> None:
    """Layers share their config, so a part selects grouptile for the others too."""
    layers = list(filter(is_experts, layers))
    if layers and _is_whole(model):
        model.set_experts_implementation("grouptile")
    for layer in layers:
        layer.config._experts_implementation_internal = "grouptile"


def _record(model: Any) -> None:
    """A part cannot see the other layers, so its change is recorded when the model is saved."""
    if _is_whole(model):
        _config.record(model)
