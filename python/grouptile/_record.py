"""What has run on the GPUs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from . import _native


class Launched(NamedTuple):
    """A kernel that ran on a GPU."""

    name: str
    kind: str  # rows, wgrad, apply, sum_slots, repack, amax, quantize or dequantize
    key: str  # in the cache
    reduce: str | None  # slots or atomic, if it has a reduction
    workspace: int  # bytes of slots and copies, counted with the call's main kernel


_recorders: dict[int, list[Launched]] = {}
_devices_used: set[int] = set()


@contextmanager
def record() -> Iterator[list[Launched]]:
    """Collects the kernels that are launched inside the block, on any thread."""
    launches: list[Launched] = []
    _recorders[id(launches)] = launches
    try:
        yield launches
    finally:
        del _recorders[id(launches)]


def synchronize() -> None:
    """Waits for the GPUs that grouptile has used, and raises `ValueError` if a kernel has met bad offsets."""
    for device in sorted(_devices_used):
        _native.synchronize(device)


def note(prepared: _native.Prepared | _native.Conversion) -> None:
    for launches in list(_recorders.values()):
        for name, kind, key, reduce in prepared.kernels:
            is_main = kind in ("rows", "wgrad", "apply")
            launches.append(Launched(name, kind, key, reduce, prepared.workspace if is_main else 0))
