"""Spares a function its recording if it reads only numbers, and names only what it was seen to call.

Such a function does the same for as long as its globals, its closure and its defaults are the same objects.
"""

from __future__ import annotations

import dis
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import is_
from types import CodeType, FunctionType

import torch

from .._epilogue import Bound
from .recording import Recording, Step

_IMMUTABLE = (int, float, bool, str, type(None))
_NAMESPACES = (torch, torch.nn, torch.nn.functional, math)
_PURE = {"nn", "functional", *(name for name in dir(math) if not name.startswith("_"))}


class _Guard:
    """What is known about the functions that share one code object."""

    def __init__(self, code: CodeType) -> None:
        named = [each for each in dis.get_instructions(code) if each.opcode in dis.hasname]
        self.globals = tuple({each.argval for each in named if each.opname == "LOAD_GLOBAL"})
        self.attributes = {each.argval for each in named if each.opname != "LOAD_GLOBAL"} - _PURE
        self.may_hold = not any(isinstance(constant, CodeType) for constant in code.co_consts)
        self.last: tuple[Sequence[object], Bound] | None = None

    def values(self, function: FunctionType) -> list[object]:
        """What it reads. A built-in is `Ellipsis`, which no guard accepts."""
        values = [function.__globals__.get(name, ...) for name in self.globals]
        if function.__closure__:
            values += [cell.cell_contents for cell in function.__closure__]
        if function.__defaults__ or function.__kwdefaults__:
            values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        return values

    def holds(self, values: Sequence[object], steps: Sequence[Step]) -> bool:
        called = [step[0] for step in steps]
        trusted = {*map(id, called), *map(id, _NAMESPACES)}
        names = {getattr(function, "__name__", function) for function in called}
        return self.attributes <= names and all(type(value) in _IMMUTABLE or id(value) in trusted for value in values)


_guard = lru_cache(maxsize=1024)(_Guard)


def guarded(function: FunctionType, dtype: torch.dtype, record: Callable[[], tuple[Bound, Recording]]) -> Bound:
    """The function as an epilogue, for which `record` runs it unless it is sure to do what it did last."""
    guard = _guard(function.__code__)
    if not guard.may_hold:
        return record()[0]
    try:
        values = guard.values(function)
    except ValueError:  # a variable of its closure has no value yet
        return record()[0]
    key, last = [dtype, torch.is_grad_enabled(), *values], guard.last
    if last is not None and len(key) == len(last[0]) and all(map(is_, key, last[0])):
        return last[1]
    act, recording = record()
    # A function that has changed one of its own variables must run again to change the next.
    if guard.holds(values, recording.steps) and all(map(is_, values, guard.values(function))):
        guard.last = key, act
    else:
        guard.may_hold = False
    return act
