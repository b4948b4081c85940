"""The single operations: a grouped GEMM with its epilogue, the epilogue alone, and a weight gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _gradients as gradients
from ._epilogue import LINEAR, Bound, Epilogue, bound, results
from ._launch import Settings, beside, launch, require_tensor


def offsets(sizes: Tensor | Sequence[int], device: torch.device | str | None = None) -> Tensor:
    """Each group's end row, as int32, from the groups' sizes. A tensor stays on its device."""
    counts = torch.as_tensor(sizes, device=device)
    if counts.ndim != 1:
        raise ValueError(f"`sizes` has shape {list(counts.shape)}; expected [groups]")
    if counts.is_floating_point() and counts.numel():
        raise TypeError(f"`sizes` has type {counts.dtype}; expected integers")
    return counts.cumsum(0, dtype=torch.int32)


def grouped_linear(
    x: Tensor,
    w: Tensor,
    offs: Tensor,
    act: Epilogue | Bound | None = None,
    *,
    pairs: str = "halves",
    deterministic: bool | None = None,
    schedule: str | None = None,
) -> Any:
    """`act(x @ w[group].T)` in one kernel, for `x[rows, k]`, `w[groups, n, k]` and end rows `offs[groups]`.

    Returns a tensor, or a named tuple if `act` has several outputs.
    """
    act = bound(LINEAR if act is None else act)
    settings = Settings.of(act.epilogue, pairs, deterministic, schedule)
    return _run(act, require_tensor("x", x), require_tensor("w", w), beside(offs, x), settings)


def apply(
    act: Epilogue | Bound,
    c: Tensor,
    offs: Tensor | None = None,
    *,
    pairs: str = "halves",
    deterministic: bool | None = None,
    schedule: str | None = None,
) -> Any:
    """The epilogue alone, with `c[rows, n]` as its product. Without `offs`, all rows are one group."""
    act = bound(act)
    settings = Settings.of(act.epilogue, pairs, deterministic, schedule)
    return _run(act, require_tensor("c", c), None, None if offs is None else beside(offs, c), settings)


def _forward(act: Bound, x: Tensor, w: Tensor | None, offs: Tensor | None, settings: Settings) -> list[Tensor]:
    if w is None:
        return launch("apply", act.epilogue, {"c": x}, offs, act.inputs, settings, "fc1")
    return launch("linear", act.epilogue, {"x": x, "w": w}, offs, act.inputs, settings, "fc1")


def _run(act: Bound, x: Tensor, w: Tensor | None, offs: Tensor | None, settings: Settings) -> Any:
    if not gradients.needs_autograd(x, w, *act.inputs.values()):
        return results(act.epilogue.outputs, _forward(act, x, w, offs, settings))
    tensors, _ = gradients.split(act.inputs)
    return results(act.epilogue.outputs, _Fused.apply(act, settings, offs, x, w, *tensors.values()))


class _Fused(torch.autograd.Function):
    """`grouped_linear`, or without `w`, `apply`."""

    @staticmethod
    def forward(
        ctx: Any, act: Bound, settings: Settings, offs: Tensor | None, x: Tensor, w: Tensor | None, *values: Tensor
    ) -> tuple[Tensor, ...]:
        epilogue = act.epilogue
        reads = epilogue._backward.epilogue.inputs
        product = x if w is None and epilogue.inputs[0] in reads else None
        if w is not None and epilogue.inputs[0] in reads:
            *outputs, product = _forward(Bound(epilogue._keeping_product, act.inputs), x, w, offs, settings)
        else:
            outputs = _forward(act, x, w, offs, settings)
        gradients.begin_forward(ctx, epilogue, outputs)

        tensors, ctx.numbers = gradients.split(act.inputs)
        ctx.epilogue, ctx.settings, ctx.dtype = epilogue, settings, x.dtype
        ctx.layouts = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        ctx.output_layouts = [(output.shape, output.dtype, output.device) for output in outputs]
        ctx.transposed = None if w is None else gradients.is_transposed(w)
        needs_x, needs_w = ctx.needs_input_grad[3:5]
        read = (value if name in reads else None for name, value in zip(tensors, values))
        ctx.save_for_backward(offs, x if needs_w else None, w if needs_x else None, product, *read)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients.begin_backward("apply" if ctx.transposed is None else "grouped_linear")
        epilogue, settings, upstream = ctx.epilogue, ctx.settings, list(given)
        offs, x, w, product, *values = ctx.saved_tensors
        needs_x, needs_w, *needs = ctx.needs_input_grad[3:]
        acc = epilogue.inputs[0]
        if product is None:  # then an output's gradient leads the pass, and cannot be left out
            lead = epilogue._backward.seeds.index(epilogue._backward.epilogue.inputs[0])
            if upstream[lead] is None:
                shape, dtype, device = ctx.output_layouts[lead]
                upstream[lead] = torch.zeros(shape, dtype=dtype, device=device)

        if epilogue is LINEAR:
            found: dict[str, Any] = {acc: upstream[0]}
        else:
            wanted = {name: dtype for (name, (_, dtype)), needed in zip(ctx.layouts.items(), needs) if needed}
            wanted |= {acc: ctx.dtype} if needs_x or needs_w else {}
            saved = {name: value for name, value in zip((acc, *ctx.layouts), (product, *values)) if value is not None}
            found = gradients.through_epilogue(epilogue, saved | ctx.numbers, upstream, wanted, offs, settings)

        dx, dw = found.get(acc), None
        if ctx.transposed is not None:
            dx = gradients.input_gradient(found[acc], w, offs, settings) if needs_x else None
            dw = gradients.weight_gradient(found[acc], x, offs, ctx.transposed, settings, "dw1") if needs_w else None
        rest = (found[name].view(shape) if name in found else None for name, (shape, _) in ctx.layouts.items())
        return None, None, None, dx, dw, *rest


def grouped_wgrad(
    dy: Tensor,
    x: Tensor,
    offs: Tensor,
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
    dtype: torch.dtype | None = None,
    deterministic: bool | None = None,
    schedule: str | None = None,
) -> Tensor:
    """`dy.T @ x` over each group's rows, as `[groups, n, k]`, for `dy[rows, n]` and `x[rows, k]`.

    The result overwrites `out`, or with `accumulate` is added to it. Either of the last two dimensions of `out` may
    be the contiguous one. Without `out`, the result has type `dtype`, by default that of the operands.
    """
    settings = Settings.of(LINEAR, "halves", deterministic, schedule)
    operands = {"dy": require_tensor("dy", dy), "x": require_tensor("x", x)}
    offs = beside(offs, dy)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"`dtype` is {dtype!r}; expected a floating-point torch.dtype")
    if out is None:
        if accumulate:
            raise ValueError("`accumulate` needs an `out` to add to")
        return launch("wgrad", LINEAR, operands, offs, {}, settings, "dw1", {"dw": dtype})[0]

    if require_tensor("out", out).device != dy.device:
        raise ValueError(f"`out` is on {out.device}; expected {dy.device}, where `dy` is")
    if not out.is_floating_point() or dtype not in (None, out.dtype):
        raise TypeError(f"`out` has type {out.dtype}; expected {dtype or 'a floating-point type'}")
    if out.shape != (expected := (*offs.shape, *dy.shape[1:], *x.shape[1:])) or out.ndim != 3:
        raise ValueError(f"`out` has shape {list(out.shape)}; expected [groups, n, k], which is {list(expected)}")
    target = out.detach()
    if gradients.is_transposed(out):
        target, operands = target.mT, {"x": x, "dy": dy}
    is_direct = target.is_contiguous() and target.data_ptr() % 16 == 0
    onto = {"onto": target.contiguous()} if accumulate else {}
    [dw] = launch(
        "wgrad", LINEAR, operands, offs, onto, settings, "dw1", {"dw": out.dtype}, target if is_direct else None
    )
    if is_direct:
        torch.autograd.graph.increment_version(out)
    else:
        target.copy_(dw)
    return out
