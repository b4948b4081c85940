"""The usual autograd function. A layer's training pass gives its outputs, and its backward pass their gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._core import compat
from .._core.tensors import is_transposed
from .._quantized import Quantized, assembled, taken_apart
from .._runtime.launch import launch
from .._runtime.layer import ADAPTERS, FIRST_WEIGHTS, INFERENCE, WEIGHTS, Arguments, Layer, Request, Wanted
from . import composed, higher_order, main_grad

_ROWS = ("x", "tokens")
_FIRST = (*FIRST_WEIGHTS, *(name for name in ADAPTERS if not name.startswith("w2")))
# These arguments are read only for the gradient of the other operand of their GEMM.
_READ_FOR = dict.fromkeys(_ROWS, _FIRST) | dict.fromkeys(FIRST_WEIGHTS, _ROWS) | {"topk_ids": (), "topk_weights": ()}


def forward(layer: Layer, arguments: Arguments, owners: Mapping[str, Sequence[Tensor]] | None = None) -> Sequence[Any]:
    """The layer's outputs. `owners` has the parameters behind each weight whose gradient goes to a `main_grad`."""
    if compat.is_transformed():
        if compat.is_func_active():
            higher_order.require_support("`torch.func`", layer, arguments, bool(owners))
            return higher_order.run(layer, Request("training"), arguments)[: len(layer.epilogue.outputs)]
        _refuse_tangents(arguments)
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
        return returned[: len(layer.epilogue.outputs)]
    return [seen if output is None else output._with_handle(seen) for seen, output in zip(returned, returned[-1])]


def _differentiable(value: object) -> Sequence[Tensor]:
    """What autograd sees of an argument."""
    if isinstance(value, Quantized):
        return () if value._handle is None else (value._handle,)
    return (value,) if isinstance(value, Tensor) else value if isinstance(value, list) else ()


def _refuse_tangents(arguments: Arguments) -> None:
    """Forward mode does not set `requires_grad`, so it would silently get zeros."""
    tensors = (tensor for value in arguments.values() for tensor in _differentiable(value))
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise RuntimeError(higher_order.NO_FORWARD_MODE)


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
        wanted = name, dtype, name in WEIGHTS and is_transposed(first)
        return _Input(wanted, first.shape, len(tensors), isinstance(value, list), owners)


class _Function(torch.autograd.Function):
    """The outputs are followed by the intermediates. A quantised output is a handle, and the `Quantized`s come last."""

    @staticmethod
    def forward(ctx: Any, layer: Layer, arguments: Arguments, inputs: list[_Input], *_: Tensor) -> tuple[Any, ...]:
        epilogue, trained = layer.epilogue, {each.wanted[0] for each in inputs}
        kept = {name: value for name, value in arguments.items() if _is_read(layer, name, trained)}
        first = next(iter(arguments.values()))
        wanted = [each.wanted if each.owners is None else main_grad.usual(each.wanted, each.owners) for each in inputs]
        accumulated = [each.wanted[0] for each in inputs if each.owners is not None]
        request = Request("training", wanted, accumulated, _read_transposed(layer, kept))
        results = [*launch(layer, request, arguments).items()]
        outputs = [output for _, output in results[: len(epilogue.outputs)]]
        kept.update(results[len(outputs) :])

        structures: dict[str, Any] = dict.fromkeys(kept)
        tensors: list[Tensor] = []
        for name, value in kept.items():
            if isinstance(value, Tensor):  # as nearly all are, so this spares the host a call
                tensors.append(value)
            else:
                structures[name], parts = taken_apart(value)
                tensors += parts
        ctx.save_for_backward(*tensors)
        ctx.saved, ctx.names, ctx.layer, ctx.inputs = structures, tuple(arguments), layer, inputs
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
        seen += [kept[name] for name in composed.INTERMEDIATES if name in kept]
        return (*seen, quantized) if any(quantized) else tuple(seen)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        # `autograd.grad` and `backward(inputs=...)` leave out some of the inputs that require a gradient.
        reached = iter([node is not None and compat.will_run(node) for node, _ in ctx.next_functions])
        asked = [[at for at in range(each.tensors) if next(reached)] for each in ctx.inputs]
        if not any(asked):
            return (None,) * len(ctx.needs_input_grad)

        further = given[len(ctx.layer.epilogue.outputs) :]
        if torch.is_grad_enabled() or any(gradient is not None for gradient in further):
            return _composed_backward(ctx, given, asked)

        arguments = _backward_arguments(ctx, given)
        writers = [
            main_grad.Writer(each.wanted[0], each.owners, chosen, arguments, ctx.enclosing)
            if chosen and each.owners
            else None
            for each, chosen in zip(ctx.inputs, asked)
        ]
        wanted = [(writer or each).wanted for each, writer, chosen in zip(ctx.inputs, writers, asked) if chosen]
        return _distributed(ctx.inputs, writers, launch(ctx.layer, Request("backward", wanted), arguments))


