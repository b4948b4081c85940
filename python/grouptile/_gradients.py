"""The pieces that every backward pass is made of."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._epilogue import LINEAR, Epilogue, Value
from ._launch import Settings, is_transformed, launch
from ._memory import resolved
from ._quantized import Quantized, Transposed, assembled, taken_apart
from ._tensors import require_tensor
from ._weights import AnyOperand, transposed


def split(inputs: Mapping[str, Value]) -> tuple[dict[str, Tensor], dict[str, Value]]:
    """The tensors, which autograd must see, and the rest."""
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    return tensors, {name: value for name, value in inputs.items() if name not in tensors}


def needs_autograd(*values: object) -> bool:
    """Also refuses the kinds of differentiation that do not set `requires_grad`, which would silently give zeros."""
    if is_transformed():
        for tensor in (value for value in values if isinstance(value, Tensor)):
            if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
                raise RuntimeError("grouptile does not support the transforms of `torch.func`; use `backward`")
            if forward_ad.unpack_dual(tensor).tangent is not None:
                raise RuntimeError("grouptile has no forward-mode derivative; use `backward`")
    if torch.is_grad_enabled():
        for value in values:  # twice as fast as `any`
            if isinstance(value, Tensor) and value.requires_grad:
                return True
    return False


def wants_main_grad(main_grad: object) -> bool:
    if not isinstance(main_grad, bool):
        raise TypeError(f"`main_grad` is a {type(main_grad).__name__}; expected True or False")
    return main_grad


def end_forward(ctx: Any, epilogue: Epilogue, outputs: Sequence[Any], dtype: torch.dtype) -> tuple[Any, ...]:
    """What a `forward` returns. Quantised outputs have handles in their places, and follow in a list."""
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*(out for out, flows in zip(outputs, epilogue._differentiable) if not flows))
    if Quantized not in map(type, outputs):
        return tuple(outputs)
    handles = (out._new_handle(dtype) if isinstance(out, Quantized) else out for out in outputs)
    return *handles, [out if isinstance(out, Quantized) else None for out in outputs]


def results(returned: Sequence[Any]) -> Sequence[Any]:
    """The outputs, from what `end_forward` gave and autograd has seen."""
    if type(returned[-1]) is not list:
        return returned
    return [seen if out is None else out._with_handle(seen) for seen, out in zip(returned, returned[-1])]


def save(ctx: Any, *values: Any) -> None:
    """`save_for_backward`, for quantised operands too."""
    if {Quantized, Transposed}.isdisjoint(map(type, values)):
        ctx.shells = None
        ctx.save_for_backward(*values)
    else:
        ctx.shells, parts = zip(*map(taken_apart, values))
        ctx.save_for_backward(*chain.from_iterable(parts))


def saved(ctx: Any) -> Iterable[Any]:
    tensors = iter(ctx.saved_tensors)
    return tensors if ctx.shells is None else [assembled(shell, tensors) for shell in ctx.shells]


def begin_backward(operator: str) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(f"`grouptile.{operator}` has no second derivative, so `create_graph=True` cannot be used")


def asked_for(ctx: Any) -> list[bool]:
    """`ctx.needs_input_grad`, without the inputs that `autograd.grad` or `backward(inputs=...)` leaves out."""
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    return [needed and _is_reached(next(nodes)) for needed in ctx.needs_input_grad]


def _is_reached(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # PyTorch's answer for a leaf whose gradient `autograd.grad` returns
        return True


def incoming(given: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The outputs' gradients as dense tensors in memory. Autograd also hands over sparse ones and lazy ones."""

    def dense(gradient: Tensor) -> Tensor:
        gradient = gradient if gradient.layout is torch.strided else gradient.to_dense()
        return resolved(require_tensor("grad_output", gradient))

    return [None if gradient is None else dense(gradient) for gradient in given]


def through_epilogue(
    forward: Epilogue,
    inputs: Mapping[str, Value],
    gradients: Sequence[Tensor | None],
    wanted: Mapping[str, torch.dtype],
    offs: Tensor | None,
    settings: Settings,
) -> dict[str, Tensor]:
    """The gradients of the `wanted` inputs of `forward`, in one pass. `inputs` holds the product if it is read."""
    backward = forward._backward
    arguments = backward.arguments(dict(inputs), gradients)
    lead = backward.epilogue.inputs[0]
    stored = arguments.pop(lead)
    assert isinstance(stored, Tensor)
    names = {name: output for name, output in zip(forward.inputs, backward.epilogue.outputs) if name in wanted}
    dtypes = {output: wanted[name] for name, output in names.items()}
    return dict(
        zip(names, launch("apply", backward.epilogue, {lead: stored}, offs, arguments, settings, "dact", dtypes))
    )


def input_gradient(dc: Tensor | Quantized, w: AnyOperand, offs: Tensor, settings: Settings) -> Tensor:
    operands = {"dc": dc, "w": transposed(w, settings.precision)}
    dx: Tensor = launch("linear", LINEAR, operands, offs, {}, settings, "dx")[0]
    return dx
