"""A layer of experts as a module."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .._core import compat
from .._epilogue import Bound, Epilogue, Value
from .._ops.experts import expert_mlp, moe
from .._runtime.layer import checked_options, layer_for
from .._trace.calls import Act, require_layout
from ._function import adopted, outline, reset_module
from ._learnable import LearnableInputs, learnable_dtype

_SWIGLU = Epilogue.built_in("swiglu")
_LEARNABLE = {"act": "learnable", "post": "post_learnable"}


class ActInputs(LearnableInputs, torch.nn.ParameterDict):
    """The learnable inputs of an epilogue in an `Experts`, by name."""

    __call__ = torch.nn.Module.__call__  # a `ParameterDict` refuses calls

    def _register(self, name: str, parameter: Parameter) -> None:
        self[name] = parameter


class Experts(torch.nn.Module):
    """`groups` MLPs from `hidden` to `ffn` and back, with the activation `act`.

    `learnable` maps inputs of `act` to their initial values. Each becomes a parameter in `act_inputs`, with one
    dimension for each of its axes, in float32 unless the weights are float64. Numbers that are bound in `act` stay
    fixed. A function or a module is kept as `act_fn`, and `learnable` names its keyword-only parameters. `post` and
    `post_learnable` are the same for an epilogue on each expert's output. The other options are those of `moe`.
    """

    bias1: Parameter | None
    bias2: Parameter | None
    post: Epilogue | None = None  # version 0.1.0 pickled none

    def __init__(
        self,
        groups: int,
        hidden: int,
        ffn: int,
        act: Act = _SWIGLU,
        *,
        bias: bool = False,
        learnable: Mapping[str, Value] | None = None,
        post: Act | None = None,
        post_learnable: Mapping[str, Value] | None = None,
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
        options = checked_options(pairs, deterministic, schedule, precision)
        self.act, self._constants = _outline("act", act, learnable, pairs)
        if post is not None:
            self.post, self._post_constants = _outline("post", post, post_learnable, pairs)
        elif post_learnable:
            raise ValueError("`post_learnable` is given without `post`")
        layer_for("moe", self.act, options, self.post)  # refuses wrong options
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
        self.act_inputs = _inputs("act", self.act, learnable, extents, self.w1)
        if self.post is not None:
            cols = hidden // 2 if "2*col" in self.post._input_axes[self.post.inputs[0]] else hidden
            extents = {"group": groups, "col": cols, "2*col": 2 * cols}
            self.post_inputs = _inputs("post", self.post, post_learnable, extents, self.w1)
        self.reset_parameters()
        self.act_fn, self.act_module = adopted(act, device)  # only now, so that a module keeps its values
        if post is not None:
            self.post_fn, self.post_module = adopted(post, device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_initial" in state:  # version 0.1.0 pickled a plain `ParameterDict`, in the weights' type
            stored, self.act_inputs = self.act_inputs, ActInputs()
            self.act_inputs._initial = vars(self).pop("_initial")
            for name, parameter in stored.items():
                parameter.data = parameter.data.to(learnable_dtype(parameter.dtype))
                self.act_inputs[name] = parameter

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws each expert as `torch.nn.Linear` would, and gives the learnable inputs their initial values."""
        for weight, bias in ((self.w1, self.bias1), (self.w2, self.bias2)):
            limit = weight.shape[2] ** -0.5
            weight.uniform_(-limit, limit)
            if bias is not None:
                bias.uniform_(-limit, limit)
        self.act_inputs.reset_parameters()
        if self.post is not None:
            self.post_inputs.reset_parameters()
        reset_module(self, "act_fn", "act_module", "post_fn", "post_module")

    def _arguments(self) -> dict[str, Any]:
        post = None if self.post is None else _bound(self.post, self._post_constants, self.post_inputs, self.post_fn)
        return {
            "act": _bound(self.act, self._constants, self.act_inputs, getattr(self, "act_fn", None)),
            "post": post,
            "bias1": self.bias1,
            "bias2": self.bias2,
            "pairs": self.pairs,
            "deterministic": self.deterministic,
            "schedule": self.schedule,
            "precision": self.precision,
            "main_grad": self.main_grad,
        }

    def forward(
        self,
        tokens: Tensor,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        offs: Tensor | None = None,
        prob: Tensor | None = None,
        seed: int | Tensor | None = None,
    ) -> Any:
        """`moe` with this module's parameters. With `offs` in place of the routing, `expert_mlp` on sorted rows."""
        if topk_ids is not None and topk_weights is not None and offs is None and prob is None:
            return moe(tokens, self.w1, self.w2, topk_ids, topk_weights, seed=seed, **self._arguments())
        if topk_ids is None and topk_weights is None and offs is not None:
            return expert_mlp(tokens, self.w1, self.w2, offs, prob=prob, seed=seed, **self._arguments())
        raise TypeError("expected either `topk_ids` and `topk_weights`, or `offs` and an optional `prob`")

    def forward_sorted(
        self, x: Tensor, offs: Tensor, prob: Tensor | None = None, *, seed: int | Tensor | None = None
    ) -> Any:
        """`self(x, offs=offs, prob=prob, seed=seed)`, for rows that are already sorted by expert."""
        if type(self).forward is Experts.forward:
            return self(x, offs=offs, prob=prob, seed=seed)
        # A subclass's `forward` takes other arguments, and calls this from inside the hooks.
        if not torch.compiler.is_compiling() and compat.has_hooks(self) and not compat.is_being_called(self):
            raise RuntimeError(
                f"`forward_sorted` cannot run the hooks of `{type(self).__name__}`, which has a `forward` of its own; "
                "call the module, and have that `forward` call `forward_sorted`"
            )
        return Experts.forward(self, x, offs=offs, prob=prob, seed=seed)

    def extra_repr(self) -> str:
        text = f"{self.groups}, {self.hidden}, {self.ffn}, act={self.act.name}, bias={self.bias1 is not None}"
        text += "" if self.post is None else f", post={self.post.name}"
        return text if self.precision is None else f"{text}, precision={self.precision}"


