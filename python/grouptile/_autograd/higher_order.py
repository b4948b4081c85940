"""The autograd function whose backward is composed of calls to itself, so that it has derivatives of any order.

It saves all of its arguments, and has the form that `torch.func` needs. Both cost too much for an ordinary step.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._core import compat
from .._core.tensors import Composite, is_transposed
from .._quantized import assembled, taken_apart
from .._runtime.launch import launch
from .._runtime.layer import ADAPTERS, WEIGHTS, Arguments, Layer, Request
from . import composed

NO_FORWARD_MODE = "grouptile has no forward-mode derivative; use `backward`, `torch.func.grad` or `torch.func.vjp`"


def require_support(feature: str, layer: Layer, arguments: Arguments, has_main_grad: bool) -> None:
    """Refuses a call that has no second derivative. `feature` is what asks for one."""
    quantized = (name for name, value in arguments.items() if isinstance(value, Composite))
    causes = [f"the quantised `{name}`" for name in quantized if not name.endswith(".mT")]
    causes += [
        f"the quantised output `{name}`" for name, f in zip(layer.epilogue.outputs, layer.epilogue._formats) if f
    ]
    causes += ["a `LoRA`"] * (not ADAPTERS.isdisjoint(arguments))
    causes += ["a `Pair`"] * ("w.gate" in arguments or "w1.gate" in arguments)
    causes += ["`precision=`"] * (layer.options.precision is not None) + ["`main_grad=True`"] * has_main_grad
    if causes:
        raise RuntimeError(
            f"`grouptile.{layer.operation}` has no second derivative with {' and '.join(causes)}, "
            f"so {feature} cannot be used"
        )


def run(layer: Layer, request: Request, arguments: Arguments) -> Sequence[Tensor]:
    """The results of a forward pass."""
    apart = {name: taken_apart(value) for name, value in arguments.items()}
    call = _Call(layer, request, {name: structure for name, (structure, _) in apart.items()})
    results: Sequence[Tensor] = _apply(call, *(t for _, tensors in apart.values() for t in tensors))
    return results


@dataclass
class _Call:
    """All but the tensors. A transform would copy a tuple or a dictionary, and so lose the names of the `results`."""

    layer: Layer
    request: Request
    structures: dict[str, Any]
    results: list[str] = field(default_factory=list)

    def arguments(self, tensors: Collection[Any]) -> Arguments:
        remaining = iter(tensors)
        return {name: assembled(structure, remaining) for name, structure in self.structures.items()}


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = launch(call.layer, call.request, call.arguments(tensors))
        call.results = [name for name in results if not name.startswith("statistic.")]
        return tuple(results[name] for name in call.results)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call, *tensors = inputs
        epilogue = ctx.call.layer.epilogue
        ctx.save_for_backward(*tensors, *output[len(epilogue.outputs) :])
        ctx.mark_non_differentiable(*(out for out, flows in zip(output, epilogue._differentiable) if not flows))
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        call, saved, count = ctx.call, ctx.saved_tensors, len(ctx.next_functions)
        if all(gradient is None for gradient in given):
            return (None,) * (1 + count)
        arguments = call.arguments(saved) | dict(zip(call.results[len(call.layer.epilogue.outputs) :], saved[count:]))
        for name, gradient in zip(call.results, given):
            if gradient is not None:
                key = f"grad.{name.removeprefix('out.')}" if name.startswith("out.") else f"{name}.grad"
                arguments[key] = gradient if gradient.layout is torch.strided else gradient.to_dense()

        # For each tensor, its argument's name, and its place if that is a list.
        owners: list[tuple[str, int | None]] = []
        for name in call.structures:
            value = arguments[name]
            owners += [(name, at) for at in range(len(value))] if isinstance(value, list) else []
            owners += [(name, None)] if isinstance(value, Tensor) else []
        reached = [node is not None and compat.will_run(node) for node, _ in ctx.next_functions]
        asked = [(name, tensor) for (name, _), tensor, runs in zip(owners, saved, reached) if runs]
        wanted = [(name, tensor.dtype, name in WEIGHTS and is_transposed(tensor)) for name, tensor in asked]
        found = composed.gradients(call.layer, arguments, wanted, run)

        listed = {name: found[name].unbind() for name, at in owners if at == 0 and name in found}
        gradients: list[Tensor | None] = [None]
        for (name, at), tensor, runs in zip(owners, saved, reached):
            if not runs or name not in found:
                gradients.append(None)
            else:  # an input without axes may have come in any shape that has one element
                gradients.append(found[name].reshape(tensor.shape) if at is None else listed[name][at])
        return tuple(gradients)

    @staticmethod
    def jvp(*_: Any) -> NoReturn:
        raise RuntimeError(NO_FORWARD_MODE)

    @staticmethod
    def vmap(*_: Any) -> NoReturn:
        raise RuntimeError("grouptile does not support `torch.func.vmap`, which `jacrev` and `hessian` use too")


_apply: Any = _Function.apply
