"""Changes the activation or the precision of a model's experts."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from torch import nn

from .. import Epilogue
from .._trace.calls import Act, is_function
from . import _config
from ._activation import Value, activation_for, install
from ._layers import experts_of
from ._traced import traced_activation_for


def set_activation(
    model: Any, act: Act | str | os.PathLike[str], *, learnable: Mapping[str, Value] | None = None
) -> list[nn.Parameter]:
    """Gives all of a model's routed experts the activation `act`, and selects grouptile.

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
    """Runs all of a model's routed experts in a `precision` of `moe`'s, or in none, and selects grouptile.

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
    layers = experts_of(model)
    if not _is_whole(model) and any(map(_is_whole, model.modules())):
        raise TypeError(f"`model` is a {type(model).__name__} around a transformers model; expected the model itself")
    return layers


def _select(model: Any, layers: list[Any]) -> None:
    """Layers share their config, so a part selects grouptile for the others too."""
    if _is_whole(model):
        model.set_experts_implementation("grouptile")
    for layer in layers:
        layer.config._experts_implementation_internal = "grouptile"


def _record(model: Any) -> None:
    """A part cannot see the other layers, so its change is recorded when the model is saved."""
    if _is_whole(model):
        _config.record(model)
