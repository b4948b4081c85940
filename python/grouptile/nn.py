"""Modules that own their weights."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ._epilogue import Bound, Epilogue, Value, bound
from ._expert import expert_mlp
from ._launch import Settings
from ._moe import moe

__all__ = ["Experts"]

_SWIGLU = Epilogue.built_in("swiglu")


class Experts(torch.nn.Module):
    """`groups` MLPs from `hidden` to `ffn` and back, with the activation `act`.

    `learnable` maps inputs of `act` to their initial values. Each becomes a parameter in `act_inputs`, with one
    dimension for each of its axes. Numbers that are bound in `act` stay fixed. The other options are those of `moe`.
    """

    bias1: Parameter | None
    bias2: Parameter | None
    precision: str | None = None  # for a pickle that has none

    def __init__(
        self,
        groups: int,
        hidden: int,
        ffn: int,
        act: Epilogue | Bound = _SWIGLU,
        *,
        bias: bool = False,
        learnable: Mapping[str, Value] | None = None,
        pairs: str = "halves",
        deterministic: bool | None = None,
        schedule: str | None = None,
        precision: str | None = None,
        main_grad: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in {"groups": groups, "hidden": hidden, "ffn": ffn}.items():
            if not isinstance(size, int):
                raise TypeError(f"`{name}` is a {type(size).__name__}; expected an int")
            if size < 1:
                raise ValueError(f"`{name}` is {size}; expected at least 1")
        self.act, self._constants = bound(act)
        Settings.of(self.act, pairs, deterministic, schedule, precision)
        for name, value in self._constants.items():
            if not isinstance(value, numbers.Real):
                raise TypeError(f"`act` binds `{name}` to a {type(value).__name__}; expected a number, or `learnable`")
        self.groups, self.hidden, self.ffn = groups, hidden, ffn
        self.pairs, self.deterministic, self.schedule, self.main_grad = pairs, deterministic, schedule, main_grad
        self.precision = precision

        def parameter(*shape: int) -> Parameter:
            return Parameter(torch.empty(shape, device=device, dtype=dtype))

        # `ffn` counts the columns that feed `w2`, which are pairs if the first output of `act` is.
        cols, odd = divmod(ffn, 2 if "2*col" in self.act._output_axes[0] else 1)
        if odd:
            raise ValueError(f"`ffn` is {ffn}; expected an even number, as `{self.act.outputs[0]}` is a pair")
        extents = {"group": groups, "col": cols, "2*col": 2 * cols}
        n = extents[self.act._input_axes[self.act.inputs[0]][-1]]
        self.w1, self.w2 = parameter(groups, n, hidden), parameter(groups, hidden, ffn)
        self.register_parameter("bias1", parameter(groups, n) if bias else None)
        self.register_parameter("bias2", parameter(groups, hidden) if bias else None)
        self.act_inputs = torch.nn.ParameterDict()
        self._initial: dict[str, Value] = {}
        for name, value in (learnable or {}).items():
            shape = self._shape_of(name, value, extents)
            self.act_inputs[name] = parameter(*shape)
            self._initial[name] = value.detach().clone() if isinstance(value, Tensor) else value
        self.reset_parameters()

    def _shape_of(self, name: str, value: object, extents: Mapping[str, int]) -> list[int]:
        if name not in self.act.inputs[1:]:
            known = ", ".join(f"`{known}`" for known in self.act.inputs[1:]) or "no inputs"
            raise ValueError(f"`learnable` has `{name}`, but beside the product `{self.act.name}` has {known}")
        if name in self._constants:
            raise ValueError(f"`learnable` has `{name}`, which is also bound in `act`; keep one")
        if "row" in self.act._input_axes[name]:
            raise ValueError(f"`learnable` has `{name}`, which varies by row, so it cannot be a parameter")
        if not isinstance(value, Tensor | numbers.Real):
            raise TypeError(f"`learnable` gives `{name}` a {type(value).__name__}; expected a number or a tensor")
        shape = [extents[axis] for axis in self.act._input_axes[name]]
        given = list(value.shape) if isinstance(value, Tensor) else []
        if len(given) > len(shape) or any(a not in (1, b) for a, b in zip(given[::-1], shape[::-1])):
            raise ValueError(f"`learnable` gives `{name}` shape {given}; expected one that broadcasts to {shape}")
        return shape

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws each expert as `torch.nn.Linear` would, and gives the learnable inputs their initial values."""
        for weight, bias in ((self.w1, self.bias1), (self.w2, self.bias2)):
            limit = weight.shape[2] ** -0.5
            weight.uniform_(-limit, limit)
            if bias is not None:
                bias.uniform_(-limit, limit)
        for name, value in self._initial.items():
            parameter = self.act_inputs[name]
            parameter.copy_(value) if isinstance(value, Tensor) else parameter.fill_(value)

    def _arguments(self) -> dict[str, Any]:
        return {
            "act": self.act(**self._constants, **dict(self.act_inputs.items())),
            "bias1": self.bias1,
            "bias2": self.bias2,
            "pairs": self.pairs,
            "deterministic": self.deterministic,
            "schedule": self.schedule,
            "precision": self.precision,
            "main_grad": self.main_grad,
        }

    def forward(self, tokens: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Any:
        """`moe` with this module's parameters."""
        return moe(tokens, self.w1, self.w2, topk_ids, topk_weights, **self._arguments())

    def forward_sorted(self, x: Tensor, offs: Tensor, prob: Tensor | None = None) -> Any:
        """`expert_mlp` with this module's parameters, for rows that are already sorted by expert."""
        return expert_mlp(x, self.w1, self.w2, offs, prob=prob, **self._arguments())

    def extra_repr(self) -> str:
        text = f"{self.groups}, {self.hidden}, {self.ffn}, act={self.act.name}, bias={self.bias1 is not None}"
        return text if self.precision is None else f"{text}, precision={self.precision}"
