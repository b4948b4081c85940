"""What a layer keeps of an activation that is written in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Collection

import torch
from torch import Tensor
from torch.nn import Module

from .._epilogue import Bound, bound
from .._trace.calls import Act, is_function
from .._trace.explicit import snapshot
from .._trace.traced import Traced


def outline(act: Act, learnable: Collection[str], role: str, argument: str) -> Bound:
    """`act`, or for a function an epilogue with the same axes, from which the layer takes its shapes.

    `role` and `argument` are the caller's names for `act` and `learnable`.
    """
    return bound(snapshot(act, learnable, argument, is_outline=True) if is_function(act) else act, role)


def adopted(act: Act, device: torch.device | str | None) -> tuple[Callable[..., Tensor] | None, Module | None]:
    """The function or module to call, and the module that a traced epilogue reads. Modules move to `device`."""
    epilogue = act.epilogue if isinstance(act, Bound) else act
    found = act if is_function(act) else None, epilogue._module if isinstance(epilogue, Traced) else None
    for module in found:
        if isinstance(module, Module) and device is not None and torch.device(device).type != "meta":
            module.to(device)
    return found


def reset_module(layer: Module, *names: str) -> None:
    """Resets whatever can be reset in those of the layer's children, as is needed after `to_empty`."""
    for name, child in layer.named_children():
        for module in child.modules() if name in names else ():
            if callable(reset := getattr(module, "reset_parameters", None)):
                reset()
