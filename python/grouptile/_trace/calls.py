"""A function or a module in the place of an epilogue.

Nothing is assumed about what a function depends on. It runs on proxies at every call, and the steps and numbers that
this records are the key to its translation, so no translation can go stale.
"""

from __future__ import annotations

import marshal
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import torch
from torch import Tensor

from .._core import compat
from .._core.tensors import tensors_of
from .._epilogue import Bound, Epilogue, Value
from .frames import TraceError, check_inlined, count_inlined
from .recording import NUMBER, Recording, Step
from .replay import Labels, NeedsNumbers, Script, translate
from .signature import name_of, positional
from .traced import Traced, paths_of

Act: TypeAlias = Epilogue | Bound | Callable[..., Tensor]

_POWERS = ("__pow__", "__ipow__", "pow", "pow_", torch.pow)


def resolve(act: Act, x: object, pairs: str, name: str = "act") -> Bound:
    """The argument `name` as a bound epilogue, for a call with the first operand `x` and the layout `pairs`."""
    if isinstance(act, Epilogue):
        act = act() if isinstance(act, Traced) else act._unbound
    elif is_function(act):
        act = _traced_call(act, x if isinstance(x, Tensor) else tensors_of(x)[0])
    elif not isinstance(act, Bound):
        raise TypeError(f"`{name}` is a {type(act).__name__}; expected an Epilogue, a function or a module")
    require_layout(act.epilogue, pairs, name)
    return act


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
    arity, dtype = len(positional(function)), torch.float64 if x.dtype == torch.float64 else torch.float32
    is_compiled = torch.compiler.is_dynamo_compiling()
    recording = Recording(arity, x.device, dtype, with_lines=is_compiled)
    epilogue, sources = (_plan_in_graph if is_compiled else _plan)(function, recording)
    inputs: dict[str, Value] = {}
    for name, source, index in sources:
        inputs[name] = recording.numbers[index] if source == "number" else _as_input(recording.tensors[index], x)
    return Bound(epilogue, inputs)


def _as_input(tensor: Tensor, x: Tensor) -> Tensor:
    if tensor.ndim == 0 and tensor.is_cpu:  # which PyTorch's operators take beside any device
        return tensor.to(x.device)
    return tensor.flatten() if tensor.ndim > 1 else tensor


def _plan(function: Callable[..., Any], recording: Recording) -> _Plan:
    result = recording.run(function)
    origin: Any = getattr(function, "__code__", type(function))  # keeps unrelated functions' numbers apart
    history = _history(origin, tuple(recording.steps), result, recording.dtype)
    while True:
        constants = history.constants(recording.numbers)
        key = marshal.dumps(constants, 2)  # tells 0.0 from -0.0, and finds a NaN again
        if (plan := history.plans.get(key)) is not None:
            return plan
        try:
            script = Script(recording.steps, result, recording.dtype, constants)
            history.remember(key, _translated(script, _labels(function, recording)))
        except NeedsNumbers as needed:
            history.fix(needed.positions)
        except TraceError:
            if recording.lines is not None:
                raise
            break
    # Finding each step's line is slow, so only the run that explains a refusal does it.
    return _plan(function, Recording(recording.arity, recording.device, recording.dtype, with_lines=True))


class _History:
    """The translations of one list of steps. A number is a constant until it is seen to change, and then an input."""

    def __init__(self, _origin: object, steps: Sequence[Step], *_: object) -> None:
        self.plans: dict[bytes, _Plan] = {}
        self._first: list[float] | None = None
        self._changing: frozenset[int] = frozenset()
        self._fixed: frozenset[int] = frozenset()
        numbered = [step[0] for step in steps for _ in range(_count_numbers(step[1:3]))]
        self._exponents = {at for at, function in enumerate(numbered) if function in _POWERS}

    def constants(self, numbers: list[float]) -> list[Any]:
        """The numbers, with `None` for those that are inputs."""
        if self._first is None:
            self._first = numbers
        if not self._changing and numbers == self._first:
            return numbers
        self._changing |= {at for at, first in enumerate(self._first) if numbers[at] != first}
        constants: list[float | None] = list(numbers)
        for at in self._changing - self._fixed:
            # The compiler turns these few powers into products and roots, which are far cheaper.
            if not (at in self._exponents and abs(numbers[at]) <= 8 and numbers[at] % 0.5 == 0):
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
    paths = paths_of(function)
    tensors = [paths.get(id(tensor), "tensor") for tensor in recording.tensors]
    return Labels(name_of(function), positional(function), tensors, recording.lines)


def _translated(script: Script, labels: Labels) -> _Plan:
    text, pairs, inputs = translate(script, labels)
    return _Plan(Traced(text, pairs), tuple(inputs))


def _plan_in_graph(function: Callable[..., Any], recording: Recording) -> tuple[Traced, Any]:
    """Dynamo traces the function, so it guards whatever that reads. Numbers that it has made symbolic are inputs."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

    start = count_inlined()
    result = recording.run(function)
    check_inlined(start)
    steps, lines = tuple(recording.steps), tuple(recording.lines or ())
    constants = [guard_scalar(number) if has_static_value(number) else None for number in recording.numbers]
    while True:
        epilogue, found = _translated_in_graph(steps, result, recording.dtype, tuple(constants), lines)
        if epilogue is not None:
            return epilogue, found
        for at in found:
            constants[at] = guard_scalar(recording.numbers[at])


@compat.constant_to_dynamo
def _translated_in_graph(
    steps: Sequence[Step], result: int, dtype: torch.dtype, constants: Sequence[float | None], lines: Sequence[str]
) -> tuple[Traced | None, Any]:
    """A plan, or else the positions of numbers that cannot be inputs."""
    try:
        return (*_translated(Script(steps, result, dtype, constants), Labels("traced", lines=lines)),)
    except NeedsNumbers as needed:
        return None, tuple(needed.positions)
