"""Where a call's tensors meet the native library."""

from __future__ import annotations

import json
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _native
from ._epilogue import Bound, Epilogue, Value
from ._gathered import Gathered
from ._weights import Matrices, Operand

# In the order of Rust's `DType`.
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
DTYPES = (*_FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}

_ORDINARY = frozenset({Tensor, torch.nn.Parameter, float, int, type(None)})
_COMPOSITE = (Matrices, Gathered)
_dispatch_modes = torch._C._len_torch_dispatch_stack


def check_options(pairs: object, deterministic: object, schedule: object) -> None:
    if not isinstance(pairs, str):
        raise TypeError(f"`pairs` is {pairs!r}; expected 'halves' or 'interleave:N'")
    if deterministic is not None and not isinstance(deterministic, bool):
        raise TypeError(f"`deterministic` is {deterministic!r}; expected True, False or None")
    if schedule is not None and not isinstance(schedule, str):
        raise TypeError(f"`schedule` is {schedule!r}; expected text, such as 'tile 128 x 128'")


class Settings(NamedTuple):
    """The options that all kernels of one call share, forward and backward."""

    pairs: str
    deterministic: bool | None
    schedule: _native.Schedule  # the call's text, laid over the epilogue's own
    source: tuple[str, str]  # that epilogue's key, and that text
    rehearsal: list[tuple[Any, ...]] | None = None  # takes the arguments of `prepare`, and then nothing runs

    @staticmethod
    def of(epilogue: Epilogue, pairs: str, deterministic: bool | None, schedule: str | None) -> Settings:
        check_options(pairs, deterministic, schedule)
        return _settings(epilogue, pairs, deterministic, schedule or "")


@lru_cache(maxsize=256)
def _settings(epilogue: Epilogue, pairs: str, deterministic: bool | None, schedule: str) -> Settings:
    return Settings(pairs, deterministic, epilogue._program.schedule(schedule), (epilogue._key, schedule))


class Launched(NamedTuple):
    """A kernel that ran on a GPU."""

    name: str
    kind: str  # rows, wgrad, apply, sum_slots or repack
    key: str  # in the cache
    reduce: str | None  # slots or atomic, if it has a reduction
    workspace: int  # bytes of slots and copies, counted with the call's main kernel


_recorders: dict[int, list[Launched]] = {}
_devices_used: set[int] = set()
# Inside `record`, each is called after a launch with its device and stream, while the call's tensors still live.
observers: list[Callable[[_native.Prepared, Settings, int, int], None]] = []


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


def require_number(name: str, value: object) -> float:
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"`{name}` is a {type(value).__name__}; expected a tensor or a number")
    return float(value)


def code_of(name: str, dtype: torch.dtype) -> int:
    if dtype not in _CODES:
        raise TypeError(f"`{name}` has type {dtype}; expected bf16, f16, f32, f64, bool, uint8 or a signed integer")
    return _CODES[dtype]


def _describe(name: str, tensor: Tensor, device: torch.device) -> tuple[int, int, Sequence[int], Sequence[int]]:
    if tensor.device != device:
        raise ValueError(f"`{name}` is on {tensor.device}; expected {device}, where the first operand is")
    if tensor.layout is not torch.strided or tensor.is_neg():
        raise TypeError(f"`{name}` is sparse or lazily negated; expected an ordinary dense tensor")
    code = _CODES.get(tensor.dtype)
    return tensor.data_ptr(), code_of(name, tensor.dtype) if code is None else code, tensor.shape, tensor.stride()


def places_of(matrices: Matrices) -> list[int] | None:
    """Each matrix's address, if they are all laid out alike."""
    strides = matrices.parts[0].stride()
    if any(part.layout is not torch.strided or part.is_neg() or part.stride() != strides for part in matrices.parts):
        return None
    return [part.data_ptr() for part in matrices.parts]


def _describe_stack(name: str, matrices: Matrices, device: torch.device) -> Any:
    return *_describe(name, matrices.first, device)[:2], matrices.shape, matrices.stride()


