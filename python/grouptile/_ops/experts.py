"""The expert MLP on sorted rows, and the whole layer on routed tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd.function import forward
from .._core.sharded import local
from .._core.tensors import require_memory, require_tensor
from .._epilogue import Epilogue
from .._runtime.layer import Arguments, Options, checked_options
from .._trace.calls import Act
from .._weights import Weight
from . import operators
from .arguments import autocast, is_dense, main_grad_owners, optional
from .epilogues import Epilogues, checked_epilogues
from .rows import run_on_rows
from .weights import weight

_SWIGLU = Epilogue.built_in("swiglu")


def expert_mlp(
    x: Tensor,
    w1: Weight,
    w2: Weight,
    offs: Tensor | None = None,
    act: Act = _SWIGLU,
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
    receives `prob` and applies it itself. For a dense call without `offs`, the kinds of weights, `seed`, `precision`
    and `main_grad`, see `grouped_linear`.
    """
    weights = weight("w1", w1, require_tensor("x", x), is_dense(offs)) | weight("w2", w2, x, offs is None)
    epilogues = checked_epilogues(act, post, seed, x, pairs, precision)
    bias1, bias2 = local("bias1", bias1), local("bias2", bias2)
    others, options = (offs, prob, bias1, bias2), checked_options(pairs, deterministic, schedule, precision)
    if not torch.compiler.is_compiling():
        outputs = _mlp(x, weights, *others, epilogues, options, main_grad)
    elif main_grad or operators.has_quantized(epilogues.act.epilogue._formats[1:], *weights.values()):
        outputs = operators.uncompiled(_mlp)(x, weights, *others, epilogues, options, main_grad)
    else:
        outputs = torch.ops.grouptile.expert_mlp(*operators.operands(x, weights, others, epilogues, options))
    return epilogues.act.epilogue._mlp_results(*outputs) if len(outputs) > 1 else outputs[0]


def _mlp(
    x: Tensor,
    weights: Arguments,
    offs: Tensor | None,
    prob: Tensor | None,
    bias1: Tensor | None,
    bias2: Tensor | None,
    epilogues: Epilogues,
    options: Options,
    main_grad: bool = False,
) -> Sequence[Any]:
    others = optional(prob=prob, bias1=bias1, bias2=bias2)
    return run_on_rows("expert_mlp", x, weights, offs, others, epilogues, options, main_grad)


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
    weights = weight("w1", w1, require_tensor("tokens", tokens)) | weight("w2", w2, tokens)
    bias1, bias2 = local("bias1", bias1), local("bias2", bias2)
    others = require_tensor("topk_ids", topk_ids), require_tensor("topk_weights", topk_weights), bias1, bias2
    epilogues = checked_epilogues(act, post, seed, tokens, pairs, precision)
    options = checked_options(pairs, deterministic, schedule, precision)
    if not torch.compiler.is_compiling():
        outputs = _moe(tokens, weights, *others, epilogues, options, main_grad)
    elif main_grad or operators.has_quantized((), *weights.values()):
        outputs = operators.uncompiled(_moe)(tokens, weights, *others, epilogues, options, main_grad)
    else:
        outputs = torch.ops.grouptile.moe(*operators.operands(tokens, weights, others, epilogues, options))
    return epilogues.act.epilogue._mlp_results(*outputs) if len(outputs) > 1 else outputs[0]


def _moe(
    tokens: Tensor,
    weights: Arguments,
    ids: Tensor,
    prob: Tensor,
    bias1: Tensor | None,
    bias2: Tensor | None,
    epilogues: Epilogues,
    options: Options,
    main_grad: bool = False,
) -> Sequence[Any]:
    leading, choices = tokens.shape[:-1], ids.shape
    if tokens.ndim != 2:
        tokens, ids, prob = _flattened(tokens, ids, prob)
    arguments = {"tokens": tokens, **weights, "topk_ids": ids, "topk_weights": prob}
    arguments |= optional(bias1=bias1, bias2=bias2) | epilogues.arguments(choices, "topk_ids")
    owners = main_grad_owners(main_grad, arguments)
    y, *further = forward(epilogues.layer("moe", options), autocast(arguments, options.precision), owners)
    y = y if len(leading) == 1 else y.view(*leading, y.shape[1])
    return [y, *epilogues.unflattened(further, choices)] if further else [y]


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
    "expert_mlp", "Tensor x, Tensor[] w1, Tensor[] w2, Tensor? offs, Tensor? prob, Tensor? bias1, Tensor? bias2", _mlp
)
operators.define(
    "moe",
    "Tensor tokens, Tensor[] w1, Tensor[] w2, Tensor topk_ids, Tensor topk_weights, Tensor? bias1, Tensor? bias2",
    _moe,
)
