"""A PyTorch function or module in the place of a layer's activation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import Module, Parameter

from .. import Bound
from .._trace.explicit import snapshot
from .._trace.traced import Traced
from ..nn._learnable import LearnableInputs
from ._activation import Activation, Value, activation_for


class TracedActivation(Activation):
    """All layers call the one function, but each has its own learnable inputs, a module's parameters among them."""

    def __init__(self, function: Callable[..., Tensor], keywords: tuple[str, ...], act: Bound) -> None:
        super().__init__(act)
        assert isinstance(act.epilogue, Traced)
        vars(self)["_function"] = function  # as a child, a module would bring its own parameters into the model
        self._keywords, self._members = keywords, act.epilogue._members
        self._is_split = (
            act.epilogue._input_axes[act.epilogue.inputs[0]][-1] == "col" or act.epilogue._pairs is not None
        )

    def forward(self, device: torch.device | Tensor) -> Any:  # type: ignore[override]
        """The function with this layer's inputs, for `moe` to trace."""
        if isinstance(device, Tensor):
            return super().forward(device)
        values = LearnableInputs.forward(self)
        keywords = {name: values[name] for name in self._keywords}
        if not self._members:
            return partial(self._function, **keywords)
        tensors: dict[str, Tensor] = {}
        for name, member in self._members.items():
            whole = tensors[member.path] if member.path in tensors else member.tensor_in(self._function)
            if name not in values:
                tensors[member.path] = whole.to(device)
            elif member.element is None:
                tensors[member.path] = values[name].view(whole.shape)
            else:
                whole = whole if member.path in tensors else torch.zeros_like(whole, device=device).to(values[name])
                tensors[member.path] = whole.select_scatter(values[name].view(()), 0, member.element)
        return partial(_call_on_product if self._is_split else _call_on_halves, self._function, tensors, keywords)

    def current(self) -> Bound:
        return _fixed(_epilogue_of(self._function, self._keywords))


def _call_on_product(module: Module, tensors: dict[str, Tensor], keywords: dict[str, Tensor], x: Tensor) -> Any:
    return functional_call(module, tensors, (x,), keywords)


def _call_on_halves(
    module: Module, tensors: dict[str, Tensor], keywords: dict[str, Tensor], gate: Tensor, up: Tensor
) -> Any:
    return functional_call(module, tensors, (gate, up), keywords)


def traced_activation_for(layer: Any, function: Callable[..., Tensor], learnable: Mapping[str, Value]) -> Activation:
    """`learnable` gives keyword-only parameters their first values, and a module's parameters give their own."""
    epilogue = _epilogue_of(function, tuple(learnable))
    own = {name: member.of(function).detach() for name, member in epilogue._members.items()}
    own = {name: value.squeeze() for name, value in own.items() if _is_parameter(epilogue, name)}
    make = partial(TracedActivation, function, tuple(learnable))
    return activation_for(layer, _fixed(epilogue), own | dict(learnable), make)


def _is_parameter(epilogue: Traced, name: str) -> bool:
    return isinstance(epilogue._members[name].tensor_in(epilogue._module), Parameter)


def _fixed(epilogue: Traced) -> Bound:
    """With a module's buffers bound."""
    return epilogue(**{name: None for name in epilogue._members if _is_parameter(epilogue, name)})


def _epilogue_of(function: Callable[..., Tensor], keywords: tuple[str, ...]) -> Traced:
    """The text for the model's config, which has one for training and evaluation alike."""
    epilogue = snapshot(function, keywords)
    modules = list(function.modules()) if isinstance(function, Module) else []
    try:
        for module in modules:
            module.training = not module.training
        if modules and str(snapshot(function, keywords)) != str(epilogue):
            raise ValueError(
                f"`{epilogue.name}` differs between training and evaluation, and a model's config can record only "
                "one activation; pass `gt.trace(module)` to use its present mode in both"
            )
    finally:
        for module in modules:
            module.training = not module.training
    return epilogue