def beside(offs: Tensor, operand: Tensor) -> Tensor:
    """Offsets on the operand's device. Those that come from the CPU are checked on the way."""
    if require_tensor("offs", offs).is_cpu and operand.is_cuda and operand.ndim > 0:
        if type(offs) in _ORDINARY:
            _native.check_offsets(_describe("offs", offs, offs.device), len(operand))
        return offs.to(operand.device)
    return offs


def is_watched(first: Tensor | Gathered, *others: object) -> bool:
    """Whether a call must go through PyTorch's dispatcher: for a mode, a tensor subclass or the meta device."""
    if isinstance(first, Gathered):
        return is_watched(*first.parts, *others)
    if _dispatch_modes() or first.is_meta or type(first) not in _ORDINARY:
        return True
    return not _ORDINARY.issuperset(map(type, others)) and any(
        is_watched(*other.parts) if isinstance(other, _COMPOSITE) else isinstance(other, Tensor) and is_watched(other)
        for other in others
    )


def is_transformed() -> bool:
    """Whether forward-mode differentiation or a transform of `torch.func` is under way."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


_shortcut = _native.Shortcut((Tensor, torch.nn.Parameter), DTYPES, getattr(torch._C, "_cuda_getCurrentRawStream", None))


def linear_at_once(
    act: Bound, x: Tensor, w: object, offs: object, pairs: str, deterministic: bool | None, schedule: str | None
) -> list[Tensor] | None:
    """`grouped_linear` with the least Python, or `None` if the call needs autograd or anything else that is unusual."""
    if type(x) not in _ORDINARY or not x.is_cuda or _recorders or _dispatch_modes():
        return None
    if torch._C._is_any_autocast_enabled() or torch._C._get_deterministic_algorithms() or is_transformed():
        return None
    epilogue, inputs = act
    lines, ordinal = Settings.of(epilogue, pairs, deterministic, schedule).schedule, x.get_device()
    _devices_used.add(ordinal)
    operands, records = (x, w, offs), torch.is_grad_enabled()
    return _shortcut.linear(epilogue._program, operands, inputs, pairs, deterministic, lines, ordinal, records)


def launch(
    form: str,
    epilogue: Epilogue,
    operands: Mapping[str, Any],
    offs: Tensor | None,
    inputs: Mapping[str, Value],
    settings: Settings,
    kernel: str,
    wanted: Mapping[str, torch.dtype | None] | None = None,
) -> list[Tensor]:
    """Runs one native call, and returns its outputs in the epilogue's order. `wanted` picks outputs and their types.

    Where PyTorch has to see the call, it becomes the operator `grouptile::launch`: tensors, and the rest as text.
    """
    if not is_watched(*operands.values(), offs, *inputs.values()):
        return run(form, epilogue, operands, offs, inputs, settings, kernel, wanted)

    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    gathered = {name: operand.index for name, operand in operands.items() if isinstance(operand, Gathered)}
    first, *second = (operand.source if name in gathered else operand for name, operand in operands.items())
    listed = second[0] if second and isinstance(second[0], Matrices) else None
    call = {
        "form": form,
        "kernel": kernel,
        "operands": list(operands),
        "gathered": list(gathered),
        "flipped": None if listed is None else listed.flipped,
        "offs": offs is not None,
        "tensors": list(tensors),
        "numbers": {name: require_number(name, value) for name, value in inputs.items() if name not in tensors},
        "wanted": {name: None if dtype is None else code_of(name, dtype) for name, dtype in (wanted or {}).items()},
        "settings": [settings.pairs, settings.deterministic, *settings.source],
        "epilogue": epilogue._key,
    }
    ends = [] if offs is None else [require_tensor("offs", offs)]
    arguments = [first, *ends, *tensors.values(), *gathered.values(), *(second if listed is None else listed.parts)]
    outputs: list[Tensor] = torch.ops.grouptile.launch.default(json.dumps(call), arguments)
    return outputs


def run(
    form: str,
    epilogue: Epilogue,
    operands: Mapping[str, Any],
    offs: Tensor | None,
    inputs: Mapping[str, Value],
    settings: Settings,
    kernel: str,
    wanted: Mapping[str, torch.dtype | None] | None = None,
    into: Operand | None = None,
    accumulate: bool = False,
) -> list[Tensor]:
    """`launch`, on tensors that have memory.

    `into` takes a weight gradient in place of a new tensor: contiguous, or contiguous matrices that have places.
    """
    given, gather = _gathering(operands, settings, kernel)
    lead, *others = given
    first = given[lead]
    device, ordinal = first.device, first.get_device() if first.is_cuda else None
    if ordinal is None and not first.is_cpu:
        raise ValueError(f"`{lead}` is on {device}; expected the CPU or a CUDA device")
    described, second, places = _describe(lead, first, device), None, None
    for name in others:
        operand = given[name]
        if type(operand) is Matrices and (places := places_of(operand)):
            second = _describe_stack(name, operand, device)
        else:
            operand = operand.stacked() if type(operand) is Matrices else require_tensor(name, operand)
            second = _describe(name, operand, device)
    tensors, constants = [], []
    for name, value in inputs.items():
        if isinstance(value, Tensor):
            tensors.append((name, _describe(name, value, device)))
        else:
            constants.append((name, require_number(name, value)))
    if into is not None:
        places = [part.data_ptr() for part in into.parts] if isinstance(into, Matrices) else None
        onto = _describe_stack("out", into, device) if isinstance(into, Matrices) else _describe("out", into, device)
        tensors += [("onto", onto)] if accumulate else []

    pairs, deterministic, schedule, _, rehearsal = settings
    strict = torch.are_deterministic_algorithms_enabled()
    arguments = (
        form,
        epilogue._program,
        (described, second, None if offs is None else _describe("offs", require_tensor("offs", offs), device)),
        tensors,
        constants,
        [(name, None if dtype is None else code_of(name, dtype)) for name, dtype in wanted.items()] if wanted else (),
        (pairs, deterministic, strict, schedule, kernel),
    )
    # For the CPU, `prepare` only checks the call and gives the outputs' shapes, which is all that a rehearsal needs.
    prepared = _native.prepare(*arguments, ordinal if rehearsal is None else None, places, gather)

    outputs, addresses = [], []
    allocate = _unfilled if strict else torch.empty
    if into is None:
        for shape, code in prepared.outputs:
            outputs.append(output := allocate(shape, dtype=DTYPES[code], device=device))
            addresses.append(output.data_ptr())
    else:
        addresses.append(0 if places else onto[0])
    if rehearsal is not None:
        rehearsal.append((*arguments, ordinal, places, gather))
    elif ordinal is None:
        prepared.run(addresses, 0, 0)
    else:
        size = prepared.workspace
        workspace = allocate([size], dtype=torch.uint8, device=device) if size else None
        stream = torch._C._cuda_getCurrentRawStream(ordinal)
        prepared.run(addresses, 0 if workspace is None else workspace.data_ptr(), stream)
        _devices_used.add(ordinal)
        if _recorders:
            _note(prepared)
            for observe in observers:
                observe(prepared, settings, ordinal, stream)
    return outputs


def _gathering(
    operands: Mapping[str, Any], settings: Settings, kernel: str
) -> tuple[Mapping[str, Any], tuple[int, int, int] | None]:
    """Leaves a gathered operand to the kernel, with its position, index and rows, or else has them copied."""
    for at, (name, operand) in enumerate(operands.items()):
        if type(operand) is Gathered:
            if operand.suits_kernel() and _native.gathers(settings.schedule, kernel, at, operand.source.get_device()):
                return {**operands, name: operand.packed()}, (at, operand.index.data_ptr(), len(operand.index))
            return {**operands, name: operand.copy() if settings.rehearsal is None else operand.blank()}, None
    return operands, None


def _note(prepared: _native.Prepared) -> None:
    for launches in list(_recorders.values()):
        for name, kind, key, reduce in prepared.kernels:
            launches.append(
                Launched(name, kind, key, reduce, 0 if kind in ("sum_slots", "repack") else prepared.workspace)
            )


def _unfilled(shape: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty` without the NaN fill that deterministic mode gives it, as every element will be written."""
    storage = torch.UntypedStorage(torch.Size(shape).numel() * dtype.itemsize, device=device)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, ())  # no strides means contiguous
