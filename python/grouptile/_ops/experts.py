"""The expert MLP on sorted rows, and the whole layer on routed tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd.function import forward
from .._core.tensors import require_memory, require_tensor
from .._runtime.layer import Options, checked_options
from .._trace.calls import Act
from . import operators
from .arguments import Weight, autocast, main_grad_owners, offsets_beside, optional, weight
from .epilogues import Epilogues, checked_epilogues


def expert_mlp(
    x: Tensor,
    w1: Weight,
    w2: Weight,
    offs: Tensor,
    act: Act,
    *,
    prob: Tensor | None = None,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    post: Act | None = None,
    seed: int | Tensor | None = None,
    pairs: str = "halves",
    deterministic: bool | None = None,
    schedule: str | None = None,
    precision: str | None = None,
    main_grad: bool = False,
) -> Any:
    """`prob * post(act(x @ w1.T + bias1) @ w2.T + bias2)` for each group, in two GEMMs and a backward of four.

    The first output of `act` feeds `w2`. Any others follow `y` in a named tuple. An `act` that declares `prob[row]`
    receives `prob` and applies it itself. For weights that are lists or quantised, and for `seed`, `precision` and
    `main_grad`, see `grouped_linear`.
    """
    x, w1, w2 = require_tensor("x", x), weight("w1", w1), weight("w2", w2)
    epilogues = checked_epilogues(act, post, seed, x, pairs)
    others, options = (offs, prob, bias1, bias2), checked_options(pairs, deterministic, schedule, precision)
    if not torch.compiler.is_compiling():
        outputs = _mlp(x, w1, w2, *others, epilogues, options, main_grad)
    elif main_grad or operators.has_quantized(epilogues.act.epilogue._formats[1:], w1, w2):
        outputs = operators.uncompiled(_mlp)(x, w1, w2, *others, epilogues, options, main_grad)
    else:
        listed = map(operators.listed, (w1, w2))
        outputs = torch.ops.grouptile.expert_mlp(x, *listed, *others, *operators.shared(epilogues, x, options))
    return epilogues.act.epilogue._mlp_results(*outputs) if len(outputs) > 1 else outputs[0]


def _mlp(
    x: Tensor,
    w1: Any,
    w2: Any,
    offs: Tensor,
    prob: Tensor | None,
    bias1: Tensor | None,
    bias2: Tensor | None,
    epilogues: Epilogues,
    options: Options,
    main_grad: bool = False,
) -> Sequence[Any]:
    arguments = {"x": x, "w1": w1, "w2": w2, "offs": offsets_beside(offs, x)}
    arguments |= optional(prob=prob, bias1=bias1, bias2=bias2) | epilogues.arguments()
    owners = main_grad_owners(main_grad, arguments)
    return forward(epilogues.layer("expert_mlp", options), autocast(arguments, options.precision), owners)


def moe(
    tokens: Tensor,
    w1: Weight,
    w2: Weight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    act: Act,
    *,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    post: Act | None = None,
    seed: int | Tensor | None = None,
    pairs: str = "halves",
    deterministic: bool | None = None,
    schedule: str | None = None,
    precision: str | None = None,
    main_grad: bool = False,
) -> Any:
    """Each token's sum of `topk_weights * expert(token)`, for `tokens[..., hidden]` and `topk_ids[..., top]`.

    An id that is negative, or `groups` or more, adds nothing, whatever its weight. The host never waits for the
    device, and the sum has a fixed order. An input or a further output that varies by `row` is `[..., top]` or
    `[..., top, cols]`. The other arguments, and the result, are those of `expert_mlp`.
    """
    tokens, w1, w2 = require_tensor("tokens", tokens), weight("w1", w1), weight("w2", w2)
    others = require_tensor("topk_ids", topk_ids), require_tensor("topk_weights", topk_weights), bias1, bias2
    epilogues = checked_epilogues(act, post, seed, tokens, pairs)
    options = checked_options(pairs, deterministic, schedule, precision)
    if not torch.compiler.is_compiling():
        outputs = _moe(tokens, w1, w2, *others, epilogues, options, main_grad)
    elif main_grad or operators.has_quantized((), w1, w2):
        outputs = operators.uncompiled(_moe)(tokens, w1, w2, *others, epilogues, options, main_grad)
    else:
        listed = map(operators.listed, (w1, w2))
        outputs = torch.ops.grouptile.moe(tokens, *listed, *others, *operators.shared(epilogues, tokens, options))
    return epilogues.act.epilogue._mlp_results(*outputs) if len(outputs) > 1 else outputs[0]


def _moe(
    tokens: Tensor,
    w1: Any,
    w2: Any,
    ids: Tensor,
    weights: Tensor,
    bias1: Tensor | None,
    bias2: Tensor | None,
    epilogues: Epilogues,
    options: Options,
    main_grad: bool = False,
) -> Sequence[Any]:
    leading, choices = tokens.shape[:-1], ids.shape
    if tokens.ndim != 2:
        tokens, ids, weights = _flattened(tokens, ids, weights)
    arguments = {"tokens": tokens, "w1": w1, "w2": w2, "topk_ids": ids, "topk_weights": weights}
    arguments |= optional(bias1=bias1, bias2=bias2) | epilogues.arguments(choices, "topk_ids")
    owners = main_grad_owners(main_grad, arguments)
    y, *further = forward(epilogues.layer("moe", options), autocast(arguments, options.precision), owners)
    return [y if len(leading) == 1 else y.view(*leading, y.shape[1]), *epilogues.unflattened(further, choices)]


def _flattened(tokens: Tensor, ids: Tensor, weights: Tensor) -> list[Tensor]:
    """Each as a matrix with a row for each token."""
    if tokens.ndim == 0:
        raise ValueError("`tokens` has shape []; expected [..., hidden]")
    if ids.ndim != tokens.ndim or ids.shape[:-1] != tokens.shape[:-1]:
        expected = ", ".join([*map(str, tokens.shape[:-1]), "top"])
        raise ValueError(f"`topk_ids` has shape {list(ids.shape)}; expected [{expected}], a row for each token")
    if weights.shape != ids.shape:
        raise ValueError(f"`topk_weights` has shape {list(weights.shape)}; expected {list(ids.shape)}, as `topk_ids`")
    for name, tensor in (("tokens", tokens), ("topk_ids", ids), ("topk_weights", weights)):
        require_memory(name, tensor)
    return [tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None] for tensor in (tokens, ids, weights)]


operators.define(
    "expert_mlp", "Tensor x, Tensor[] w1, Tensor[] w2, Tensor offs, Tensor? prob, Tensor? bias1, Tensor? bias2", _mlp
)
operators.define(
    "moe",
    "Tensor tokens, Tensor[] w1, Tensor[] w2, Tensor topk_ids, Tensor topk_weights, Tensor? bias1, Tensor? bias2",
    _moe,
)
