"""The parameters of an activation, which stay float32 beside 16-bit weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from .._epilogue import Value
from ._fsdp import OwnDtype, placed_like

_Self = TypeVar("_Self", bound="LearnableInputs")


def learnable_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of a learnable input beside weights of `dtype`. In 16 bits, an optimiser's step would round to zero."""
    return torch.float64 if dtype == torch.float64 else torch.float32


class LearnableInputs(OwnDtype):
    """A module whose parameters are inputs of an epilogue. No conversion or loaded state makes them 16-bit.

    Call the module to read them, since sharding and offloading bring parameters in from its hooks.
    """

    def __init__(self) -> None:
        super().__init__()
        self._initial: dict[str, Value] = {}

    def add_input(self, name: str, shape: list[int], initial: Value, like: Tensor) -> None:
        """Adds a parameter beside the weight `like`. `initial` is a number, or a tensor that broadcasts to `shape`."""
        self._initial[name] = initial.detach().clone() if isinstance(initial, Tensor) else initial
        self._register(name, Parameter(torch.empty(shape, dtype=learnable_dtype(like.dtype), device=like.device)))
        self._reset(name)

    def _register(self, name: str, parameter: Parameter) -> None:
        self.register_parameter(name, parameter)

    def reset_parameters(self) -> None:
        """Gives each input its initial value."""
        for name in self._initial:
            self._reset(name)

    @torch.no_grad()
    def _reset(self, name: str) -> None:
        parameter, initial = getattr(self, name), self._initial[name]
        if not isinstance(initial, Tensor):
            parameter.fill_(initial)
        elif not parameter.is_meta:
            if initial.is_meta:
                raise ValueError(
                    f"the initial value of `{name}` is on the meta device, so it has no data; "
                    'make that tensor with `device="cpu"`'
                )
            parameter.copy_(placed_like(parameter, initial.expand(parameter.shape)))

    def forward(self) -> dict[str, Tensor]:
        """Each input's value, by name."""
        values: dict[str, Tensor] = {name: getattr(self, name) for name in self._parameters}
        # FSDP frees the parameters of a group of their own as soon as this returns.
        return {name: value.clone() for name, value in values.items()} if self._has_own_group else values

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        narrowed = []

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted.dtype in (tensor.dtype, learnable_dtype(converted.dtype)):
                return converted
            narrowed.append(tensor)
            return tensor.to(converted.device, torch.float32)

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        if narrowed:
            self._leave_fsdp_group()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        for name in self._parameters:
            parameter, stored = getattr(self, name), state_dict.get(prefix + name)
            if isinstance(stored, Tensor):
                if not stored.ndim and parameter.shape == (1,):  # a scalar, to which FSDP has added a dimension
                    stored = placed_like(parameter, stored.view(1))
                state_dict[prefix + name] = stored.to(learnable_dtype(stored.dtype))  # for `assign=True`
        super()._load_from_state_dict(state_dict, prefix, *others)
