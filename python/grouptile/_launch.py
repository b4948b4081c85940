"""Where a call's tensors meet the native library."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _native
from ._epilogue import Bound, Epilogue, Value
from ._gathered import Gathered
from ._memory import address_of, is_addressable, is_lazy, resolved
from ._quantized import Quantized, Transposed, assembled, blank, described_parts, taken_apart
from ._record import _devices_used, _recorders, note
from ._tensors import (
    _ORDINARY,
    DTYPES,
    _describe,
    _dispatch_modes,
    _unfilled,
    code_of,
    is_watched,
    require_memory,
    require_number,
    require_tensor,
)
from ._weight_cache import cached_weight, quantize_weight
from ._weights import Matrices, Operand

# Picks outputs, each in a type, in a format, or as it is declared.
Wanted: TypeAlias = Mapping[str, torch.dtype | str | None]


def check_options(pairs: object, deterministic: object, schedule: object, precision: object) -> None:
    if not isinstance(pairs, str):
        raise TypeError(f"`pairs` is {pairs!r}; expected 'halves' or 'interleave:N'")
    if deterministic is not None and not isinstance(deterministic, bool):
        raise TypeError(f"`deterministic` is {deterministic!r}; expected True, False or None")
    if schedule is not None and not isinstance(schedule, str):
        raise TypeError(f"`schedule` is {schedule!r}; expected text, such as 'tile 128 x 128'")
    if precision is not None and not isinstance(precision, str):
        raise TypeError(f"`precision` is {precision!r}; expected None, 'fp8_block', 'mxfp8', 'mxfp4' or 'nvfp4'")


class Settings(NamedTuple):
    """The options that all kernels of one call share, forward and backward."""

    pairs: str
    deterministic: bool | None
    schedule: _native.Schedule  # the call's text, laid over the epilogue's own
    source: tuple[str, str]  # that epilogue's key, and that text
    precision: str | None
    rehearsal: list[tuple[Any, ...]] | None = None  # takes the arguments of `prepare`, and then nothing runs

    @staticmethod
    def of(
        epilogue: Epilogue, pairs: str, deterministic: bool | None, schedule: str | None, precision: str | None = None
    ) -> Settings:
        check_options(pairs, deterministic, schedule, precision)
        return _settings(epilogue, pairs, deterministic, schedule or "", precision)


@lru_cache(maxsize=256)
def _settings(
    epilogue: Epilogue, pairs: str, deterministic: bool | None, schedule: str, precision: str | None
) -> Settings:
    if precision is not None:
        _native.precision_formats(precision)  # refuses an unknown one
    return Settings(pairs, deterministic, epilogue._program.schedule(schedule), (epilogue._key, schedule), precision)


# Inside `record`, each is called after a launch with its device and stream, while the call's tensors still live.
observers: list[Callable[[_native.Prepared, Settings, int, int], None]] = []


def places_of(name: str, matrices: Matrices) -> list[int] | None:
    """Each matrix's address, if they are all laid out alike."""
    strides = matrices.parts[0].stride()
    if any(is_lazy(part) or part.stride() != strides for part in matrices.parts):
        return None
    return [address_of(name, part) for part in matrices.parts]


def _describe_stack(name: str, matrices: Matrices, device: torch.device) -> Any:
    return *_describe(name, matrices.first, device)[:2], matrices.shape, matrices.stride()


def _describe_parts(name: str, operand: Quantized | Transposed, device: torch.device) -> Any:
    return described_parts(name, operand, partial(_describe, device=device))


def beside(offs: Tensor, operand: Tensor | Quantized) -> Tensor:
    """Offsets on the operand's device. Those that come from the CPU are checked on the way."""
    operand = operand.values if isinstance(operand, Quantized) else operand
    offs = resolved(require_tensor("offs", offs))
    if offs.is_cpu and operand.is_cuda and operand.ndim > 0:
        if type(offs) in _ORDINARY:
            _native.check_offsets(_describe("offs", offs, offs.device), len(operand))
        return offs.to(operand.device)
    return offs


