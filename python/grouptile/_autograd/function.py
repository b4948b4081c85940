"""The one autograd function. A layer's training pass gives its outputs, and its backward pass their gradients."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._core import compat
from .._core.tensors import is_transposed
from .._quantized import Quantized, assembled, taken_apart
from .._runtime.launch import launch
from .._runtime.layer import INFERENCE, Arguments, Layer, Request, Wanted
from . import main_grad

_WEIGHTS = ("w", "w1", "w2")
# These arguments are read only for the gradient of the other operand of their GEMM.
_READ_FOR = {
    "x": ("w", "w1"),
    "tokens": ("w1",),
    "w": ("x",),
    "w1": ("x", "tokens"),
    "topk_ids": (),
    "topk_weights": (),
}


def forward(layer: Layer, arguments: Arguments, owners: Mapping[str, Sequence[Tensor]] | None = None) -> Sequence[Any]:
    """The layer's outputs. `owners` has the parameters behind each weight whose gradient goes to a `main_grad`."""
    if compat.is_transformed():
        _refuse_transforms(tensor for value in arguments.values() for tensor in _differentiable(value))
    trained: dict[str, Sequence[Tensor]] = {}
    if torch.is_grad_enabled():
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                if value.requires_grad:
                    trained[name] = (value,)
            elif any(tensor.requires_grad for tensor in _differentiable(value)):
                trained[name] = _differentiable(value)
    if not trained:
        return [*launch(layer, INFERENCE, arguments).values()]

    inputs = [_Input.of(name, arguments[name], tensors, (owners or {}).get(name)) for name, tensors in trained.items()]
    returned: Sequence[Any] = _apply(layer, arguments, inputs, *(t for tensors in trained.values() for t in tensors))
    if type(returned[-1]) is not list:
        return returned
    return [seen if output is None else output._with_handle(seen) for seen, output in zip(returned, returned[-1])]


def _differentiable(value: object) -> Sequence[Tensor]:
    """What autograd sees of an argument."""
    if isinstance(value, Quantized):
        return () if value._handle is None else (value._handle,)
    return (value,) if isinstance(value, Tensor) else value if isinstance(value, list) else ()


def _refuse_transforms(tensors: Iterable[Tensor]) -> None:
    """These kinds of differentiation do not set `requires_grad`, so they would silently get zeros."""
    for tensor in tensors:
        if compat.is_func_wrapped(tensor):
            raise RuntimeError("grouptile does not support the transforms of `torch.func`; use `backward`")
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise RuntimeError("grouptile has no forward-mode derivative; use `backward`")


class _Input(NamedTuple):
    """An argument that may get a gradient."""

    wanted: Wanted
    shape: torch.Size  # of each of its tensors
    tensors: int
    is_list: bool
    owners: Sequence[Tensor] | None

    @staticmethod
    def of(name: str, value: object, tensors: Sequence[Tensor], owners: Sequence[Tensor] | None) -> _Input:
        first = tensors[0]
        if owners is not None:
            main_grad.check(name, owners)
        dtype = torch.bfloat16 if isinstance(value, Quantized) else first.dtype
        wanted = name, dtype, name in _WEIGHTS and is_transposed(first)
        return _Input(wanted, first.shape, len(tensors), isinstance(value, list), owners)


