"""An epilogue in the place of a layer's activation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .. import Bound, Epilogue
from .._epilogue import bound
from .._trace.calls import require_layout
from ..nn._learnable import LearnableInputs, learnable_dtype
from ._layers import device_of, like_down, sizes_of

Value = Tensor | float


class Activation(LearnableInputs):
    """An epilogue as the `act_fn` of an experts module. Its parameters are the epilogue's learnable inputs."""

    _sizes: tuple[int, int] | None = None  # the experts and columns of the whole layer; version 0.1.0 pickled none

    def __init__(self, act: Bound) -> None:
        super().__init__()
        self._act = act
        self._outputs: dict[str, Tensor] = {}  # of the last call

    def __getstate__(self) -> dict[str, Any]:
        """Without the outputs, whose autograd graph cannot be copied."""
        return {name: value for name, value in vars(self).items() if name not in ("_outputs", "_compiled_call_impl")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._outputs = {}
        if "_initial" not in state:  # version 0.1.0 pickled only the parameters, in the weights' type
            for parameter in self.parameters():
                parameter.data = parameter.data.to(learnable_dtype(parameter.dtype))
            self._initial = {name: parameter.detach().clone() for name, parameter in self.named_parameters()}

    def forward(self, device: torch.device | Tensor) -> Bound:  # type: ignore[override]
        """The epilogue with its inputs on `device`. The other experts implementations pass their product instead."""
        epilogue, inputs = self._act
        if isinstance(device, Tensor):
            raise RuntimeError(f'the activation `{epilogue.name}` needs `experts_implementation="grouptile"`')
        fixed = {name: value.to(device) if isinstance(value, Tensor) else value for name, value in inputs.items()}
        return Bound(epilogue, fixed | super().forward())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Activation:
        was_meta = any(parameter.is_meta for parameter in self.parameters())
        super()._apply(fn, recurse)
        if was_meta:
            self.reset_parameters()
        for name, value in self._act.inputs.items():
            if isinstance(value, Tensor):
                self._move_input(name, fn(value.new_empty(0)).device)
        return self

    def _move_input(self, name: str, device: torch.device) -> None:
        """Saves a copy at each call. A tensor that its owner trains stays that tensor, and none loses its data."""
        value = self._act.inputs[name]
        if isinstance(value, Tensor) and not value.requires_grad and device.type != "meta":
            self._act = Bound(self._act.epilogue, self._act.inputs | {name: value.to(device)})

    def _initialize(self, device: torch.device) -> None:
        """Sets up what a checkpoint has not. transformers marks whatever it has loaded or initialised."""
        for name in self._act.inputs:
            self._move_input(name, device)
        for name, parameter in self.named_parameters():
            if not any(getattr(each, "_is_hf_initialized", False) for each in (self, parameter)):
                self._reset(name)

    def current(self) -> Bound:
        """What the model's config is to record."""
        return self._act

    def extra_repr(self) -> str:
        return self._act.epilogue.name


def has_epilogue(layer: Any) -> bool:
    """Whether `act_fn` is an `Activation`, or a wrapper such as PEFT's that passes on its attributes."""
    return hasattr(getattr(layer, "act_fn", None), "_act")


def check_sharding(layer: Any) -> None:
    """Refuses what would go wrong in a call that sees only this rank's experts, or only its columns."""
    activation, (groups, _, ffn) = layer.act_fn, sizes_of(layer)
    if activation._sizes in (None, (groups, ffn)):
        return
    epilogue, kind = activation._act.epilogue, "expert" if ffn == activation._sizes[1] else "tensor"
    if next(activation.parameters(), None) is not None:
        reason = "has learnable inputs, whose gradients it would not add up"
    elif len(epilogue.outputs) > 1:
        reason = "has further outputs, of which each rank would have a part"
    elif kind == "tensor" and epilogue._native.has_statistics:
        reason = "has row statistics, and each rank has a part of each row"
    else:
        return
    raise ValueError(f"transformers' {kind} parallelism cannot run `{epilogue.name}`, which {reason}; use FSDP2 or DDP")


def install(activation: Activation, layer: Any) -> None:
    layer.act_fn = activation
    layer._apply_gate = activation.forward  # or another implementation would run gpt-oss's old gate unnoticed


def activation_for(
    layer: Any, act: Epilogue | Bound, learnable: Mapping[str, Any], make: Callable[[Bound], Activation] = Activation
) -> Activation:
    """`act` with parameters of the sizes that `layer` gives its axes."""
    act = act(**dict.fromkeys(learnable)) if isinstance(act, Epilogue) else bound(act)
    epilogue, axes = act.epilogue, act.epilogue._input_axes
    product, needed = epilogue.inputs[0], "2*col" if layer.has_gate else "col"
    if axes[product][-1] != needed:
        kind = "gated" if layer.has_gate else "not gated"
        raise ValueError(f"`{type(layer).__name__}` is {kind}, so `{epilogue.name}` needs `{product}[row, {needed}]`")
    if not getattr(layer, "_grouptile_is_gate_first", True):
        raise ValueError(
            f"`{type(layer).__name__}` is not linear in the second half of its product, so `{epilogue.name}` would "
            "replace more than an activation, or take up for the gate; name it in `patch`'s `exclude`"
        )
    require_layout(epilogue, "halves" if layer.is_concatenated else "interleave:1")
    epilogue(**learnable)  # refuses a name that is no input
    for name, value in (*act.inputs.items(), *learnable.items()):
        if isinstance(value, Tensor) and value.is_meta:
            raise ValueError(f'the value of `{name}` is on the meta device; make that tensor with `device="cpu"`')
    for name, value in act.inputs.items():
        if not isinstance(value, Tensor | Real):
            raise TypeError(f"`act` binds `{name}` to a {type(value).__name__}; expected a number or a tensor")

    groups, _, ffn = sizes_of(layer)
    extents = {"group": groups, "col": ffn, "2*col": 2 * ffn}
    like = torch.empty(0, dtype=like_down(layer).dtype, device=device_of(layer))
    activation = make(act).train(layer.training)
    for name, value in learnable.items():
        if name in act.inputs:
            raise ValueError(f"`{name}` is learnable and also bound in `act`; keep one")
        if "row" in axes[name]:
            raise ValueError(f"`{name}` varies by row, so it cannot be learnable")
        shape = [extents[axis] for axis in axes[name]] or [1]  # FSDP shards no parameter without a dimension
        activation.add_input(name, shape, _first_value(name, value, shape), like)
    activation._is_hf_initialized, activation._sizes = not like.is_meta, (groups, ffn)
    return activation


def _first_value(name: str, value: Any, shape: list[int]) -> Value:
    if isinstance(value, Real):
        return float(value)
    tensor = torch.as_tensor(value, dtype=torch.float64, device="cpu")
    try:
        tensor.expand(shape)
    except RuntimeError:
        raise ValueError(f"the first value of `{name}` does not broadcast to {shape}") from None
    return tensor