def _outline(role: str, act: Act, learnable: Mapping[str, Value] | None, pairs: str) -> Bound:
    """The epilogue for the argument `role`, and the numbers that are bound in it."""
    found = outline(act, learnable or (), role, _LEARNABLE[role])
    require_layout(found.epilogue, pairs, role)
    for name, value in found.inputs.items():
        if not isinstance(value, numbers.Real):
            kind = type(value).__name__
            raise TypeError(f"`{role}` binds `{name}` to a {kind}; expected a number, or `{_LEARNABLE[role]}`")
        if name in (learnable or ()):
            raise ValueError(f"`{_LEARNABLE[role]}` has `{name}`, which is also bound in `{role}`; keep one")
    return found


def _inputs(
    role: str, epilogue: Epilogue, learnable: Mapping[str, Value] | None, extents: Mapping[str, int], like: Tensor
) -> ActInputs:
    """The parameters for the argument `role`, beside the weight `like`."""
    inputs, argument = ActInputs(), _LEARNABLE[role]
    for name, value in (learnable or {}).items():
        if name not in epilogue.inputs[1:]:
            known = ", ".join(f"`{known}`" for known in epilogue.inputs[1:]) or "no inputs"
            raise ValueError(f"`{argument}` has `{name}`, but beside the product `{epilogue.name}` has {known}")
        if "row" in epilogue._input_axes[name]:
            raise ValueError(f"`{argument}` has `{name}`, which varies by row, so it cannot be a parameter")
        if not isinstance(value, Tensor | numbers.Real):
            raise TypeError(f"`{argument}` gives `{name}` a {type(value).__name__}; expected a number or a tensor")
        shape = [extents[axis] for axis in epilogue._input_axes[name]]
        given = list(value.shape) if isinstance(value, Tensor) else []
        if len(given) > len(shape) or any(a not in (1, b) for a, b in zip(given[::-1], shape[::-1])):
            raise ValueError(f"`{argument}` gives `{name}` shape {given}; expected one that broadcasts to {shape}")
        inputs.add_input(name, shape, value, like)
    return inputs


def _bound(
    epilogue: Epilogue, constants: Mapping[str, Value], inputs: ActInputs, function: Callable[..., Tensor] | None
) -> Act:
    values = inputs() if len(inputs) else {}
    return epilogue(**constants, **values) if function is None else partial(function, **values)
