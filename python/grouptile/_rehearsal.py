"""Compiles the kernels of a training step side by side, before the step asks for them one by one."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from . import _native

_LIMIT = 4096
_rehearsed: set[Hashable] = set()


def rehearse(key: Hashable, step: Callable[[list[tuple[Any, ...]]], None]) -> None:
    """Once for each `key`, has `step` list its calls without running them, and prepares each on a thread.

    Preparing releases the GIL, touches no stream and reads no tensor, so it is safe during graph capture.
    """
    if key in _rehearsed:
        return
    calls: list[tuple[Any, ...]] = []
    step(calls)
    with ThreadPoolExecutor(len(calls), "grouptile-compile") as pool:
        for pending in [pool.submit(_native.prepare, *call) for call in calls]:
            pending.result()
    if len(_rehearsed) >= _LIMIT:
        _rehearsed.clear()
    _rehearsed.add(key)
