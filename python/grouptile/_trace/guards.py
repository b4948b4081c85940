"""Spares a function or a module its recording if it reads only numbers, and names only what it was seen to call.

It then does the same for as long as its globals, closure, defaults and attributes are the same objects.
"""

from __future__ import annotations

import dis
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from operator import is_
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch.nn import Module

from .._core import compat
from .._epilogue import Bound
from .recording import Recording

_IMMUTABLE = (int, float, bool, str, type(None))
_NAMESPACES = (torch, torch.nn, torch.nn.functional, math)
_PURE = {"nn", "functional", *(name for name in dir(math) if not name.startswith("_"))}


class _Code:
    """The names in a function's bytecode. A method's first parameter is its module."""

    def __init__(self, code: CodeType, is_method: bool) -> None:
        self.globals: list[str] = []
        self.members: list[str] = []  # of the module
        self.attributes: set[str] = set()  # of anything else
        self.may_hold = not any(isinstance(constant, CodeType) for constant in code.co_consts)
        self.last: tuple[Sequence[object], Bound] | None = None
        for before, each in pairwise(dis.get_instructions(code)):
            is_on_module = is_method and before.opcode in dis.haslocal and before.argval in code.co_varnames[:1]
            if is_on_module and each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                self.members.append(each.argval)
            elif is_on_module or (is_method and type(before.argval) is tuple and code.co_varnames[0] in before.argval):
                self.may_hold = False  # the module itself is used, as when `Sequential` iterates over it
            elif each.opname == "LOAD_GLOBAL":
                self.globals.append(each.argval)
            elif each.opcode in dis.hasname and each.argval not in _PURE:
                self.attributes.add(each.argval)


_code = lru_cache(maxsize=1024)(_Code)


def _collect(function: Any, values: list[Any]) -> None:
    """Adds its `_Code` and then what it reads, or raises `ValueError`. A name that is not found gives `Ellipsis`."""
    module: Any = None
    if type(function) is MethodType:
        module, function = function.__self__, function.__func__
    elif type(function) is not FunctionType and compat.only_calls_forward(function):
        module, function = function, type(function).forward
    if type(function) is not FunctionType or not (code := _code(function.__code__, module is not None)).may_hold:
        raise ValueError
    values.append(code)
    for name in code.globals:
        values.append(function.__globals__.get(name, ...))
    if function.__closure__:
        values += [cell.cell_contents for cell in function.__closure__]
    if function.__defaults__ or function.__kwdefaults__:
        values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    if code.members and not isinstance(module, Module):
        raise ValueError
    for name in code.members:
        member = vars(module).get(name, module._modules.get(name, ...))
        if isinstance(member, Module):
            _collect(member, values)
        else:
            values.append(member)


def _values_of(function: Any) -> list[Any]:
    """All that it reads, or nothing if that is not known."""
    values: list[Any] = []
    try:
        _collect(function, values)
    except (ValueError, RecursionError):  # also an empty cell of a closure, or modules that hold each other
        return []
    return values


def _is_self_contained(values: Sequence[Any], recording: Recording) -> bool:
    called = [step[0] for step in recording.steps]
    trusted = {*map(id, called), *map(id, _NAMESPACES)}
    names = {getattr(function, "__name__", function) for function in called}
    return all(
        value.attributes <= names if type(value) is _Code else type(value) in _IMMUTABLE or id(value) in trusted
        for value in values
    )


def guarded(function: Any, dtype: torch.dtype, record: Callable[[], tuple[Bound, Recording]]) -> Bound:
    """The function as an epilogue, for which `record` runs it unless it is sure to do what it did last."""
    if not (values := _values_of(function)):
        return record()[0]
    code: _Code = values[0]
    key, last = [dtype, torch.is_grad_enabled(), *values], code.last
    if last is not None and len(key) == len(last[0]) and all(map(is_, key, last[0])):
        return last[1]
    act, recording = record()
    # A function that has changed one of its own variables must run again to change the next.
    if _is_self_contained(values, recording) and all(map(is_, values, _values_of(function))):
        code.last = key, act
    elif last is None and not code.members:
        code.may_hold = False
    return act
