"""Readies the weights of a low-precision call: the program quantises them itself, unless a kept copy serves."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from .._core.tensors import require_memory, stacked, tensors_of
from .._epilogue import LINEAR
from .._quantized import Quantized, Transposed
from .layer import WEIGHTS, Arguments, Layer, Options, Request, layer_for
from .weight_cache import cached_weight

_QUANTIZED = frozenset({Quantized, Transposed})


def with_weights_quantized(layer: Layer, request: Request, arguments: Arguments, in_graph: bool) -> Arguments:
    """Replaces weights in `arguments`. `in_graph` says that they are an operator's, which a graph may have called."""
    if layer.options.precision is None and _QUANTIZED.isdisjoint(map(type, arguments.values())):
        return arguments
    transposes = request.direction == "backward" or layer.operation in ("dact", "dx")
    for name in arguments.keys() & WEIGHTS:
        require_memory(name, arguments[name])
        if f"{name}.mT" not in arguments:
            arguments[name] = _ready(layer, name, arguments[name], transposes, name in request.transposes, in_graph)
    return arguments


def _ready(layer: Layer, name: str, w: Any, transposes: bool, both_ways: bool, in_graph: bool) -> Any:
    """The pass multiplies `w.mT` if it `transposes`, and the copy is made of what it multiplies."""
    if type(w) in _QUANTIZED:
        source = w.mT if isinstance(w, Transposed) else w
        # FP8 tensor cores need k contiguous, and square blocks can be transposed without changing a value.
        if transposes == (source is not w) or source.format not in ("fp8_128x128", "fp8_tensor") or source.ndim != 3:
            return w
        if not (copy := cached_weight(source.parts, (source.format, True), partial(_transpose, source), in_graph)):
            return w
    elif layer.options.precision is None:
        return w
    else:
        make = partial(_quantize, layer, name, w, transposes, both_ways)
        if not (copy := cached_weight(tensors_of(w), (layer.options.precision, transposes), make, in_graph)):
            return stacked(w) if isinstance(w, list) else w
    return copy.mT if transposes else copy


def _transpose(w: Quantized) -> Quantized:
    parts = (part.mT if part.ndim else part for part in w.parts)
    return Quantized._of(w.format, [part.clone(memory_format=torch.contiguous_format) for part in parts])


def _quantize(layer: Layer, name: str, w: Any, transposes: bool, both_ways: bool) -> Quantized:
    """A copy for the cache. With `both_ways`, the same kernel gives the cache the transpose for the backward pass."""
    whole, precision = stacked(w) if isinstance(w, list) else w, layer.options.precision
    quantizer = layer_for(layer.native.weight_format, LINEAR, Options(precision=precision))
    request = Request("inference", transposes=[name] if both_ways else [])
    copies: dict[str, Quantized] = quantizer.run(request, {name: whole.mT if transposes else whole}, whole)
    if both_ways:
        cached_weight(tensors_of(w), (precision, True), lambda: copies[f"{name}.mT"], in_graph=False)
    return copies["values"]
