"""Finds the user's line, and notices code that would treat a proxy differently from a tensor."""

from __future__ import annotations

import os
import traceback
from functools import lru_cache
from types import CodeType
from typing import NoReturn

import torch

from .._core import compat

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LIBRARIES = (_TORCH, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen")
# `autograd.Function.apply` asks from one of these files which of its arguments are tensors.
_APPLY = (os.path.join(_TORCH, "autograd", "function.py"), os.path.join(_TORCH, "_functorch", "utils.py"))
# Its hooks on a module ask too, and then move whatever has a `to`.
_ACCELERATE = os.path.join("", "accelerate", "utils", "operations.py")

CUSTOM_BACKWARD = (
    "autograd.Function",
    "its backward cannot be traced; write a straight-through estimator as `x + (y - x).detach()`",
)
_TYPE_TEST = "isinstance", "the function tests whether a value is a tensor, and a traced value is not one"


class TraceError(ValueError):
    """A function does something that an epilogue cannot."""


def refusal(operator: str, line: str | None, reason: str) -> TraceError:
    return TraceError(f"cannot trace `{operator}`: {reason}" + (f"\n  {line}" if line else ""))


@compat.constant_to_dynamo
def refuse_here(operator: str, reason: str) -> NoReturn:
    """Dynamo does not trace this, so it cannot put an error of its own in the place of the message."""
    raise refusal(operator, user_line(), reason)


@compat.constant_to_dynamo
def user_line() -> str:
    """The innermost line that is neither PyTorch's nor grouptile's, as a traceback shows it."""
    stack = compat.dynamo_stack() or traceback.extract_stack()
    frame = next((frame for frame in reversed(stack) if not frame.filename.startswith(_LIBRARIES)), stack[-1])
    return "".join(traceback.format_list([frame])).strip()


@lru_cache(maxsize=4096)
def objection_to_type_test(code: CodeType) -> tuple[str, str] | None:
    """The operator and the reason for refusing `code`, which has asked for a proxy's class.

    PyTorch's argument parser asks too, from the caller's frame, so the names in `code` have to tell the two apart.
    """
    if code.co_filename in _APPLY:
        return CUSTOM_BACKWARD
    if _ACCELERATE in code.co_filename:
        return None
    if code.co_filename.startswith(_LIBRARIES) and code is not torch.is_tensor.__code__:
        return None
    names = set(code.co_names)
    return _TYPE_TEST if "is_tensor" in names or {"isinstance", "Tensor"} <= names else None
