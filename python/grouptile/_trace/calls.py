"""A function or a module in the place of an epilogue.

Unless a guard covers all that a function reads, it runs on proxies at every call. The steps and numbers that this
records are the key to its translation, so no translation can go stale.
"""

from __future__ import annotations

import marshal
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import CodeType
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.sharded import local
from .._core.tensors import tensors_of
from .._epilogue import Bound, Epilogue, Value, bound
from .compiled import plan_in_graph
from .frames import TraceError
from .guards import guarded
from .recording import NUMBER, Recording, Step
from .replay import Labels, NeedsNumbers, Script, translate
from .signature import name_of, owner_of, positional
from .traced import Traced, paths_of

Act: TypeAlias = Epilogue | Bound | Callable[..., Tensor]

_POWERS = ("__pow__", "__ipow__", "pow", "pow_", torch.pow)


def resolve(act: Act, x: object, pairs: str, name: str = "act") -> Bound:
    """The argument `name` as a bound epilogue, for a call with the first operand `x` and the layout `pairs`."""
    if is_function(act):
        act = _traced_call(act, x if isinstance(x, Tensor) else tensors_of(x)[0])
    else:
        act = act() if isinstance(act, Traced) and act._members else bound(act, name)
    require_layout(act.epilogue, pairs, name)
    if not act.inputs:
        return act
    axes = act.epilogue._input_axes
    return Bound(act.epilogue, {key: local(key, v) if "group" in axes[key] else v for key, v in act.inputs.items()})


def is_function(act: object) -> TypeGuard[Callable[..., Tensor]]:
    """Whether it is a function or a module to trace."""
    return not isinstance(act, (Epilogue, Bound, type)) and callable(act)


def require_layout(epilogue: Epilogue, pairs: str, name: str = "act") -> None:
    if isinstance(epilogue, Traced) and epilogue._pairs is not None and epilogue._pairs != pairs:
        raise ValueError(f"`pairs` is {pairs!r}; expected {epilogue._pairs!r}, as `{name}` splits its argument so")


class _Plan(NamedTuple):
    """An epilogue, and where in a recording its inputs are."""

    epilogue: Traced
    inputs: Sequence[tuple[str, str, int]]


def _traced_call(function: Callable[..., Any], x: Tensor) -> Bound:
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    if is_dynamo_compiling():
        return _recorded(function, x, dtype)[0]
    return guarded(function, dtype, partial(_recorded, function, x, dtype))


def _recorded(function: Callable[..., Any], x: Tensor, dtype: torch.dtype) -> tuple[Bound, Recording]:
    (parameters, code), is_compiled = positional(function), is_dynamo_compiling()
    recording = Recording(len(parameters), x.device, dtype, is_compiled)
    epilogue, sources = plan_in_graph(function, recording) if is_compiled else _plan(function, code, recording)
    inputs: dict[str, Value] = {}
    for name, source, index in sources:
        if source == "number":
            inputs[name] = recording.numbers[index]
        else:
            inputs[name] = _as_input(recording.tensors[index], epilogue._input_axes[name], x)
    return Bound(epilogue, inputs), recording


def _as_input(tensor: Tensor, axes: Sequence[str], x: Tensor) -> Tensor:
    if tensor.ndim > 1 and len(axes) < 2:
        return tensor.flatten()
    # PyTorch's operators take a CPU tensor without dimensions beside any device.
    return tensor.to(x.device) if tensor.is_cpu and not x.is_cpu and not tensor.ndim else tensor


def _plan(function: Callable[..., Any], code: CodeType | None, recording: Recording) -> _Plan:
    result = recording.run(function)
    history = _history(code, tuple(recording.steps), result, recording.dtype)
    while True:
        constants = history.constants(recording.numbers)
        key = marshal.dumps(constants, 2)  # tells 0.0 from -0.0, and finds a NaN again
        if (plan := history.plans.get(key)) is not None:
            return plan
        script = Script(recording.steps, result, recording.dtype, constants)
        try:
            history.remember(key, _translated(script, _labels(function, recording)))
        except NeedsNumbers as needed:
            history.fix(needed.positions)
        except TraceError as error:
            raise _with_line(error, function, recording) from error.__cause__


def _with_line(error: TraceError, function: Callable[..., Any], failed: Recording) -> TraceError:
    """Finding each step's line is slow, so it takes a second run, which only a refusal is worth."""
    recording = Recording(failed.arity, failed.device, failed.dtype, with_lines=True)
    result = recording.run(function)
    try:
        translate(Script(recording.steps, result, recording.dtype, recording.numbers), _labels(function, recording))
    except TraceError as located:
        return located
    return error


class _History:
    """The translations of one list of steps. A number is a constant if it has its first value, and otherwise an input.

    So the same numbers always give the same epilogue, as a checkpoint's second forward pass needs.
    """

    def __init__(self, _code: CodeType | None, steps: Sequence[Step], _result: int, _dtype: torch.dtype) -> None:
        """All four are the key. The code keeps one function's numbers from counting as a change to another's."""
        self.plans: dict[bytes, _Plan] = {}
        self._first: list[float] | None = None
        self._fixed: frozenset[int] = frozenset()
        numbered = [step[0] for step in steps for _ in range(_count_numbers(step[1:3]))]
        self._exponents = {at for at, function in enumerate(numbered) if function in _POWERS}

    def constants(self, numbers: list[float]) -> list[Any]:
        """The numbers, with `None` for those that are inputs."""
        if self._first is None:
            self._first = numbers
        if numbers == self._first:
            return numbers
        constants: list[float | None] = list(numbers)
        for at, (number, first) in enumerate(zip(numbers, self._first)):
            # The compiler turns these few powers into products and roots, and a dropout of 0 draws nothing.
            is_special = number == 0 or (at in self._exponents and abs(number) <= 8 and number % 0.5 == 0)
            if number != first and not is_special and at not in self._fixed:
                constants[at] = None
        return constants

    def fix(self, positions: Sequence[int]) -> None:
        self._fixed = self._fixed.union(positions)

    def remember(self, key: bytes, plan: _Plan) -> None:
        self.plans = dict([*self.plans.items()][-63:]) | {key: plan}


_history = lru_cache(maxsize=1024)(_History)


def _count_numbers(token: object) -> int:
    return 1 if token is NUMBER else sum(map(_count_numbers, token)) if isinstance(token, tuple) else 0


def _labels(function: Callable[..., Any], recording: Recording) -> Labels:
    paths = paths_of(owner_of(function))
    tensors = [paths.get(id(tensor), "tensor") for tensor in recording.tensors]
    return Labels(name_of(function), positional(function)[0], tensors, recording.lines)


def _translated(script: Script, labels: Labels) -> _Plan:
    text, pairs, inputs = translate(script, labels)
    return _Plan(Traced(text, pairs), tuple(inputs))
