"""Checks a call's weights, and takes them apart into the arguments of a layer's programs.

The weight `w1` gives `w1` itself, then any `w1.a`, `w1.b` and `w1.scale`. A pair's gate gives those of `w1.gate`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.sharded import local
from .._core.tensors import require_memory, require_tensor
from .._quantized import Quantized, Transposed
from .._runtime.layer import Arguments
from .._weights import LoRA, Pair, Weight
from .arguments import rows_dtype


def weight(name: str, w: Weight, rows: Tensor | Quantized, is_dense: bool = False) -> Arguments:
    """For weights that multiply `rows`. A dense weight is a matrix, and becomes the only group."""
    if isinstance(w, LoRA):
        return _adapted(name, w, rows, is_dense)
    if isinstance(w, Pair):
        return _paired(name, w, rows, is_dense)
    if isinstance(w, (Tensor, Quantized, Transposed)):
        if (require_tensor(name, w) if isinstance(w, Tensor) else w).ndim != 3 - is_dense:
            expected = "[n, k], as `offs` is None" if is_dense else "[groups, n, k]"
            raise ValueError(f"`{name}` has shape {list(w.shape)}; expected {expected}")
        return {name: _one_group(w) if is_dense else local(name, w)}
    if is_dense:
        raise TypeError(f"`{name}` is a {type(w).__name__}; expected one matrix, as `offs` is None")
    return {name: _matrices(name, w)}


def _one_group(w: Tensor | Quantized | Transposed) -> Any:
    """A list keeps the tensor itself, with its `main_grad`."""
    if isinstance(w, Transposed):
        return _one_group(w.mT).mT
    return [w] if isinstance(w, Tensor) else Quantized._of(w.format, [p[None] if p.ndim else p for p in w.parts])


def _matrices(name: str, w: Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(w, (list, tuple, torch.nn.ParameterList)):
        raise TypeError(f"`{name}` is a {type(w).__name__}; expected a tensor, or a list of one for each group")
    matrices = list(w)
    if not matrices:
        raise ValueError(f"`{name}` is an empty list; expected a matrix for each group")
    first = matrices[0]
    for at, matrix in enumerate(matrices):
        if require_tensor(f"{name}[{at}]", matrix).ndim != 2 or matrix.shape != first.shape:
            expected = f"{list(first.shape)}, as `{name}[0]` has" if at else "[n, k]"
            raise ValueError(f"`{name}[{at}]` has shape {list(matrix.shape)}; expected {expected}")
        if matrix.dtype != first.dtype:
            raise TypeError(f"`{name}[{at}]` has type {matrix.dtype}; expected {first.dtype}, as `{name}[0]` has")
        if matrix.device != first.device:
            raise ValueError(f"`{name}[{at}]` is on {matrix.device}; expected {first.device}, where `{name}[0]` is")
    return matrices


def _shape(w: Any) -> list[int]:
    return [len(w), *w[0].shape] if isinstance(w, list) else list(w.shape)


def _paired(name: str, w: Pair, rows: Tensor | Quantized, is_dense: bool) -> Arguments:
    if name not in ("w", "w1"):
        raise TypeError(f"`{name}` is a Pair, which only the weight before an activation can be")
    gate = f"{name}.gate"
    parts = weight(gate, w.gate, rows, is_dense) | weight(f"{name}.up", w.up, rows, is_dense)
    of_gate, of_up = _shape(parts[gate])[is_dense:], _shape(parts[f"{name}.up"])[is_dense:]
    if of_gate != of_up:
        raise ValueError(f"`{gate}` has shape {of_gate}; expected {of_up}, as `{name}.up` has")
    return {part.replace(".up", ""): value for part, value in parts.items()}


def _adapted(name: str, w: LoRA, rows: Tensor | Quantized, is_dense: bool) -> Arguments:
    parts = weight(name, w.base, rows, is_dense)
    halves = [half for half in (f"{name}.gate", name) if half in parts]
    *groups, n, k = _shape(parts[name])[is_dense:]
    a, b = require_tensor(f"{name}.a", w.a), require_tensor(f"{name}.b", w.b)
    a, b = (a, b) if is_dense else (local(f"{name}.a", a), local(f"{name}.b", b))
    if a.ndim != len(groups) + 2 or list(a.shape) != [*groups, a.shape[-2], k] or not a.shape[-2]:
        expected = ", ".join(map(str, [*groups, "rank", k]))
        raise ValueError(f"`{name}.a` has shape {list(a.shape)}; expected [{expected}], with a rank of 1 or more")
    if list(b.shape) != (fitting := [*groups, n * len(halves), a.shape[-2]]):
        raise ValueError(f"`{name}.b` has shape {list(b.shape)}; expected {fitting}")
    if isinstance(w.scale, bool) or not isinstance(w.scale, (int, float)):
        raise TypeError(f"`{name}.scale` is a {type(w.scale).__name__}; expected a number")
    for label, factor in ((f"{name}.a", a), (f"{name}.b", b)):
        if not factor.is_floating_point():
            raise TypeError(f"`{label}` has type {factor.dtype}; expected a floating-point type")
        require_memory(label, factor)

    dtype = rows_dtype(rows)
    a, b = (each.to(dtype, memory_format=torch.contiguous_format) for each in (a, b))
    a, b = (a[None], b[None]) if is_dense else (a, b)
    for half, own in zip(halves, b.chunk(2, 1) if len(halves) == 2 else [b]):
        adapter = a, own, w.scale
        if f"{half}.a" in parts:  # two adapters are one of both their ranks
            inner = parts[f"{half}.b"] * parts[f"{half}.scale"]
            adapter = torch.cat([parts[f"{half}.a"], a], 1), torch.cat([inner, own * w.scale], 2), 1.0
        parts[f"{half}.a"], parts[f"{half}.b"], parts[f"{half}.scale"] = adapter
    return parts
