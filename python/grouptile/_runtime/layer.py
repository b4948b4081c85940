"""An operation with its activation and options, and the one call into Rust that runs a pass of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .. import _native
from .._core import compat
from .._core.tensors import DTYPES, readable, stacked, unfilled
from .._epilogue import Epilogue
from .._quantized import Quantized, Transposed

# By the names that Rust's `program::Operation` lists: tensors, numbers, lists of matrices and quantised operands.
Arguments: TypeAlias = dict[str, Any]
# A gradient: its argument's name, its type, and whether `n` is its contiguous dimension.
Wanted: TypeAlias = tuple[str, torch.dtype, bool]
FIRST_WEIGHTS = ("w", "w1", "w.gate", "w1.gate")  # those that multiply the call's rows
WEIGHTS = (*FIRST_WEIGHTS, "w2")
ADAPTERS = frozenset(f"{weight}.{part}" for weight in WEIGHTS for part in ("a", "b", "scale"))


class Request(NamedTuple):
    """Which program to run. A training pass names the gradients too, so that its backward is compiled beside it."""

    direction: str  # inference, training or backward
    wanted: Sequence[Wanted] = ()
    accumulated: Sequence[str] = ()  # the weights whose gradients will be added to a `main_grad`
    transposes: Sequence[str] = ()  # the weights that the pass may also return transposed in FP8, as `NAME.mT`


INFERENCE = Request("inference")


class Options(NamedTuple):
    pairs: str = "halves"
    deterministic: bool | None = None
    schedule: str | None = None
    precision: str | None = None


def checked_options(pairs: object, deterministic: object, schedule: object, precision: object) -> Options:
    if not isinstance(pairs, str):
        raise TypeError(f"`pairs` is {pairs!r}; expected 'halves' or 'interleave:N'")
    if deterministic is not None and not isinstance(deterministic, bool):
        raise TypeError(f"`deterministic` is {deterministic!r}; expected True, False or None")
    if schedule is not None and not isinstance(schedule, str):
        raise TypeError(f"`schedule` is {schedule!r}; expected text, such as 'tile 128 x 128'")
    if precision is not None and not isinstance(precision, str):
        raise TypeError(f"`precision` is {precision!r}; expected None, 'fp8_block', 'mxfp8', 'mxfp4' or 'nvfp4'")
    return Options(pairs, deterministic, schedule, precision)


TORCH = _native.Torch(
    dtypes=DTYPES,
    quantized=Quantized,
    transposed=Transposed,
    readable=readable,
    stacked=stacked,
    current_stream=compat.current_stream,
)

# Each is called after an operation has been enqueued on a GPU, while its tensors still live.
observers: list[Callable[[Layer, _native.Enqueued], None]] = []
devices_used: set[int] = set()


class Layer:
    """Get one from `layer_for`, as Rust keeps compiled programs by the layer's identity."""

    def __init__(self, operation: str, epilogue: Epilogue, options: Options, post: Epilogue | None = None) -> None:
        pairs, deterministic, schedule, precision = options
        self.operation, self.epilogue, self.options, self.post = operation, epilogue, options, post
        epilogues = epilogue._native, None if post is None else post._native
        self.native = _native.Layer(TORCH, operation, *epilogues, pairs, deterministic, schedule or "", precision)

    def run(self, request: Request, arguments: Arguments, first: Tensor) -> Arguments:
        """Runs on the device of `first`, on tensors that have memory. It may take items out of `arguments`."""
        if first.is_cuda:
            devices_used.add(ordinal := first.get_device())
        elif not first.is_cpu:
            raise ValueError(f"`{next(iter(arguments))}` is on {first.device}; expected the CPU or a CUDA device")
        strict = compat.is_deterministic()
        allocate = unfilled if strict else torch.empty_strided
        observer = partial(_notify, self) if observers else None
        gpu = ordinal if first.is_cuda else None
        searches = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
        results = self.native.run(request, arguments, first.device, gpu, strict, searches, allocate, observer)
        if searches:
            self._report_nan(results, request)
        return results

    def _report_nan(self, results: Arguments, request: Request) -> None:
        """Takes the findings of the search out of the results."""
        for name, epilogue in (("nan.act", self.epilogue), ("nan.post", self.post)):
            if (line := results.pop(name, 0)) > 0 and epilogue is not None:
                where = "backward" if request.direction == "backward" or self.operation == "dact" else "forward"
                quoted = epilogue._native.quote(int(line))
                raise RuntimeError(f"the {where} pass of `{epilogue.name}` made a NaN from numbers, at {quoted}")


layer_for = lru_cache(maxsize=1024)(Layer)


def _notify(layer: Layer, enqueued: _native.Enqueued) -> None:
    for observe in observers.copy():
        observe(layer, enqueued)
