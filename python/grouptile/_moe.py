"""A whole layer of experts: sort, expert MLP, combine."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _operators as operators
from ._epilogue import Bound, Epilogue, bound
from ._expert import mlp
from ._routing import route
from ._tensors import require_tensor
from ._weights import Weight, parts_of


def moe(
    tokens: Tensor,
    w1: Weight,
    w2: Weight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    act: Epilogue | Bound,
    *,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    pairs: str = "halves",
    deterministic: bool | None = None,
    schedule: str | None = None,
    precision: str | None = None,
    main_grad: bool = False,
) -> Any:
    """Each token's sum of `topk_weights * expert(token)`, for `tokens[..., hidden]` and `topk_ids[..., top]`.

    An id that is negative, or `groups` or more, adds nothing, whatever its weight. The host never waits for the
    device, and the sum has a fixed order. The other arguments, and the result, are those of `expert_mlp`.
    """
    act = bound(act)
    operands = (
        require_tensor("tokens", tokens),
        parts_of("w1", w1),
        parts_of("w2", w2),
        require_tensor("topk_ids", topk_ids),
        require_tensor("topk_weights", topk_weights),
        bias1,
        bias2,
    )
    options = (pairs, deterministic, schedule, precision)
    if not torch.compiler.is_compiling():
        outputs = _moe(*operands, act, *options, main_grad)
    elif main_grad or operators.has_quantized((), w1, w2):
        outputs = operators.uncompiled(_moe)(*operands, act, *options, main_grad)
    else:
        outputs = torch.ops.grouptile.moe(*operands, *operators.shared(act, tokens, *options))
    return act.epilogue._mlp_results(*outputs) if len(outputs) > 1 else outputs[0]


def _moe(
    tokens: Tensor,
    w1: list[Any],
    w2: list[Any],
    ids: Tensor,
    weights: Tensor,
    bias1: Tensor | None,
    bias2: Tensor | None,
    act: Bound,
    pairs: str,
    deterministic: bool | None,
    schedule: str | None,
    precision: str | None = None,
    main_grad: bool = False,
) -> list[Tensor]:
    _check_act(act)
    _check_tensors(tokens, w1[0], ids, weights)
    groups, others = (len(parts) if parts[0].ndim == 2 else parts[0].shape[0] for parts in (w1, w2))
    if others != groups:
        raise ValueError(f"`w2` has {others} groups; expected {groups}, as `w1` has")
    is_flat, count = tokens.ndim == 2, ids.shape[:-1]
    x, ids = (tokens, ids) if is_flat else (tokens[None].flatten(0, -2), ids[None].flatten(0, -2))
    offs, routing = route(ids, groups)
    options = (pairs, deterministic, schedule, precision, main_grad)
    try:
        y, *further = mlp(x, w1, w2, offs, weights.reshape(-1), bias1, bias2, act, *options, routing)
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("`x`", "`tokens`")) from None
    return [y if is_flat else y.view(*count, y.shape[1]), *further]


def _check_act(act: Bound) -> None:
    """Rows exist only inside the layer, so nothing outside it can vary along them."""
    epilogue = act.epilogue
    for name in act.inputs:
        if "row" in epilogue._input_axes[name]:
            raise ValueError(f"`act` binds `{name}`, which varies by row; sort the rows yourself and use `expert_mlp`")
    for name, axes in zip(epilogue.outputs[1:], epilogue._output_axes[1:]):
        if "row" in axes:
            raise ValueError(
                f"`act` outputs `{name}`, which varies by row; sort the rows yourself and use `expert_mlp`"
            )


def _check_tensors(tokens: Tensor, w1: Tensor, ids: Tensor, weights: Tensor) -> None:
    if tokens.ndim == 0 or tokens.shape[-1] != w1.shape[-1]:
        raise ValueError(f"`tokens` has shape {list(tokens.shape)}; expected [..., {w1.shape[-1]}], the k of `w1`")
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"`topk_ids` has type {ids.dtype}; expected integers")
    if not weights.is_floating_point():
        raise TypeError(f"`topk_weights` has type {weights.dtype}; expected a floating-point type")
    if ids.ndim != tokens.ndim or ids.shape[:-1] != tokens.shape[:-1]:
        expected = ", ".join([*map(str, tokens.shape[:-1]), "top"])
        raise ValueError(f"`topk_ids` has shape {list(ids.shape)}; expected [{expected}], a row for each token")
    if weights.shape != ids.shape:
        raise ValueError(f"`topk_weights` has shape {list(weights.shape)}; expected {list(ids.shape)}, as `topk_ids`")
    for name, tensor in (("topk_ids", ids), ("topk_weights", weights)):
        if tensor.device != tokens.device:
            raise ValueError(f"`{name}` is on {tensor.device}; expected {tokens.device}, where `tokens` is")


operators.define(
    "moe",
    "Tensor tokens, Tensor[] w1, Tensor[] w2, Tensor topk_ids, Tensor topk_weights, Tensor? bias1, Tensor? bias2",
    _moe,
)
