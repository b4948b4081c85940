"""Runs a pass of a layer. Where PyTorch has to see it, the pass is one operator, `grouptile::launch`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._core import compat
from .._core.tensors import DTYPES, is_watched, require_memory, tensors_of
from .._epilogue import named
from .._quantized import Quantized, Transposed, assembled, taken_apart
from .layer import ADAPTERS, WEIGHTS, Arguments, Layer, Options, Request, layer_for
from .transposes import note_saved, worth_saving
from .weights import with_weights_quantized

LIBRARY = torch.library.Library("grouptile", "DEF")


def launch(layer: Layer, request: Request, arguments: Arguments) -> Arguments:
    """The results by name. The first argument must have the call's rows, and decides its device."""
    first = _first_tensor(arguments)
    if is_watched(arguments.values(), first):
        return _dispatch(layer, request._replace(transposes=()), arguments)  # a compiler plans its own memory
    if not request.transposes:
        return layer.run(request, with_weights_quantized(layer, request, arguments, in_graph=False), first)
    saved = worth_saving(request.transposes, arguments)
    arguments = with_weights_quantized(layer, request, arguments, in_graph=False)
    results = layer.run(request._replace(transposes=[*saved]), arguments, first)
    note_saved(saved, results)
    return results


def _first_tensor(arguments: Arguments) -> Tensor:
    first = next(iter(arguments.values()))
    return first if isinstance(first, Tensor) else tensors_of(first)[0]


def _dispatch(layer: Layer, request: Request, arguments: Arguments) -> Arguments:
    """An operator takes only tensors, so the rest of the call goes as text."""
    for name, value in arguments.items():
        require_memory(name.removeprefix("act.").removeprefix("post."), value)
    apart = {name: taken_apart(value) for name, value in arguments.items()}
    call = {
        "version": _native.VERSION,
        "operation": layer.operation,
        "direction": request.direction,
        "wanted": [(name, str(dtype), transposed) for name, dtype, transposed in request.wanted],
        "arguments": {name: structure for name, (structure, _) in apart.items()},
        "options": layer.options,
        "act": layer.epilogue._key,
        "post": None if layer.post is None else layer.post._key,
    }
    results = _infer(layer, request, arguments)
    parts = iter(torch.ops.grouptile.launch.default(json.dumps(call), [t for _, ts in apart.values() for t in ts]))
    return {name: assembled(format, parts) for name, format, _, _ in results}


@lru_cache(maxsize=1024)
def _parse(text: str) -> tuple[Layer, Request, dict[str, Any]]:
    call = json.loads(text)
    if call.get("version") != _native.VERSION:
        raise RuntimeError("this graph was decomposed with another version of grouptile; export the model again")
    dtypes = {str(dtype): dtype for dtype in DTYPES}
    request = Request(call["direction"], [(name, dtypes[dtype], flag) for name, dtype, flag in call["wanted"]])
    post = None if call["post"] is None else named(call["post"])
    return layer_for(call["operation"], named(call["act"]), Options(*call["options"]), post), request, call["arguments"]


def _arguments(structures: dict[str, Any], tensors: Iterator[Tensor]) -> Arguments:
    return {name: assembled(structure, tensors) for name, structure in structures.items()}


def _real(call: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    layer, request, structures = _parse(call)
    arguments = with_weights_quantized(layer, request, _arguments(structures, iter(tensors)), in_graph=True)
    return [part for result in layer.run(request, arguments, tensors[0]).values() for part in taken_apart(result)[1]]


def _fake(call: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Rust gives the layouts for example sizes. Only the number of rows stays symbolic."""
    layer, request, structures = _parse(call)
    first, results = tensors[0], []
    for _, _, rows_per_row, parts in _infer(layer, request, _arguments(structures, iter(tensors))):
        for dtype, shape, strides in parts:
            sizes = [first.shape[0] * rows_per_row, *shape[1:]] if shape and rows_per_row is not None else shape
            results.append(first.new_empty_strided(sizes, strides, dtype=dtype))
    return results


def _infer(layer: Layer, request: Request, arguments: Arguments) -> list[_native._Inferred]:
    return layer.native.infer(request, [(name, _outline(name, value)) for name, value in arguments.items()])


def _outline(name: str, value: Any) -> Any:
    """Reading a size with `int` has a compiler guard it. That is done for all that a result's layout depends on."""

    def dense(tensor: Tensor) -> tuple[torch.dtype, list[int]]:
        read_first = int if name in (*WEIGHTS, *ADAPTERS, "offs", "route.offs") else compat.example_size
        return tensor.dtype, [*map(read_first, tensor.shape[:1]), *map(int, tensor.shape[1:])]

    if isinstance(value, list):
        return value[0].dtype, [len(value), *dense(value[0])[1]]
    if isinstance(value, (Quantized, Transposed)):
        source = value if isinstance(value, Quantized) else value.mT
        return (source.format, source is not value, *map(dense, taken_apart(source)[1]), None)[:5]
    return dense(value) if isinstance(value, Tensor) else value


LIBRARY.define("launch(str call, Tensor[] tensors) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
LIBRARY.impl("launch", _real, "CompositeExplicitAutograd")
LIBRARY.impl("launch", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("grouptile::launch", _fake, lib=LIBRARY)
