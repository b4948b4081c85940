"""The single operations: a grouped GEMM with its epilogue, the epilogue alone, and a weight gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _gradients as gradients
from . import _operators as operators
from ._epilogue import LINEAR, Bound, Epilogue, bound
from ._launch import Settings, beside, launch, linear_at_once
from ._memory import require_writable
from ._quantized import Quantized, dtype_of, handle_of, taken_apart
from ._tensors import require_memory, require_tensor
from ._weights import AnyOperand, Weight, autocast, joined, parts_of
from ._wgrad import Destination, plain, weight_gradient, write_gradient

_PLAIN = Bound(LINEAR, {})


def offsets(sizes: Tensor | Sequence[int], device: torch.device | str | None = None) -> Tensor:
    """Each group's end row, as int32, from the groups' sizes. A tensor stays on its device."""
    require_memory(sizes=sizes)
    counts = torch.as_tensor(sizes, device=device)
    if counts.ndim != 1:
        raise ValueError(f"`sizes` has shape {list(counts.shape)}; expected [groups]")
    if counts.is_floating_point() and counts.numel():
        raise TypeError(f"`sizes` has type {counts.dtype}; expected integers")
    return counts.cumsum(0, dtype=torch.int32)


def grouped_linear(
    x: Tensor | Quantized,
    w: Weight,
    offs: Tensor,
    act: Epilogue | Bound | None = None,
    *,
    pairs: str = "halves",
    deterministic: bool | None = None,
    schedule: str | None = None,
    precision: str | None = None,
    main_grad: bool = False,
) -> Any:
    """`act(x @ w[group].T)` in one kernel, for `x[rows, k]`, `w[groups, n, k]` and end rows `offs[groups]`.

    `w` may be a list of `[n, k]` tensors. With `main_grad`, its gradient is added to the attribute
    `main_grad` of each of its tensors. Returns a tensor, or a named tuple if `act` has several outputs.

    `x` and `w` may be `Quantized`, as is an output that has a format. A `precision`, which is fp8_block, mxfp8, mxfp4
    or nvfp4, quantises the operands that are not yet, in the backward pass too.
    """
    act = _PLAIN if act is None else bound(act)
    if not isinstance(x, (Tensor, Quantized)):
        raise TypeError(f"`x` is a {type(x).__name__}; expected a tensor or a gt.Quantized")
    options = (pairs, deterministic, schedule, precision)
    if not torch.compiler.is_compiling():
        is_usual = main_grad is False and precision is None
        outputs: Any = linear_at_once(act, x, w, offs, pairs, deterministic, schedule) if is_usual else None
        outputs = outputs or _linear(x, parts_of("w", w), offs, act, *options, main_grad)
    elif main_grad or isinstance(x, Quantized) or operators.has_quantized(act.epilogue._formats, w):
        outputs = operators.uncompiled(_linear)(x, parts_of("w", w), offs, act, *options, main_grad)
    else:
        outputs = torch.ops.grouptile.grouped_linear(x, parts_of("w", w), offs, *operators.shared(act, x, *options))
    return act.epilogue._results(*outputs) if len(outputs) > 1 else outputs[0]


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
    act, c = bound(act), require_tensor("c", c)
    options = (pairs, deterministic, schedule)
    if not torch.compiler.is_compiling():
        outputs = _apply(c, offs, act, *options)
    elif operators.has_quantized(act.epilogue._formats):
        outputs = operators.uncompiled(_apply)(c, offs, act, *options)
    else:
        outputs = torch.ops.grouptile.apply(c, offs, *operators.shared(act, c, *options))
    return act.epilogue._results(*outputs) if len(outputs) > 1 else outputs[0]


def _linear(
    x: Tensor | Quantized,
    w: list[Any],
    offs: Tensor,
    act: Bound,
    pairs: str,
    deterministic: bool | None,
    schedule: str | None,
    precision: str | None = None,
    main_grad: bool = False,
) -> Any:
    epilogue, inputs = act
    require_memory(x=x)
    require_memory(**inputs)
    settings, offs = Settings.of(epilogue, pairs, deterministic, schedule, precision), beside(offs, x)
    owners = w if gradients.wants_main_grad(main_grad) else None
    if torch._C._is_any_autocast_enabled():
        x, [w] = autocast(x, precision, w)
    if not gradients.needs_autograd(handle_of(x), *w, *inputs.values()):
        return launch("linear", epilogue, {"x": x, "w": joined(w)}, offs, inputs, settings, "fc1")
    return _fused(act, settings, Destination.of("w", w, owners), offs, x, *gradients.split(inputs)[0].values(), *w)


def _apply(c: Tensor, offs: Tensor | None, act: Bound, *options: Any) -> Any:
    require_memory(**act.inputs)
    settings = Settings.of(act.epilogue, *options)
    offs = None if offs is None else beside(offs, c)
    if not gradients.needs_autograd(c, *act.inputs.values()):
        return _forward(act, c, None, offs, settings)
    return _fused(act, settings, None, offs, c, *gradients.split(act.inputs)[0].values())


def _forward(
    act: Bound, x: Tensor | Quantized, w: AnyOperand | None, offs: Tensor | None, settings: Settings
) -> list[Any]:
    if w is None:
        return launch("apply", act.epilogue, {"c": x}, offs, act.inputs, settings, "fc1")
    return launch("linear", act.epilogue, {"x": x, "w": w}, offs, act.inputs, settings, "fc1")


class _Fused(torch.autograd.Function):
    """`grouped_linear`, or without a weight, `apply`. After `x` come the tensors of `act`, then the weight's.

    If there is a `quantized` operand, `x` is its handle.
    """

    @staticmethod
    def forward(
        ctx: Any,
        act: Bound,
        settings: Settings,
        dw: Destination | None,
        offs: Tensor | None,
        quantized: Quantized | None,
        x: Any,
        *rest: Any,
    ) -> tuple[Any, ...]:
        epilogue, x = act.epilogue, quantized or x
        tensors, ctx.numbers = gradients.split(act.inputs)
        parts = rest[len(tensors) :]
        w = joined(parts) if parts else None
        reads = epilogue._backward.epilogue.inputs
        product = x if w is None and epilogue.inputs[0] in reads else None
        if w is not None and epilogue.inputs[0] in reads:
            *outputs, product = _forward(Bound(epilogue._keeping_product, act.inputs), x, w, offs, settings)
        else:
            outputs = _forward(act, x, w, offs, settings)

        ctx.epilogue, ctx.settings, ctx.dtype, ctx.dw = epilogue, settings, dtype_of(x), dw
        ctx.layouts = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        returned = gradients.end_forward(ctx, epilogue, outputs, ctx.dtype)
        ctx.output_layouts = [(output.shape, output.dtype, output.device) for output in returned[: len(outputs)]]
        needs_x, *needs = ctx.needs_input_grad[5:]
        read = (value if name in reads else None for name, value in zip(tensors, rest))
        gradients.save(
            ctx, offs, x if any(needs[len(tensors) :]) else None, product, *read, *(parts if needs_x else ())
        )
        return returned

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients.begin_backward("apply" if ctx.dw is None else "grouped_linear")
        epilogue, settings, upstream = ctx.epilogue, ctx.settings, gradients.incoming(given)
        offs, x, product, *values = gradients.saved(ctx)
        needs_x, *needs = gradients.asked_for(ctx)[5:]
        if not (needs_x or any(needs)):
            return (None,) * len(ctx.needs_input_grad)
        parts, needs_w = values[len(ctx.layouts) :], any(needs[len(ctx.layouts) :])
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

        dx, dw = found.get(acc), [None] * (len(needs) - len(ctx.layouts))
        if ctx.dw is not None:
            dx = _input_gradient(found[acc], joined(parts), offs, settings) if needs_x else None
            if needs_w:
                require_memory(x=x)
                dw = ctx.dw.gradients(*plain(found[acc], x), offs, needs[len(ctx.layouts) :], settings, "dw1")
        rest = (found[name].view(shape) if name in found else None for name, (shape, _) in ctx.layouts.items())
        return None, None, None, None, None, dx, *rest, *dw


def _fused(act: Bound, settings: Settings, dw: Destination | None, offs: Tensor | None, x: Any, *rest: Any) -> Any:
    operand = (x, x._handle) if isinstance(x, Quantized) else (None, x)
    return gradients.results(_Fused.apply(act, settings, dw, offs, *operand, *rest))  # type: ignore[no-untyped-call]


def _input_gradient(dc: Tensor, w: Any, offs: Tensor, settings: Settings) -> Tensor:
    """If `x` was quantised, `dc` is bf16 whatever `w` is, so it is made a partner that `w` can be multiplied with."""
    require_memory(w=w)
    if settings.precision is None:
        (format, _), _ = taken_apart(w)
        if format is None:
            dc = dc.to(w.dtype)
        elif format.startswith("fp8_"):
            settings = settings._replace(precision="fp8_block")
    return gradients.input_gradient(dc, w, offs, settings)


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
    precision: str | None = None,
) -> Tensor:
    """`dy.T @ x` over each group's rows, as `[groups, n, k]`, for `dy[rows, n]` and `x[rows, k]`.

    The result overwrites `out`, or with `accumulate` is added to it. Either of the last two dimensions of `out` may
    be the contiguous one. Without `out`, the result has type `dtype`, by default that of the operands. A
    `precision` quantises both in blocks along the rows, which start at each group's first.
    """
    dy, x, offs = require_tensor("dy", dy), require_tensor("x", x), require_tensor("offs", offs)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"`dtype` is {dtype!r}; expected a floating-point torch.dtype")
    if out is None:
        if accumulate:
            raise ValueError("`accumulate` needs an `out` to add to")
    elif require_tensor("out", out).device != dy.device:
        raise ValueError(f"`out` is on {out.device}; expected {dy.device}, where `dy` is")
    elif not out.is_floating_point() or dtype not in (None, out.dtype):
        raise TypeError(f"`out` has type {out.dtype}; expected {dtype or 'a floating-point type'}")
    elif out.shape != (expected := (*offs.shape, *dy.shape[1:], *x.shape[1:])) or out.ndim != 3:
        raise ValueError(f"`out` has shape {list(out.shape)}; expected [groups, n, k], which is {list(expected)}")

    if torch.compiler.is_compiling():
        shared = operators.shared(_PLAIN, dy, "halves", deterministic, schedule, precision)
        onto, dtype = out if accumulate else None, dtype if out is None else out.dtype
        dw: Tensor = torch.ops.grouptile.grouped_wgrad(dy, x, offs, onto, dtype, *shared)[0]
        if out is None:
            return dw
        out.detach().copy_(dw)
        return out
    settings = Settings.of(LINEAR, "halves", deterministic, schedule, precision)
    if out is None:
        return weight_gradient(dy, x, beside(offs, dy), False, settings, "dw1", dtype)
    require_writable("out", out)
    write_gradient(out, dy, x, beside(offs, dy), accumulate, settings, "dw1")
    return out


def _wgrad(
    dy: Tensor, x: Tensor, offs: Tensor, onto: Tensor | None, dtype: torch.dtype | None, _: Bound, *options: Any
) -> list[Tensor]:
    inputs = {} if onto is None else {"onto": onto.contiguous()}
    settings = Settings.of(LINEAR, *options)
    return launch("wgrad", LINEAR, {"dy": dy, "x": x}, beside(offs, dy), inputs, settings, "dw1", {"dw": dtype})


operators.define("grouped_linear", "Tensor x, Tensor[] w, Tensor offs", _linear)
operators.define("apply", "Tensor c, Tensor? offs", _apply)
operators.define("grouped_wgrad", "Tensor dy, Tensor x, Tensor offs, Tensor? onto, ScalarType? dtype", _wgrad)
