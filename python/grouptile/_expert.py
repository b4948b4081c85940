"""The whole expert MLP, with autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _gradients as gradients
from ._epilogue import Bound, Epilogue, bound, results
from ._launch import beside, require_tensor
from ._step import Step


def expert_mlp(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    offs: Tensor,
    act: Epilogue | Bound,
    *,
    prob: Tensor | None = None,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    pairs: str = "halves",
    deterministic: bool | None = None,
    schedule: str | None = None,
) -> Any:
    """`prob * (act(x @ w1.T + bias1) @ w2.T + bias2)` for each group, in two kernels and a backward of four.

    The first output of `act` feeds `w2`. Any others follow `y` in a named tuple.
    """
    act = bound(act)
    x, w1, w2 = require_tensor("x", x), require_tensor("w1", w1), require_tensor("w2", w2)
    offs = beside(offs, x)
    options: dict[str, Any] = {"pairs": pairs, "deterministic": deterministic, "schedule": schedule}
    if gradients.needs_autograd(x, w1, w2, prob, bias1, bias2, *act.inputs.values()):
        tensors, _ = gradients.split(act.inputs)
        outputs = _ExpertMlp.apply(act, options, offs, x, w1, w2, prob, bias1, bias2, *tensors.values())
    else:
        step = Step(offs, act, prob=prob, bias1=bias1, bias2=bias2, **options)
        h, *further = step.fc1(x, w1, keep_product=False)
        outputs = [step.fc2(h, w2), *further]
    return results(("y", *act.epilogue.outputs[1:]), outputs)


class _ExpertMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, act: Bound, options: dict[str, Any], offs: Tensor, x: Tensor, w1: Tensor, w2: Tensor, *rest: Tensor
    ) -> tuple[Tensor, ...]:
        step = Step(offs, act, prob=rest[0], bias1=rest[1], bias2=rest[2], **options)
        h, *further, product = step.fc1(x, w1)
        outputs = (step.fc2(h, w2), *further)
        gradients.begin_forward(ctx, act.epilogue, outputs)

        tensors, ctx.numbers = gradients.split(act.inputs)
        ctx.epilogue, ctx.names, ctx.options = act.epilogue, tuple(tensors), options
        ctx.w1_transposed = gradients.is_transposed(w1)
        needs_x, needs_w1 = ctx.needs_input_grad[3:5]
        ctx.save_for_backward(offs, x if needs_w1 else None, w1 if needs_x else None, w2, product, *rest)
        return outputs

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *further: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients.begin_backward("expert_mlp")
        offs, x, w1, w2, product, prob, bias1, bias2, *values = ctx.saved_tensors
        act = Bound(ctx.epilogue, ctx.numbers | dict(zip(ctx.names, values)))
        step = Step(offs, act, prob=prob, bias1=bias1, bias2=bias2, **ctx.options)
        if dy is None:
            dy = product.new_zeros(len(product), w2.shape[1])

        needs_x, needs_w1, needs_w2, *needs = ctx.needs_input_grad[3:]
        labels = ("dprob", "dbias1", "dbias2", *(f"act.{name}" for name in ctx.names))
        asked = zip(("dc", "h", *labels), (needs_x or needs_w1, needs_w2, *needs))
        found = step.dact(dy, w2, product, [label for label, needed in asked if needed], further)
        dw2 = step.dw2(dy, found.pop("h"), gradients.is_transposed(w2)) if needs_w2 else None
        dx = step.dx(found["dc"], w1) if needs_x else None
        dw1 = step.dw1(found["dc"], x, ctx.w1_transposed) if needs_w1 else None
        return None, None, None, dx, dw1, dw2, *(found.get(label) for label in labels)
