"""The whole expert MLP, with autograd."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _gradients as gradients
from . import _operators as operators
from ._epilogue import Bound, Epilogue, Value, bound
from ._gathered import Gathered
from ._launch import beside
from ._quantized import taken_apart
from ._rehearsal import rehearse
from ._routing import Routing, combine, gather
from ._step import Step
from ._tensors import is_watched, require_memory, require_tensor
from ._weights import Weight, autocast, joined, parts_of
from ._wgrad import Destination


def expert_mlp(
    x: Tensor,
    w1: Weight,
    w2: Weight,
    offs: Tensor,
    act: Epilogue | Bound,
    *,
    prob: Tensor | None = None,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    pairs: str = "halves",
    deterministic: bool | None = None,
    schedule: str | None = None,
    precision: str | None = None,
    main_grad: bool = False,
) -> Any:
    """`prob * (act(x @ w1.T + bias1) @ w2.T + bias2)` for each group, in two kernels and a backward of four.

    The first output of `act` feeds `w2`. Any others follow `y` in a named tuple. For weights that are lists or
    quantised, and for `precision` and `main_grad`, see `grouped_linear`.
    """
    act = bound(act)
    operands = (require_tensor("x", x), parts_of("w1", w1), parts_of("w2", w2), offs, prob, bias1, bias2)
    options = (pairs, deterministic, schedule, precision)
    if not torch.compiler.is_compiling():
        outputs = mlp(*operands, act, *options, main_grad)
    elif main_grad or operators.has_quantized(act.epilogue._formats[1:], w1, w2):
        outputs = operators.uncompiled(mlp)(*operands, act, *options, main_grad)
    else:
        outputs = torch.ops.grouptile.expert_mlp(*operands, *operators.shared(act, x, *options))
    return act.epilogue._mlp_results(*outputs) if len(outputs) > 1 else outputs[0]


def mlp(
    x: Tensor,
    w1: list[Any],
    w2: list[Any],
    offs: Tensor,
    prob: Tensor | None,
    bias1: Tensor | None,
    bias2: Tensor | None,
    act: Bound,
    pairs: str,
    deterministic: bool | None,
    schedule: str | None,
    precision: str | None = None,
    main_grad: bool = False,
    routing: Routing | None = None,
) -> Sequence[Any]:
    """With `routing`, `x` and `y` have a row for each token, and `prob` is in the order of the choices."""
    for name, value in (("prob", prob), ("bias1", bias1), ("bias2", bias2)):
        if value is not None:
            require_tensor(name, value)
    values, numbers = gradients.split(act.inputs)
    require_memory(**values)
    trains = gradients.needs_autograd(x, prob, bias1, bias2, *values.values(), *w1, *w2)
    owners = (w1, w2) if gradients.wants_main_grad(main_grad) and trains else (None, None)
    x, (w1, w2) = autocast(x, precision, w1, w2)
    options = {"pairs": pairs, "deterministic": deterministic, "schedule": schedule, "precision": precision}
    destinations = Destination.of("w1", w1, owners[0]), Destination.of("w2", w2, owners[1])
    plan = _Plan(act.epilogue, numbers, tuple(values), options, *destinations)
    offs, tensors = beside(offs, x), (x, prob, bias1, bias2, *values.values(), *w1, *w2)
    if _compiles(x) and not is_watched(x, offs, *tensors):
        needs = tuple(trains and isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors)
        plan.rehearse(offs, routing, tensors, needs)
    if trains:
        return gradients.results(_ExpertMlp.apply(plan, offs, routing, *tensors))  # type: ignore[no-untyped-call]
    return plan.forward(offs, routing, tensors, False)


def _compiles(x: Tensor) -> bool:
    return x.is_cuda


class _Plan(NamedTuple):
    """A call without its tensors. Those are `x, prob, bias1, bias2`, the inputs of `act`, `w1`'s and `w2`'s."""

    epilogue: Epilogue
    numbers: dict[str, Value]
    names: tuple[str, ...]  # of the inputs of `act` that are tensors
    options: dict[str, Any]
    dw1: Destination
    dw2: Destination
    rehearsal: list[tuple[Any, ...]] | None = None

    def spans(self) -> tuple[slice, slice]:
        """Where `w1` and `w2` are among the tensors."""
        start = 4 + len(self.names)
        return slice(start, start + self.dw1.parts), slice(start + self.dw1.parts, None)

    def step(self, offs: Tensor, routing: Routing | None, tensors: Sequence[Any], again: bool) -> Step:
        _, prob, bias1, bias2, *values = tensors
        prob = prob if routing is None else gather(prob, routing.choices, again)
        act = Bound(self.epilogue, self.numbers | dict(zip(self.names, values)))
        step = Step(offs, act, prob=prob, bias1=bias1, bias2=bias2, **self.options)
        if self.rehearsal is not None:
            step._settings = step._settings._replace(rehearsal=self.rehearsal)
        return step

    def forward(self, offs: Tensor, routing: Routing | None, tensors: Sequence[Any], keep: bool) -> list[Any]:
        """The outputs, then the product if it is kept."""
        step, x, (in_w1, in_w2) = self.step(offs, routing, tensors, False), tensors[0], self.spans()
        h, *rest = step.fc1(x if routing is None else Gathered(x, routing.tokens), joined(tensors[in_w1]), keep)
        y = step.fc2(h, joined(tensors[in_w2]), x.dtype)
        del h
        return [y if routing is None else combine(y, routing.rows), *rest]

    def backward(
        self,
        offs: Tensor,
        routing: Routing | None,
        tensors: Sequence[Any],
        product: Tensor,
        given: Sequence[Tensor | None],
        needs: Sequence[bool],
    ) -> list[Tensor | None]:
        """A gradient for each tensor. Whatever has a row for each choice is dropped as soon as it has been used."""
        step, (in_w1, in_w2), (dy, *further) = self.step(offs, routing, tensors, True), self.spans(), given
        w2, needs_w1, needs_w2 = joined(tensors[in_w2]), any(needs[in_w1]), any(needs[in_w2])
        if dy is None:
            dy = product.new_zeros(product.shape[0], w2.shape[1])
        elif routing is not None:
            dy = gather(dy, routing.tokens)  # two kernels read it, and one copy costs less than two gathers

        labels = ("dprob", "dbias1", "dbias2", *(f"act.{name}" for name in self.names))
        asked = zip(("dc", "h", *labels), (needs[0] or needs_w1, needs_w2, *needs[1:]))
        found = step.dact(dy, w2, product, [label for label, needed in asked if needed], further)
        result: list[Tensor | None] = [None, *(found.get(label) for label in labels)]
        result += [None] * (self.dw1.parts + self.dw2.parts)
        if needs_w2:
            result[in_w2] = self.dw2.gradients(dy, found.pop("h"), offs, needs[in_w2], step._settings, "dw2")
        del dy
        if needs[0]:
            dx = step.dx(found["dc"], joined(tensors[in_w1]))
            result[0] = dx if routing is None else combine(dx, routing.rows)
            del dx
        if needs_w1:
            x = tensors[0] if routing is None else Gathered(tensors[0], routing.tokens)
            require_memory(**{"x" if routing is None else "tokens": x})
            result[in_w1] = self.dw1.gradients(found["dc"], x, offs, needs[in_w1], step._settings, "dw1")
        if routing is not None and needs[1]:
            result[1] = gather(found["dprob"], routing.rows.view(-1))
        return result

    def rehearse(self, offs: Tensor, routing: Routing | None, tensors: Sequence[Any], needs: Sequence[bool]) -> None:
        """Has the step's kernels compiled together, if they may be new. A wrong guess costs time and nothing else."""
        x, (in_w1, in_w2) = tensors[0], self.spans()
        rows = x.shape[:1].numel() if routing is None else len(routing.tokens)
        (shell1, [w1, *_]), (shell2, [w2, *_]) = taken_apart(tensors[in_w1.start]), taken_apart(tensors[in_w2.start])
        key: Hashable = (
            (self.epilogue._key, self.names, *self.numbers, *map(repr, self.options.values())),
            (x.device, rows.bit_length(), offs.dtype, torch.are_deterministic_algorithms_enabled()),
            (shell1, w1.shape, w1.stride(), w1.dtype, shell2, w2.shape, w2.stride(), w2.dtype),
            (self.dw1.owners is None, self.dw2.owners is None, needs, routing is None),
            *(None if tensor is None else tensor.dtype for tensor in tensors[: in_w1.start]),
        )

        def step(calls: list[tuple[Any, ...]]) -> None:
            plan, stand_ins = self._replace(rehearsal=calls), list(tensors)
            if routing is not None:
                stand_ins[:2] = Gathered(x, routing.tokens), tensors[1].new_empty(rows)
            with torch.no_grad():
                outputs = plan.forward(offs, None, stand_ins, any(needs))
                if any(needs):
                    seeds = (
                        out if isinstance(out, Tensor) else out.values.new_empty(out.shape, dtype=x.dtype)
                        for out in outputs
                    )
                    given = [seed if flows else None for seed, flows in zip(seeds, self.epilogue._differentiable)]
                    plan.backward(offs, None, stand_ins, outputs[-1], given, needs)

        rehearse(key, step)


class _ExpertMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, offs: Tensor, routing: Routing | None, *tensors: Any) -> tuple[Any, ...]:
        *outputs, product = plan.forward(offs, routing, tensors, True)
        needs, (in_w1, _) = ctx.needs_input_grad[3:], plan.spans()
        kept: list[Tensor | None] = list(tensors)
        if not any(needs[in_w1]):
            kept[0] = None
        if not needs[0]:
            kept[in_w1] = [None] * plan.dw1.parts
        ctx.plan = plan
        gradients.save(ctx, offs, product, *(routing or [None] * 3), *kept)
        return gradients.end_forward(ctx, plan.epilogue, outputs, product.dtype)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        offs, product, choices, tokens, rows, *tensors = gradients.saved(ctx)
        routing = None if rows is None else Routing(choices, tokens, rows)
        gradients.begin_backward("expert_mlp" if routing is None else "moe")
        upstream, needs = gradients.incoming(given), gradients.asked_for(ctx)[3:]
        return None, None, None, *ctx.plan.backward(offs, routing, tensors, product, upstream, needs)


operators.define(
    "expert_mlp", "Tensor x, Tensor[] w1, Tensor[] w2, Tensor offs, Tensor? prob, Tensor? bias1, Tensor? bias2", mlp
)
