"""Weights as a low-precision GEMM reads them, made once for each update."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import _native
from ._quantized import Quantized, Transposed, blank, quantize
from ._tensors import _describe, calling, require_tensor
from ._weights import Matrices

# These have the same blocks after a transpose.
_SYMMETRIC = ("fp8_128x128", "fp8_tensor")


class _Entry(NamedTuple):
    stamp: list[tuple[int, int]]  # each source's version and address
    copy: Quantized
    watchers: list[object]  # weak references that drop the entry when a source's storage dies


_entries: dict[Hashable, _Entry] = {}
_steps_are_replayed = False  # by a CUDA graph, which tells nobody


def clear_weight_cache() -> None:
    """Drops the quantised copies of all weights. Call it after a write that PyTorch does not count, as to `w.data`."""
    _entries.clear()


def as_multiplied(
    name: str, w: Any, device: torch.device, precision: str | None, rehearses: bool, in_graph: bool
) -> Quantized | Transposed:
    """`w` in the format of `precision` unless it has one, and with its blocks along k if that changes no value."""
    source = w.mT if isinstance(w, Transposed) else w
    if isinstance(source, Quantized):
        if source is w or source.format not in _SYMMETRIC or source.ndim != 3:
            return w  # type: ignore[no-any-return]
        format, parts = source.format, source.parts
    else:
        assert precision is not None
        format = _native.precision_formats(precision)[1]
        parts = source.parts if isinstance(source, Matrices) else [require_tensor(name, source)]
        _describe(name, parts[0], device)  # refuses another device, before anything runs there

    def make() -> Quantized:
        if isinstance(source, Quantized):
            return Quantized._of(format, *map(_transposed_copy, parts))
        with calling(x=name):
            return quantize(w.stacked() if isinstance(w, Matrices) else w if source is w else source.mT, format)

    if rehearses:
        return blank(parts[0], format, w.shape)
    _watch_optimizers()
    is_counted = (
        not _steps_are_replayed and not _is_sharding() and all(_counts_writes(part, in_graph) for part in parts)
    )
    if not is_counted or _is_for_cuda_graph(device):
        return make()
    return _cached(parts, (format, w.shape, source is not w or (isinstance(w, Matrices) and w.flipped)), make)


def _transposed_copy(part: Tensor) -> Tensor:
    return (part.mT if part.ndim else part).clone(memory_format=torch.contiguous_format)


def _counts_writes(tensor: Tensor, in_graph: bool) -> bool:
    """A compiled graph reuses its own buffers, and views its inputs, behind the version counter's back."""
    return not tensor.is_inference() and (not in_graph or tensor.requires_grad or type(tensor) is torch.nn.Parameter)


def _is_sharding() -> bool:
    """FSDP gathers new values into the same storage under the same version, and its tensors bear no mark."""
    states = sys.modules.get("torch.distributed._composable_state")
    return states is not None and any(hasattr(module, "unshard") for module in states._module_state_mapping)


def _is_for_cuda_graph(device: torch.device) -> bool:
    """A replay must quantise the weights of its day. Inductor also warms up in a graph's memory, and audits that."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            return True
    if not torch._C._is_key_in_tls("tree_manager_containers"):
        return False
    container = torch._C._get_obj_in_tls("tree_manager_containers").get(device.index)
    manager = container and container.tree_manager
    return manager is not None and bool(manager.stream == torch.cuda.current_stream(device))


def _cached(sources: Sequence[Tensor], how: Hashable, make: Callable[[], Quantized]) -> Quantized:
    first, storages = sources[0], [source.untyped_storage() for source in sources]
    stream = torch._C._cuda_getCurrentRawStream(first.get_device()) if first.is_cuda else None
    views = ((source.storage_offset(), source.stride(), source.dtype) for source in sources)
    key = (how, stream, *map(id, storages), *views)
    stamp = [(source._version, source.data_ptr()) for source in sources]
    if (entry := _entries.get(key)) and entry.stamp == stamp:
        return entry.copy
    del entry
    _entries.pop(key, None)  # so that the new copy can take the old one's memory
    copy = make()
    _entries[key] = _Entry(stamp, copy, [weakref.ref(each, lambda _: _entries.pop(key, None)) for each in storages])
    return copy


@cache
def _watch_optimizers() -> None:
    """Fused optimisers count no writes, and those with master weights copy them back through `.data`."""
    register_optimizer_step_post_hook(_disable_dynamo(_after_step))


def _after_step(*_: object) -> None:
    global _steps_are_replayed
    _steps_are_replayed |= torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    clear_weight_cache()
