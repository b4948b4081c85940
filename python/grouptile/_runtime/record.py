"""What has run on the GPUs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .. import _native
from .layer import Layer, devices_used, observers


class Launched(NamedTuple):
    """A kernel that ran on a GPU."""

    name: str
    kind: str  # rows, wgrad, apply, route, combine, narrow, sum_slots, repack, amax, quantize or dequantize
    key: str  # in the cache
    reduce: str | None  # slots or atomic, if it has a reduction
    workspace: int  # bytes of slots and copies, counted with the call's main kernel


@contextmanager
def observing(observer: Callable[[Layer, _native.Enqueued], None]) -> Iterator[None]:
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)


@contextmanager
def record() -> Iterator[list[Launched]]:
    """Collects the kernels that are launched inside the block, on any thread."""
    launches: list[Launched] = []

    def note(_: Layer, enqueued: _native.Enqueued) -> None:
        uncounted = enqueued.workspace
        for name, kind, key, reduce in enqueued.kernels:
            workspace = uncounted if kind in ("rows", "wgrad", "apply", "narrow") else 0
            launches.append(Launched(name, kind, key, reduce, workspace))
            uncounted -= workspace

    with observing(note):
        yield launches


def synchronize() -> None:
    """Waits for the GPUs that grouptile has used, and raises `ValueError` if a kernel has met bad offsets."""
    for device in sorted(devices_used):
        _native.synchronize(device)
