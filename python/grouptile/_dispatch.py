"""`grouptile::launch`: one native call as an operator, for tracers, dispatch modes and tensors without memory."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._epilogue import Epilogue, Value, named
from ._gathered import Gathered
from ._launch import Settings, Wanted, coded, formats_of, run
from ._quantized import PLAIN, Quantized, Transposed, assembled, blank, described_parts
from ._tensors import DTYPES, code_of
from ._weights import Matrices, Operand

LIBRARY = torch.library.Library("grouptile", "DEF")


def define_kernel(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Registers an operator that is opaque to compilers and records no autograd."""
    name = schema.partition("(")[0]
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"grouptile::{name}", fake, lib=LIBRARY)


_parsed = lru_cache(maxsize=1024)(json.loads)


def _arguments(text: str, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """What `launch` was given. The text may be that of a program which an earlier release exported."""
    call, rest = _parsed(text), iter(tensors)
    shells = call.get("shells", [PLAIN] * len(call["operands"]))
    first, offs = assembled(shells[0], rest), next(rest) if call["offs"] else None
    inputs = {name: next(rest) for name in call["tensors"]} | call["numbers"]
    indices = {name: next(rest) for name in call.get("gathered", ())}
    is_listed = call["flipped"] is not None
    second = [Matrices(list(rest), call["flipped"])] if is_listed else [assembled(shell, rest) for shell in shells[1:]]
    pairs, deterministic, scheduled, *others = call["settings"]
    settings = Settings.of(named(scheduled), pairs, deterministic, *others)
    wanted = {name: DTYPES[how] if isinstance(how, int) else how for name, how in call["wanted"].items()}
    operands: dict[str, Any] = dict(zip(call["operands"], (first, *second)))
    operands |= {name: Gathered(operands[name], index.contiguous()) for name, index in indices.items()}
    return call["form"], named(call["epilogue"]), operands, offs, inputs, settings, call["kernel"], wanted


def _example(name: str, tensor: Operand) -> tuple[int, int, list[int], list[int]]:
    """A description with the sizes that the trace began with. Reading those adds no guard."""
    # A size that depends on data has no such value. It counts rows, so any will do.
    shape = [size if isinstance(size, int) else size.node.hint for size in tensor.shape]
    shape = [1 if size is None else int(size) for size in shape]
    return 0, code_of(name, tensor.dtype), shape, [torch.Size(shape[at + 1 :]).numel() for at in range(len(shape))]


def _example_operand(name: str, operand: Any) -> Any:
    if isinstance(operand, Transposed) and isinstance(operand.mT, Tensor):
        return _example(name, operand.mT.mT)
    if isinstance(operand, (Quantized, Transposed)):
        return described_parts(name, operand, _example)
    return _example(name, operand)


def _infer(
    form: str,
    epilogue: Epilogue,
    operands: Mapping[str, Any],
    offs: Tensor | None,
    inputs: Mapping[str, Value],
    settings: Settings,
    kernel: str,
    wanted: Wanted,
) -> list[Tensor]:
    """Empty outputs. The native checks give errors and types, and the axes give shapes, which may be symbolic."""
    operands = {name: each.blank() if isinstance(each, Gathered) else each for name, each in operands.items()}
    first, *second = operands.values()
    lead, *other = (_example_operand(name, operand) for name, operand in operands.items())
    checked = _native.prepare(
        form,
        epilogue._program,
        (lead, other[0] if other else None, None if offs is None else _example("offs", offs)),
        [(name, _example(name, value)) for name, value in inputs.items() if isinstance(value, Tensor)],
        [(name, value) for name, value in inputs.items() if not isinstance(value, Tensor)],
        coded(wanted),
        (settings.pairs, settings.deterministic, False, settings.schedule, kernel),
        None,
        precision=settings.precision,
    )
    groups = 1 if offs is None else offs.shape[0]
    if form == "wgrad":
        return [first.new_empty([groups, first.shape[1], second[0].shape[1]], dtype=DTYPES[checked.outputs[0][1]])]
    n = (second[0] if second else first).shape[1]
    cols = n // 2 if "2*col" in epilogue._input_axes[epilogue.inputs[0]] else n
    extents = {"group": groups, "row": first.shape[0], "col": cols, "2*col": 2 * cols}
    chosen = (axes for name, axes in zip(epilogue.outputs, epilogue._output_axes) if not wanted or name in wanted)
    like = first.values if isinstance(first, Quantized) else first
    shapes: list[Sequence[int]] = []
    for axes, format in zip(chosen, formats_of(epilogue, wanted)):
        shape = [extents[axis] for axis in axes]
        shapes += [shape] if format is None else [part.shape for part in blank(like, format, shape).parts]
    return [like.new_empty(shape, dtype=DTYPES[code]) for shape, (_, code) in zip(shapes, checked.outputs)]


define_kernel(
    "launch(str call, Tensor[] tensors) -> Tensor[]",
    lambda call, tensors: partial(run, in_graph=True)(*_arguments(call, tensors)),
    lambda call, tensors: _infer(*_arguments(call, tensors)),
)
