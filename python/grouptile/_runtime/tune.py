"""Searches for the fastest schedule of each GEMM that a function launches."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch

from .. import _native
from .layer import Layer
from .record import observing


class Trial(NamedTuple):
    """How one schedule did in the last round that it ran in."""

    changes: str  # the lines in which it differs from the default, which itself has none
    ms: float
    speedup: float  # over the default in the same round


class Tuned(NamedTuple):
    """The result for one GEMM. `str` gives what `grouptile tune` prints."""

    kernel: str  # fc1, fc2, dact, dx, dw1 or dw2
    schedule: str  # the winner, as a block for `schedule=` or a `.gt` file
    speedup: float  # over the default; 1 if that stays
    trials: list[Trial]
    report: str

    def __str__(self) -> str:
        return self.report


_tuning = threading.Lock()


def tune(function: Callable[[], object], *, remember: bool = True, quiet: bool = False) -> list[Tuned]:
    """Calls `function` once, and races schedules for each distinct GEMM that it launches, backward passes included.

    The races read the GEMM's own tensors and write elsewhere, so `function` has its usual effects and no others.
    With `remember`, later calls of the same shape on this card get the winners, in other processes too. Unless
    `quiet`, it draws a progress bar and prints each result.
    """
    if not callable(function):
        raise TypeError(f"`function` is a {type(function).__name__}; expected something to call, as `lambda: step(x)`")
    for name, value in (("remember", remember), ("quiet", quiet)):
        if not isinstance(value, bool):
            raise TypeError(f"`{name}` is {value!r}; expected True or False")
    results: dict[str, Tuned] = {}
    racing = threading.Lock()  # a backward pass has a thread for each device

    def race(layer: Layer, enqueued: _native.Enqueued) -> None:
        with racing, torch.cuda.device(enqueued.device):
            problem = enqueued.problem()
            if problem is None or problem in results:
                return
            # A race's outputs come from the driver, which needs back what PyTorch keeps in reserve.
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.empty_cache()
            kernel, block, speedup, trials, report = enqueued.tune(layer.epilogue.name, remember, not quiet)
            results[problem] = Tuned(kernel, block, speedup, [Trial(*trial) for trial in trials], report)
            if not quiet:
                print(report, flush=True)

    if not _tuning.acquire(blocking=False):
        raise RuntimeError("`tune` is already running, and two races would disturb each other")
    try:
        with observing(race):
            function()
    finally:
        _tuning.release()
    if not results:
        raise ValueError("`function` launched no GEMM of grouptile's on a GPU, so there is nothing to tune")
    return list(results.values())
