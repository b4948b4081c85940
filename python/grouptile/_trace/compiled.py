"""Records a function under `torch.compile`. Dynamo traces the recording, and so guards all that the function reads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional as F

from .._core import compat
from .frames import CUSTOM_BACKWARD, objection_to_type_test, refusal
from .recording import Recording, Step
from .replay import Labels, NeedsNumbers, Script, translate
from .traced import Traced

# These work on a proxy, but Dynamo does not know that.
_UNLISTED: Any = {F.hardsigmoid, F.hardswish, F.sigmoid, F.tanh, torch.rand_like, torch.empty_like, torch.full_like}


def plan_in_graph(function: Callable[..., Any], recording: Recording) -> tuple[Traced, Any]:
    """The epilogue, and where its inputs are. Numbers that Dynamo has made symbolic are inputs if they can be."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

    start = _begin()
    result = recording.run(function)
    _check_inlined(start)
    steps, lines = tuple(recording.steps), tuple(recording.lines or ())
    constants = [guard_scalar(number) if has_static_value(number) else None for number in recording.numbers]
    while True:
        epilogue, found = _translated(steps, result, recording.dtype, tuple(constants), lines)
        if epilogue is not None:
            return epilogue, found
        for at in found:
            constants[at] = guard_scalar(recording.numbers[at])


@compat.constant_to_dynamo
def _begin() -> int:
    compat.dynamo_overridable().update(_UNLISTED)
    torch.compiler.allow_in_graph(F.rms_norm)  # inlined, it fails without a weight
    return len(compat.dynamo_inlined())


@compat.constant_to_dynamo
def _check_inlined(start: int) -> None:
    """Dynamo never asks a proxy for its class, so this looks at the code that it has traced since `_begin`."""
    forwards = {getattr(function.forward, "__code__", None) for function in _subclasses(torch.autograd.Function)}
    for code in compat.dynamo_inlined()[start:]:
        if objection := CUSTOM_BACKWARD if code in forwards else objection_to_type_test(code):
            raise refusal(objection[0], f'File "{code.co_filename}", line {code.co_firstlineno}', objection[1])


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


@compat.constant_to_dynamo
def _translated(
    steps: Sequence[Step], result: int, dtype: torch.dtype, constants: Sequence[float | None], lines: Sequence[str]
) -> tuple[Traced | None, Any]:
    """What `plan_in_graph` returns, or else the positions of numbers that cannot be inputs."""
    try:
        text, pairs, inputs = translate(Script(steps, result, dtype, constants), Labels("traced", lines=lines))
    except NeedsNumbers as needed:
        return None, tuple(needed.positions)
    return Traced(text, pairs), tuple(inputs)
