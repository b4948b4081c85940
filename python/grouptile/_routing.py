"""From tokens to rows sorted by expert and back, in a fixed order and without waiting for the device."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ._dispatch import define_kernel
from ._gathered import copy_rows
from ._tensors import is_watched, require_tensor


class Routing(NamedTuple):
    """A row is one choice of one token."""

    choices: Tensor  # [rows]: each row's place in the flattened `topk_ids`
    tokens: Tensor  # [rows]: each row's token
    rows: Tensor  # [tokens, top]: each choice's row


def route(ids: Tensor, groups: int) -> tuple[Tensor, Routing]:
    """Each group's end row, and the routing, for `ids[tokens, top]`. Ids out of range sort past the last group."""
    offs, *rest = (torch.ops.grouptile.route.default if is_watched(ids) else _route)(ids, groups)
    return offs, Routing(*rest)


def gather(source: Tensor, index: Tensor, again: bool = False) -> Tensor:
    """`source[index]`. The backward passes `again`, or a compiler would merge the two calls and save the copy."""
    return (torch.ops.grouptile.gather.default if is_watched(source, index) else _gather)(source, index, again)


def combine(y: Tensor, rows: Tensor) -> Tensor:
    """`y[rows].sum(1)` in one pass, adding in float32 in the order of the choices."""
    return (torch.ops.grouptile.combine.default if is_watched(y, rows) else _combine)(y, rows)


def _route(ids: Tensor, groups: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    require_tensor("topk_ids", ids)
    narrow = torch.int16 if groups < 2**15 else torch.int32  # a radix sort takes one pass for each byte
    keys, choices = ids.reshape(-1).long().clamp(-1, groups).remainder_(groups + 1).to(narrow).sort(stable=True)
    offs = torch.searchsorted(keys, torch.arange(groups, dtype=narrow, device=ids.device), right=True, out_int32=True)
    if torch.are_deterministic_algorithms_enabled():  # then `scatter` is itself a sort, and a slower one
        rows = choices.int().argsort(stable=True)
    else:
        rows = torch.empty_like(choices).scatter_(0, choices, torch.arange(len(choices), device=ids.device))
    return offs, choices, choices // max(ids.shape[1], 1), rows.view(ids.shape)


def _route_fake(ids: Tensor, groups: int) -> tuple[Tensor, ...]:
    shapes = ([ids.numel()], [ids.numel()], ids.shape)
    return ids.new_empty([groups], dtype=torch.int32), *(ids.new_empty(shape, dtype=torch.int64) for shape in shapes)


def _gather(source: Tensor, index: Tensor, again: bool) -> Tensor:
    return copy_rows(require_tensor("topk_weights", source), index)  # the one source that is the caller's


def _combine(y: Tensor, rows: Tensor) -> Tensor:
    if not y.numel():
        return y.new_zeros(len(rows), y.shape[1])
    starts = torch.arange(0, rows.numel(), rows.shape[1], device=rows.device)
    return torch.embedding_bag(y.detach(), rows.reshape(-1), starts)[0]


define_kernel("route(Tensor ids, SymInt groups) -> (Tensor, Tensor, Tensor, Tensor)", _route, _route_fake)
define_kernel(
    "gather(Tensor source, Tensor index, bool again) -> Tensor",
    _gather,
    lambda source, index, again: source.new_empty([index.shape[0], *source.shape[1:]]),
)
define_kernel(
    "combine(Tensor y, Tensor rows) -> Tensor", _combine, lambda y, rows: y.new_empty([rows.shape[0], y.shape[1]])
)
