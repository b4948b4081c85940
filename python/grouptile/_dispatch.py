"""`grouptile::launch`: one native call as an operator, for tracers, dispatch modes and tensors without memory."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._epilogue import Epilogue, Value, named
from ._gathered import Gathered
from ._launch import DTYPES, Settings, code_of, run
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
    """What `launch` was given."""
    call, rest = _parsed(text), iter(tensors)
    first, offs = next(rest), next(rest) if call["offs"] else None
    inputs = {name: next(rest) for name in call["tensors"]} | call["numbers"]
    indices = {name: next(rest) for name in call.get("gathered", ())}
    second: list[Operand] = list(rest) if call["flipped"] is None else [Matrices(list(rest), call["flipped"])]
    pairs, deterministic, scheduled, schedule = call["settings"]
    settings = Settings.of(named(scheduled), pairs, deterministic, schedule)
    wanted = {name: None if code is None else DTYPES[code] for name, code in call["wanted"].items()}
    operands: dict[str, Any] = dict(zip(call["operands"], (first, *second)))
    operands |= {name: Gathered(operands[name], index.contiguous()) for name, index in indices.items()}
    return call["form"], named(call["epilogue"]), operands, offs, inputs, settings, call["kernel"], wanted


def _example(name: str, tensor: Operand) -> tuple[int, int, list[int], list[int]]:
    """A description with the sizes that the trace began with. Reading those adds no guard."""
    # A size that depends on data has no such value. It counts rows, so any will do.
    shape = [size if isinstance(size, int) else size.node.hint for size in tensor.shape]
    shape = [1 if size is None else int(size) for size in shape]
    return 0, code_of(name, tensor.dtype), shape, [torch.Size(shape[at + 1 :]).numel() for at in range(len(shape))]


def _infer(
    form: str,
    epilogue: Epilogue,
    operands: Mapping[str, Any],
    offs: Tensor | None,
    inputs: Mapping[str, Value],
    settings: Settings,
    kernel: str,
    wanted: Mapping[str, torch.dtype | None],
) -> list[Tensor]:
    """Empty outputs. The native checks give errors and types, and the axes give shapes, which may be symbolic."""
    operands = {name: each.blank() if isinstance(each, Gathered) else each for name, each in operands.items()}
    first, *second = operands.values()
    lead, *other = (_example(name, operand) for name, operand in operands.items())
    checked = _native.prepare(
        form,
        epilogue._program,
        (lead, other[0] if other else None, None if offs is None else _example("offs", offs)),
        [(name, _example(name, value)) for name, value in inputs.items() if isinstance(value, Tensor)],
        [(name, value) for name, value in inputs.items() if not isinstance(value, Tensor)],
        [(name, None if dtype is None else code_of(name, dtype)) for name, dtype in wanted.items()],
        (settings.pairs, settings.deterministic, False, settings.schedule, kernel),
        None,
    )
    groups = 1 if offs is None else offs.shape[0]
    if form == "wgrad":
        shapes = [[groups, first.shape[1], second[0].shape[1]]]
    else:
        n = (second[0] if second else first).shape[1]
        cols = n // 2 if "2*col" in epilogue._input_axes[epilogue.inputs[0]] else n
        extents = {"group": groups, "row": first.shape[0], "col": cols, "2*col": 2 * cols}
        chosen = (axes for name, axes in zip(epilogue.outputs, epilogue._output_axes) if not wanted or name in wanted)
        shapes = [[extents[axis] for axis in axes] for axes in chosen]
    return [first.new_empty(shape, dtype=DTYPES[code]) for shape, (_, code) in zip(shapes, checked.outputs)]


define_kernel(
    "launch(str call, Tensor[] tensors) -> Tensor[]",
    lambda call, tensors: run(*_arguments(call, tensors)),
    lambda call, tensors: _infer(*_arguments(call, tensors)),
)
