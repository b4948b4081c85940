"""The one place where tensors meet the native library."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from . import _native
from ._epilogue import Epilogue, Value, parsed_schedule

# In the order of Rust's `DType`.
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_DTYPES = (*_FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}


class Settings(NamedTuple):
    """The options that all kernels of one call share, forward and backward."""

    pairs: str
    deterministic: bool | None
    schedule: _native.Schedule

    @staticmethod
    def of(epilogue: Epilogue, pairs: str, deterministic: bool | None, schedule: str | None) -> Settings:
        if not isinstance(pairs, str):
            raise TypeError(f"`pairs` is {pairs!r}; expected 'halves' or 'interleave:N'")
        if not isinstance(deterministic, bool | None):
            raise TypeError(f"`deterministic` is {deterministic!r}; expected True, False or None")
        if not isinstance(schedule, str | None):
            raise TypeError(f"`schedule` is {schedule!r}; expected text, such as 'tile 128 x 128'")
        return Settings(pairs, deterministic, parsed_schedule(epilogue, schedule or ""))


class Launched(NamedTuple):
    """A kernel that ran on a GPU."""

    name: str
    kind: str  # rows, wgrad, apply, sum_slots or repack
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


def require_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"`{name}` is a {type(value).__name__}; expected a tensor")
    return value


def _code(name: str, dtype: torch.dtype) -> int:
    if dtype not in _CODES:
        raise TypeError(f"`{name}` has type {dtype}; expected bf16, f16, f32, f64, bool, uint8 or a signed integer")
    return _CODES[dtype]


def _describe(name: str, value: object, device: torch.device) -> tuple[int, int, Sequence[int], Sequence[int]]:
    tensor = require_tensor(name, value)
    if tensor.device != device:
        raise ValueError(f"`{name}` is on {tensor.device}; expected {device}, where the first operand is")
    if tensor.layout is not torch.strided or tensor.is_neg():
        raise TypeError(f"`{name}` is sparse or lazily negated; expected an ordinary dense tensor")
    return tensor.data_ptr(), _code(name, tensor.dtype), tensor.shape, tensor.stride()


def beside(offs: Tensor, operand: Tensor) -> Tensor:
    """Offsets on the operand's device. Those that come from the CPU are checked on the way."""
    if require_tensor("offs", offs).is_cpu and operand.is_cuda and operand.ndim > 0:
        _native.check_offsets(_describe("offs", offs, offs.device), len(operand))
        return offs.to(operand.device)
    return offs


def launch(
    form: str,
    epilogue: Epilogue,
    operands: Mapping[str, Tensor],
    offs: Tensor | None,
    inputs: Mapping[str, Value],
    settings: Settings,
    kernel: str,
    wanted: Mapping[str, torch.dtype | None] | None = None,
    into: Tensor | None = None,
) -> list[Tensor]:
    """Runs one native call, and returns its outputs in the epilogue's order.

    `wanted` picks outputs and their types. `into` is a contiguous tensor to take the only output.
    """
    device = next(iter(operands.values())).device
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"`{next(iter(operands))}` is on {device}; expected the CPU or a CUDA device")
    first, *second = (_describe(name, operand, device) for name, operand in operands.items())
    tensors, constants = [], []
    for name, value in inputs.items():
        if isinstance(value, Tensor):
            tensors.append((name, _describe(name, value, device)))
        elif isinstance(value, numbers.Real):
            constants.append((name, float(value)))
        else:
            raise TypeError(f"`{name}` is a {type(value).__name__}; expected a tensor or a number")
    pairs, deterministic, schedule = settings
    prepared = _native.prepare(
        form,
        epilogue._program,
        (first, second[0] if second else None, None if offs is None else _describe("offs", offs, device)),
        tensors,
        constants,
        [(name, None if dtype is None else _code(name, dtype)) for name, dtype in wanted.items()] if wanted else [],
        (pairs, deterministic, torch.are_deterministic_algorithms_enabled(), schedule, kernel),
        device.index if device.type == "cuda" else None,
    )

    if into is None:
        outputs = [_allocate(shape, _DTYPES[code], device) for shape, code in prepared.outputs]
    else:
        outputs = [into]
    addresses = [output.data_ptr() for output in outputs]
    if device.type == "cpu":
        prepared.run(addresses, 0, 0)
        return outputs

    workspace = _allocate([prepared.workspace], torch.uint8, device) if prepared.workspace else None
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    prepared.run(addresses, 0 if workspace is None else workspace.data_ptr(), stream)
    _devices_used.add(device.index)
    for launches in list(_recorders.values()):
        for name, kind, key, reduce in prepared.kernels:
            launches.append(
                Launched(name, kind, key, reduce, 0 if kind in ("sum_slots", "repack") else prepared.workspace)
            )
    return outputs


def _allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Every element will be written, so this skips the NaN fill that deterministic mode gives `torch.empty`."""
    if not torch.are_deterministic_algorithms_enabled():
        return torch.empty(shape, dtype=dtype, device=device)
    storage = torch.UntypedStorage(torch.Size(shape).numel() * dtype.itemsize, device=device)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape)