class _Function(torch.autograd.Function):
    """A quantised output is returned as a handle, and the `Quantized`s follow in a list."""

    @staticmethod
    def forward(ctx: Any, layer: Layer, arguments: Arguments, inputs: list[_Input], *_: Tensor) -> tuple[Any, ...]:
        epilogue, trained = layer.epilogue, {each.wanted[0] for each in inputs}
        kept = {name: value for name, value in arguments.items() if _is_read(layer, name, trained)}
        first = next(iter(arguments.values()))
        wanted = [each.wanted if each.owners is None else main_grad.usual(each.wanted, each.owners) for each in inputs]
        accumulated = [each.wanted[0] for each in inputs if each.owners is not None]
        results = [*launch(layer, Request("training", wanted, accumulated), arguments).items()]
        outputs = [output for _, output in results[: len(epilogue.outputs)]]
        kept.update(results[len(outputs) :])

        apart = [taken_apart(value) for value in kept.values()]
        ctx.save_for_backward(*(tensor for _, tensors in apart for tensor in tensors))
        ctx.saved, ctx.layer, ctx.inputs = [(name, each[0]) for name, each in zip(kept, apart)], layer, inputs
        ctx.enclosing = compat.backward_pass()
        ctx.set_materialize_grads(False)
        if not all(epilogue._differentiable):
            ctx.mark_non_differentiable(*(out for out, flows in zip(outputs, epilogue._differentiable) if not flows))

        quantized = [output if isinstance(output, Quantized) else None for output in outputs]
        dtype = torch.bfloat16 if isinstance(first, Quantized) else first.dtype
        seen = [output if each is None else each._new_handle(dtype) for output, each in zip(outputs, quantized)]
        # A backward pass runs over the product, or else over one output's gradient, which cannot be left out then.
        ctx.lead = 0 if layer.operation in ("moe", "expert_mlp") else epilogue._native.leading_output
        ctx.lead_layout = None if ctx.lead is None else (seen[ctx.lead].shape, seen[ctx.lead].dtype, seen[0].device)
        return (*seen, quantized) if any(quantized) else tuple(seen)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            operation = ctx.layer.operation
            raise RuntimeError(
                f"`grouptile.{operation}` has no second derivative, so `create_graph=True` cannot be used"
            )
        # `autograd.grad` and `backward(inputs=...)` leave out some of the inputs that require a gradient.
        reached = iter([node is not None and compat.will_run(node) for node, _ in ctx.next_functions])
        asked = [[at for at in range(each.tensors) if next(reached)] for each in ctx.inputs]
        if not any(asked):
            return (None,) * len(ctx.needs_input_grad)

        arguments = _backward_arguments(ctx, given)
        writers = [
            main_grad.Writer(each.wanted[0], each.owners, chosen, arguments, ctx.enclosing)
            if chosen and each.owners
            else None
            for each, chosen in zip(ctx.inputs, asked)
        ]
        wanted = [(writer or each).wanted for each, writer, chosen in zip(ctx.inputs, writers, asked) if chosen]
        results = launch(ctx.layer, Request("backward", wanted), arguments)

        gradients: list[Tensor | None] = [None, None, None]
        for each, writer, chosen in zip(ctx.inputs, writers, asked):
            name, dtype, _ = each.wanted
            if writer is not None:
                gradients += writer.finish(results.get(name), dtype)
            elif not chosen:
                gradients += [None] * each.tensors
            elif each.is_list:
                gradients += results[name].unbind()
            else:  # an input without axes may have come in any shape that has one element
                gradients.append(results[name] if results[name].ndim else results[name].view(each.shape))
        return tuple(gradients)


_apply: Any = _Function.apply


def _is_read(layer: Layer, name: str, trained: set[str]) -> bool:
    """Whether the backward pass reads an argument of the forward."""
    if name in _READ_FOR:
        return not trained.isdisjoint(_READ_FOR[name])
    if layer.operation in ("moe", "expert_mlp") or name in ("offs", "seed"):
        return True
    epilogue = layer.epilogue
    return epilogue._native.backward_reads(epilogue.inputs[0] if name == "c" else name.removeprefix("act."))


def _backward_arguments(ctx: Any, given: Sequence[Tensor | None]) -> Arguments:
    """What was saved and what autograd gives, led by a tensor that has the call's rows."""
    tensors, names = iter(ctx.saved_tensors), ctx.layer.epilogue.outputs
    saved = {name: assembled(structure, tensors) for name, structure in ctx.saved}
    del tensors
    ctx.maybe_clear_saved_tensors()  # so that the product is freed as soon as its last reader has been enqueued
    seeds = {
        f"grad.{name}": gradient if gradient.layout is torch.strided else gradient.to_dense()
        for name, gradient in zip(names, given)
        if gradient is not None
    }
    if ctx.lead is None:
        lead = "c" if "c" in saved else "product"
    elif (lead := f"grad.{names[ctx.lead]}") not in seeds:
        shape, dtype, device = ctx.lead_layout
        seeds[lead] = torch.zeros(shape, dtype=dtype, device=device)
    return {lead: None} | seeds | saved