_apply: Any = _Function.apply


def _composed_backward(
    ctx: Any, given: Sequence[Tensor | None], asked: Sequence[Sequence[int]]
) -> tuple[Tensor | None, ...]:
    """For `create_graph=True`, and for the later pass that brings gradients to the intermediates."""
    names = [name for name in composed.INTERMEDIATES if name in ctx.saved]
    further = {f"{n}.grad": g for n, g in zip(names, given[len(ctx.layer.epilogue.outputs) :]) if g is not None}
    arguments = dict.fromkeys(ctx.names) | _backward_arguments(ctx, given, needs_lead=not further) | further
    has_main_grad = any(each.owners for each in ctx.inputs)
    higher_order.require_support("`create_graph=True`", ctx.layer, arguments, has_main_grad)
    wanted = [each.wanted for each, chosen in zip(ctx.inputs, asked) if chosen]
    found = composed.gradients(ctx.layer, arguments, wanted, higher_order.run)
    return _distributed(ctx.inputs, [None] * len(asked), found)


def _distributed(
    inputs: Sequence[_Input], writers: Sequence[main_grad.Writer | None], results: Arguments
) -> tuple[Tensor | None, ...]:
    """A gradient for each argument of the autograd function."""
    gradients: list[Tensor | None] = [None, None, None]
    for each, writer in zip(inputs, writers):
        name, dtype, _ = each.wanted
        if writer is not None:
            gradients += writer.finish(results.get(name), dtype)
        elif name not in results:
            gradients += [None] * each.tensors
        elif each.is_list:
            gradients += results[name].unbind()
        else:  # an input without axes may have come in any shape that has one element
            gradients.append(results[name] if results[name].ndim else results[name].view(each.shape))
    return tuple(gradients)


def _is_read(layer: Layer, name: str, trained: set[str]) -> bool:
    """Whether the backward pass reads an argument of the forward."""
    if name in _READ_FOR:
        return not trained.isdisjoint(_READ_FOR[name])
    if layer.operation in ("moe", "expert_mlp") or name in ("offs", "seed") or name in ADAPTERS:
        return True
    epilogue = layer.epilogue
    return epilogue._native.backward_reads(epilogue.inputs[0] if name == "c" else name.removeprefix("act."))


def _read_transposed(layer: Layer, kept: Arguments) -> Sequence[str]:
    """The weights that the backward pass multiplies, and would have to quantise to FP8."""
    if layer.options.precision != "fp8_block":
        return ()
    return [name for name in WEIGHTS if isinstance(kept.get(name), (Tensor, list))]


def _backward_arguments(ctx: Any, given: Sequence[Tensor | None], needs_lead: bool = True) -> Arguments:
    """What was saved and what autograd gives, led by a tensor that has the call's rows."""
    tensors, names = iter(ctx.saved_tensors), ctx.layer.epilogue.outputs
    saved = {name: assembled(structure, tensors) for name, structure in ctx.saved.items()}
    del tensors
    ctx.maybe_clear_saved_tensors()  # so that the product is freed as soon as its last reader has been enqueued
    seeds = {
        f"grad.{name}": gradient if gradient.layout is torch.strided else gradient.to_dense()
        for name, gradient in zip(names, given)
        if gradient is not None
    }
    if ctx.lead is None or not needs_lead:
        lead = "c" if "c" in saved else "product"
    elif (lead := f"grad.{names[ctx.lead]}") not in seeds:
        shape, dtype, device = ctx.lead_layout
        seeds[lead] = torch.zeros(shape, dtype=dtype, device=device)
    return {lead: None} | seeds | saved