def is_transformed() -> bool:
    """Whether forward-mode differentiation or a transform of `torch.func` is under way."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


_shortcut = _native.Shortcut((Tensor, torch.nn.Parameter), DTYPES, getattr(torch._C, "_cuda_getCurrentRawStream", None))


def linear_at_once(
    act: Bound, x: Any, w: object, offs: object, pairs: str, deterministic: bool | None, schedule: str | None
) -> list[Tensor] | None:
    """`grouped_linear` with the least Python, or `None` if the call needs autograd or anything else that is unusual."""
    if type(x) not in _ORDINARY or not x.is_cuda or _recorders or _dispatch_modes():
        return None
    if torch._C._is_any_autocast_enabled() or torch._C._get_deterministic_algorithms() or is_transformed():
        return None
    epilogue, inputs = act
    if not all(type(value) in _ORDINARY and is_addressable(value) for value in (x, w, offs, *inputs.values())):
        return None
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
    wanted: Wanted | None = None,
) -> list[Any]:
    """Runs one native call, and returns its outputs in the epilogue's order: tensors, or `Quantized`s.

    Where PyTorch has to see the call, it becomes the operator `grouptile::launch`: tensors, and the rest as text.
    """
    if not is_watched(*operands.values(), offs, *inputs.values()):
        outputs = run(form, epilogue, operands, offs, inputs, settings, kernel, wanted)
    else:
        outputs = _dispatched(form, epilogue, operands, offs, inputs, settings, kernel, wanted)
    if len(outputs) == len(wanted or epilogue.outputs):
        return outputs
    parts = iter(outputs)
    return [assembled((format, False), parts) for format in formats_of(epilogue, wanted)]


def formats_of(epilogue: Epilogue, wanted: Wanted | None) -> list[str | None]:
    """For each output that a call gives, its format if it has one."""
    declared = dict(zip(epilogue.outputs, epilogue._formats))
    asked = (
        (wanted[name] or format for name, format in declared.items() if name in wanted) if wanted else declared.values()
    )
    return [format if isinstance(format, str) else None for format in asked]


def coded(wanted: Wanted) -> list[tuple[str, int | str | None]]:
    return [(name, how if how is None or isinstance(how, str) else code_of(name, how)) for name, how in wanted.items()]


def _dispatched(
    form: str,
    epilogue: Epilogue,
    operands: Mapping[str, Any],
    offs: Tensor | None,
    inputs: Mapping[str, Value],
    settings: Settings,
    kernel: str,
    wanted: Wanted | None,
) -> list[Tensor]:
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    gathered = {name: operand.index for name, operand in operands.items() if isinstance(operand, Gathered)}
    sources = [operand.source if name in gathered else operand for name, operand in operands.items()]
    listed = sources.pop() if isinstance(sources[-1], Matrices) else None
    shells, (first, *second) = zip(*map(taken_apart, sources))
    call = {
        "form": form,
        "kernel": kernel,
        "operands": list(operands),
        "shells": shells,
        "gathered": list(gathered),
        "flipped": None if listed is None else listed.flipped,
        "offs": offs is not None,
        "tensors": list(tensors),
        "numbers": {name: require_number(name, value) for name, value in inputs.items() if name not in tensors},
        "wanted": dict(coded(wanted or {})),
        "settings": [settings.pairs, settings.deterministic, *settings.source, settings.precision],
        "epilogue": epilogue._key,
    }
    ends = [] if offs is None else [require_tensor("offs", offs)]
    last = listed.parts if listed is not None else second[0] if second else ()
    arguments = [*first, *ends, *tensors.values(), *gathered.values(), *last]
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
    wanted: Wanted | None = None,
    into: Operand | None = None,
    accumulate: bool = False,
    in_graph: bool = False,
) -> list[Tensor]:
    """`launch`, on tensors that have memory, which may be a compiled graph's. A quantised output comes as its parts.

    `into` takes a weight gradient in place of a new tensor: contiguous, or contiguous matrices that have places.
    """
    require_memory(**operands, offs=offs)
    require_memory(**inputs)
    given, gather = _gathering(operands, settings, kernel)
    given, inputs, offs = _resolved(given), _resolved(inputs), resolved(offs) if isinstance(offs, Tensor) else offs
    lead, *others = given
    pairs, deterministic, schedule, _, precision, rehearsal = settings
    is_quantized = type(given[lead]) is Quantized
    first = given[lead].values if is_quantized else given[lead]
    device, ordinal = first.device, first.get_device() if first.is_cuda else None
    if ordinal is None and not first.is_cpu:
        raise ValueError(f"`{lead}` is on {device}; expected the CPU or a CUDA device")
    described = _describe_parts(lead, given[lead], device) if is_quantized else _describe(lead, first, device)
    second, places = None, None
    for name in others:
        operand = given[name]
        if type(operand) is Transposed or (precision is not None and form == "linear"):
            operand = _as_multiplied(name, operand, device, precision, rehearsal is not None, in_graph)
        if type(operand) in (Quantized, Transposed):
            second = _describe_parts(name, operand, device)
        elif type(operand) is Matrices and (places := places_of(name, operand)):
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
        places = places_of("out", into) if isinstance(into, Matrices) else None
        onto = _describe_stack("out", into, device) if isinstance(into, Matrices) else _describe("out", into, device)
        tensors += [("onto", onto)] if accumulate else []

    strict = torch.are_deterministic_algorithms_enabled()
    arguments = (
        form,
        epilogue._program,
        (described, second, None if offs is None else _describe("offs", require_tensor("offs", offs), device)),
        tensors,
        constants,
        coded(wanted) if wanted else (),
        (pairs, deterministic, strict, schedule, kernel),
    )
    # For the CPU, `prepare` only checks the call and gives the outputs' shapes, which is all that a rehearsal needs.
    prepared = _native.prepare(*arguments, ordinal if rehearsal is None else None, places, gather, precision)

    outputs, addresses = [], []
    allocate = _unfilled if strict else torch.empty
    if into is None:
        for shape, code in prepared.outputs:
            outputs.append(output := allocate(shape, dtype=DTYPES[code], device=device))
            addresses.append(output.data_ptr())
    else:
        addresses.append(0 if places else onto[0])
    if rehearsal is not None:
        rehearsal.append((*arguments, ordinal, places, gather, precision))
    elif ordinal is None:
        prepared.run(addresses, 0, 0)
    else:
        size = prepared.workspace
        workspace = allocate([size], dtype=torch.uint8, device=device) if size else None
        stream = torch._C._cuda_getCurrentRawStream(ordinal)
        prepared.run(addresses, 0 if workspace is None else workspace.data_ptr(), stream)
        _devices_used.add(ordinal)
        if _recorders:
            note(prepared)
            for observe in observers:
                observe(prepared, settings, ordinal, stream)
    return outputs


def _resolved(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: resolved(value) if isinstance(value, Tensor) else value for name, value in values.items()}


def _as_multiplied(
    name: str, w: Any, device: torch.device, precision: str | None, rehearses: bool, in_graph: bool
) -> Any:
    """`w` in the format of `precision` unless it has one, and with its blocks along k if that changes no value."""
    source = w.mT if isinstance(w, Transposed) else w
    if isinstance(source, Quantized):
        if source is w or source.format not in ("fp8_128x128", "fp8_tensor") or source.ndim != 3:
            return w
        format, first = source.format, source.values
    else:
        assert precision is not None
        format = _native.precision_formats(precision)[1]
        first = source.first if isinstance(source, Matrices) else require_tensor(name, source)
        _describe(name, resolved(first), device)  # refuses another device, before anything runs there
    if rehearses:
        return blank(first, format, w.shape)
    request = name, source, format, source is not w
    return cached_weight(*request, in_graph) or quantize_weight(*request)


def _gathering(
    operands: Mapping[str, Any], settings: Settings, kernel: str
) -> tuple[Mapping[str, Any], tuple[int, int, int] | None]:
    """Leaves a gathered operand to the kernel, with its position, index and rows, or else has them copied."""
    for at, (name, operand) in enumerate(operands.items()):
        if type(operand) is Gathered:
            if operand.suits_kernel() and _is_gathered(operands, settings, kernel, at, operand.source.get_device()):
                return {**operands, name: operand.packed()}, (at, operand.index.data_ptr(), len(operand.index))
            return {**operands, name: operand.copy() if settings.rehearsal is None else operand.blank()}, None
    return operands, None


def _is_gathered(operands: Mapping[str, Any], settings: Settings, kernel: str, at: int, ordinal: int) -> bool:
    """The pass that quantises rows gathers them too, but a kernel that widens its weights cannot."""
    if settings.precision is not None:
        return True
    return type(operands.get("w")) not in (Quantized, Transposed) and _native.gathers(
        settings.schedule, kernel, at, ordinal
    )
