"""Quantised copies of weights, kept inside `with gt.cache_weights():`."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from .._core import compat
from .._quantized import Quantized


class _Entry(NamedTuple):
    copy: Quantized
    kind: Hashable  # its precision or format, and whether it is of the transpose
    stamp: list[tuple[int, int]]  # each source's version and address
    sizes: Counter[int]  # the bytes that it was made from, by the id of their storage
    watchers: list[object]  # weak references that drop the entry when one of those storages dies


class _Cache:
    """What one block keeps. A weight is known by its memory, as autograd may hand a backward pass an alias of it."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, _Entry] = {}
        # For each storage that a forward pass has read, the ids of the parameters that were seen at each offset.
        self.owners: weakref.WeakKeyDictionary[UntypedStorage, dict[int, set[int]]] = weakref.WeakKeyDictionary()

    def note(self, sources: Sequence[Tensor]) -> None:
        for source in sources:
            owners = self.owners.setdefault(source.untyped_storage(), {}).setdefault(
                int(source.storage_offset()), set()
            )
            if isinstance(base := source if source._base is None else source._base, Parameter):
                owners.add(id(base))

    def knows(self, source: Tensor) -> bool:
        """False for memory that several parameters take turns in, such as a buffer that they are gathered into."""
        owners = self.owners.get(source.untyped_storage(), {}).get(int(source.storage_offset()))
        return owners is not None and len(owners) < 2

    def get(self, sources: Sequence[Tensor], kind: Hashable, make: Callable[[], Quantized]) -> Quantized:
        stream = torch.cuda.current_stream(sources[0].device).cuda_stream if sources[0].is_cuda else None
        storages = [source.untyped_storage() for source in sources]
        views = ((source.storage_offset(), source.shape, source.stride(), source.dtype) for source in sources)
        key = (kind, stream, *map(id, storages), *views)
        stamp = [(0 if source.is_inference() else source._version, source.data_ptr()) for source in sources]
        if (entry := self.entries.get(key)) and entry.stamp == stamp:
            return entry.copy
        del entry
        self.entries.pop(key, None)  # first, so that the new copy can take the old one's memory

        sizes: Counter[int] = Counter()
        for source, storage in zip(sources, storages):
            sizes[id(storage)] += source.nbytes
        self._evict(kind, {id(storage): storage.nbytes() - sizes[id(storage)] for storage in storages})
        copy = make()
        watchers: list[object] = [weakref.ref(storage, lambda _: self.entries.pop(key, None)) for storage in storages]
        self.entries[key] = _Entry(copy, kind, stamp, sizes, watchers)
        return copy

    def _evict(self, kind: Hashable, room: dict[int, int]) -> None:
        """Keeps the newest copies of this kind, as far as their sources fit in the `room` that each storage has."""
        for key, entry in reversed(self.entries.copy().items()):
            shared = room.keys() & entry.sizes.keys() if entry.kind == kind else set()
            if any(entry.sizes[storage] > room[storage] for storage in shared):
                self.entries.pop(key, None)
            else:
                room |= {storage: room[storage] - entry.sizes[storage] for storage in shared}


_open: list[_Cache] = []  # in all threads
_current: ContextVar[_Cache | None] = ContextVar("grouptile_weight_cache", default=None)


@contextmanager
def cache_weights() -> Iterator[None]:
    """Inside this block, a `precision` quantises each weight once. Use it where the weights do not change.

    It covers this thread's calls and their backward passes. The copies go when the outermost block ends.
    """
    if _current.get() in _open:
        yield
        return
    cache = _Cache()
    _current.set(cache)
    _open.append(cache)
    try:
        yield
    finally:
        _open.remove(cache)
        cache.entries.clear()


def clear_weight_cache() -> None:
    """Drops the copies that `cache_weights` has kept so far. Call it after changing weights inside the block."""
    for cache in _open.copy():
        cache.entries.clear()


def cached_weight(
    sources: Sequence[Tensor], kind: Hashable, make: Callable[[], Quantized], in_graph: bool
) -> Quantized | None:
    """The kept copy of this `kind`, from `make` if it is new. `None` means that nothing may be kept.

    `in_graph` says that the sources are arguments of an operator, which a compiled graph may have called.
    """
    if not _open or not _may_keep(sources, in_graph):
        return None
    if compat.backward_pass() >= 0:  # it may run on a thread of autograd's
        caches = _open.copy()
    elif (own := _current.get()) is not None and own in _open:
        own.note(sources)
        caches = [own]
    else:
        return None
    return next((cache.get(sources, kind, make) for cache in caches if all(map(cache.knows, sources))), None)


def _may_keep(sources: Sequence[Tensor], in_graph: bool) -> bool:
    """A CUDA graph must quantise at each replay, and a compiled graph overwrites its own buffers uncounted."""
    if in_graph and not all(source.requires_grad or isinstance(source, Parameter) for source in sources):
        return False
    if not sources[0].is_cuda:
        return True
    with torch.cuda.device(sources[0].device):
        # On another stream, a compiled graph may be warming up in the memory pool of a CUDA graph.
        is_warm_up = in_graph and torch.cuda.current_stream() != torch.cuda.default_stream()
        return not (is_warm_up or torch.cuda.is_current_stream_capturing())
