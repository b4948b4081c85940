"""Readies the weights of a low-precision call: the program quantises them itself, unless a kept copy serves."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from .._core.tensors import require_memory, stacked, tensors_of
from .._epilogue import LINEAR
from .._quantized import Quantized, Transposed
from .layer import INFERENCE, WEIGHTS, Arguments, Layer, Options, Request, layer_for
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
            arguments[name] = _ready(layer, name, arguments[name], transposes, in_graph)
    return arguments


def kept_transposes(layer: Layer, names: Sequence[str], arguments: Arguments) -> Arguments:
    """The transposes of those of these weights that have kept copies. A training pass makes the others itself."""
    for name in names:
        require_memory(name, arguments[name])
    copies = {f"{name}.mT": _kept(layer, name, arguments[name], True, in_graph=False) for name in names}
    return {name: copy for name, copy in copies.items() if copy is not None}


def _ready(layer: Layer, name: str, w: Any, transposes: bool, in_graph: bool) -> Any:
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
    elif not (copy := _kept(layer, name, w, transposes, in_graph)):
        return stacked(w) if isinstance(w, list) else w
    return copy.mT if transposes else copy


def _kept(layer: Layer, name: str, w: Any, transposes: bool, in_graph: bool) -> Quantized | None:
    make = partial(_quantize, layer, name, w, transposes)
    return cached_weight(tensors_of(w), (layer.options.precision, transposes), make, in_graph)


def _transpose(w: Quantized) -> Quantized:
    parts = (part.mT if part.ndim else part for part in w.parts)
    return Quantized._of(w.format, [part.clone(memory_format=torch.contiguous_format) for part in parts])


def _quantize(layer: Layer, name: str, w: Any, transposes: bool) -> Quantized:
    whole = stacked(w) if isinstance(w, list) else w
    quantizer = layer_for(layer.native.weight_format, LINEAR, Options(precision=layer.options.precision))
    copy: Quantized = quantizer.run(INFERENCE, {name: whole.mT if transposes else whole}, whole)["values"]
    return copy
