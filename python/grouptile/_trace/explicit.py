"""`gt.trace`, which makes inputs of a function's keyword-only parameters and of a module's tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._epilogue import Epilogue
from .graph import Input
from .members import Members, ModuleRecording
from .replay import Labels, Script, translate
from .signature import keyword_only, name_of, owner_of, positional
from .traced import Traced

_AXES = [(*first, *second) for first in ((), ("row",), ("group",)) for second in ((), ("col",), ("2*col",))]


def trace(function: Callable[..., Tensor], axes: Mapping[str, str | Sequence[str]] | None = None) -> Epilogue:
    """The epilogue that computes what a PyTorch function or module does now. Its `str` is its text.

    One positional parameter is the product, and two are gate and up. Keyword-only parameters become inputs, and `axes`
    gives theirs, as in `{"beta": "group", "gain": "group, col"}`. A module's parameters and buffers become inputs too,
    and are bound to the module's own tensors unless a call binds them.
    """
    if not callable(function) or isinstance(function, (Epilogue, type)):
        raise TypeError(f"`function` is a {type(function).__name__}; expected a function or a module")
    if not isinstance(axes, Mapping | None):
        raise TypeError(f'`axes` is a {type(axes).__name__}; expected a dict, such as {{"beta": "group"}}')
    return _traced(function, owner_of(function), _keyword_inputs(function, axes or {}), is_outline=False)


def snapshot(
    function: Callable[..., Any], learnable: Collection[str], argument: str = "learnable", *, is_outline: bool = False
) -> Traced:
    """`trace` with only the `learnable` keywords as inputs. An outline is never run, so it may use any tensor."""
    _require_keywords(function, learnable, argument)
    module = function if isinstance(function, Module) and not is_outline else None
    return _traced(function, module, [Input(name) for name in learnable], is_outline)


def _traced(function: Callable[..., Any], module: Module | None, keywords: Sequence[Input], is_outline: bool) -> Traced:
    parameters, _ = positional(function)
    with torch.inference_mode(False), torch.enable_grad():
        recording = ModuleRecording(len(parameters), module)
        proxies = {declared.name: recording.add(declared, (), ()) for declared in keywords}
        with nullcontext() if is_outline else Members(recording):
            result = recording.run(partial(function, **proxies))
    script = Script(recording.steps, result, recording.dtype, recording.numbers)
    text, pairs, inputs = translate(script, Labels(name_of(function), parameters, (), recording.lines))
    if not is_outline and any(source == "tensor" for _, source, _ in inputs):
        raise ValueError(
            f"`{name_of(function)}` closes over or makes a tensor, which text cannot hold; "
            "make it a keyword-only parameter, or a parameter or buffer of a module"
        )
    names = {at: name for name, source, at in inputs if source == "step"}
    members = {names[at]: member for member, at in recording.members.items() if at in names}
    return Traced(text, pairs, module if members else None, members)


def _require_keywords(function: Callable[..., Any], names: Iterable[str], argument: str) -> None:
    declared = keyword_only(function)
    for name in names:
        if name not in declared:
            known = ", ".join(f"`{known}`" for known in declared) or "none"
            raise ValueError(f"`{argument}` has `{name}`, which is no keyword-only parameter; the function has {known}")


def _keyword_inputs(function: Callable[..., Any], axes: Mapping[str, str | Sequence[str]]) -> list[Input]:
    """A parameter whose default is no number, such as a flag, keeps that default unless `axes` names it."""
    _require_keywords(function, axes, "axes")
    inputs = []
    for name, default in keyword_only(function).items():
        is_number = isinstance(default, (int, float)) and not isinstance(default, bool) and not math.isnan(default)
        if is_number or name in axes or default is Parameter.empty:
            inputs.append(Input(name, _parsed(name, axes.get(name, ())), default if is_number else None))
    return inputs


def _parsed(name: str, given: str | Sequence[str]) -> tuple[str, ...]:
    words = given.replace(",", " ").split() if isinstance(given, str) else given
    if not isinstance(words, (list, tuple)) or tuple(words) not in _AXES:
        raise ValueError(f"`axes` gives `{name}` {given!r}; expected `row` or `group`, then `col` or `2*col`")
    return tuple(words)
