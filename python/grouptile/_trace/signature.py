"""What a callable takes. `inspect.signature` alone would cost more than the rest of a warm call."""

from __future__ import annotations

from functools import partial
from inspect import signature
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch.nn import Module

from .._core import compat


def _underlying(function: Any) -> tuple[FunctionType | None, int, dict[str, Any]]:
    """The Python function that a callable ends in, if any, and the positional and keyword arguments it is given."""
    given = 0
    keywords: dict[str, Any] = {}
    while True:
        if isinstance(function, FunctionType):
            if not hasattr(function, "__wrapped__"):
                return function, given, keywords
            function = function.__wrapped__
        elif isinstance(function, Module):
            function = function.forward
        elif isinstance(function, MethodType):
            function, given = function.__func__, given + 1
        elif isinstance(function, partial):
            function, given, keywords = function.func, given + len(function.args), function.keywords | keywords
        elif isinstance(type(function).__call__, FunctionType):
            function, given = type(function).__call__, given + 1
        else:
            return None, given, keywords


def positional(function: Any) -> tuple[tuple[str, ...], CodeType | None]:
    """The positional parameters that have no value yet, and their code. A function that does not say has one."""
    inner, given, keywords = _underlying(function)
    if inner is None:
        return ("x",), None
    names = compat.required_positional(inner)[given:]
    if keywords:
        names = tuple([name for name in names if name not in keywords])
    if len(names) > 2:
        raise TypeError(
            f"the function needs {len(names)} positional arguments; expected the product, or gate and up. "
            "Make the others keyword-only"
        )
    return names or ("x",), inner.__code__


def keyword_only(function: Any) -> dict[str, Any]:
    """The default of each keyword-only parameter, or `Parameter.empty`."""
    inner, _, keywords = _underlying(function)
    declared = [] if inner is None else signature(inner).parameters.values()
    return {each.name: keywords.get(each.name, each.default) for each in declared if each.kind is each.KEYWORD_ONLY}


def name_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    name: str = getattr(function, "__name__", type(function).__name__)
    return name if name.isidentifier() else "traced"


def owner_of(function: Any) -> Module | None:
    """The module that a callable is, or is a method of."""
    while isinstance(function, partial):
        function = function.func
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, Module) else None
