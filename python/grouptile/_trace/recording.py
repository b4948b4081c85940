"""Runs a function on proxies, and lists the calls that it makes on them. Dynamo can trace all of this."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor, is_grad_enabled

from .frames import objection_to_type_test, refuse_here, user_line

# An argument: the index of the step that made it, or a tuple that starts with its kind.
Token: TypeAlias = int | tuple[Any, ...]
# A function or a tensor method's name, its arguments, its keyword arguments, and whether it is under `no_grad`.
Step: TypeAlias = tuple[Any, tuple[Token, ...], tuple[tuple[str, Token], ...], bool]

PRODUCT: Step = ("product", (), (), False)
NUMBER = ("number",)
_INDEXING = Tensor.__getitem__
_SETTINGS = (str, type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)


class Recording:
    """One run of a function. Its steps hold no number and no tensor, so they are equal when only those change."""

    __slots__ = ("arity", "device", "dtype", "has_grad", "lines", "numbers", "steps", "tensors", "versions")

    def __init__(self, arity: int, device: torch.device, dtype: torch.dtype, with_lines: bool) -> None:
        self.arity, self.device, self.dtype, self.has_grad = arity, device, dtype, is_grad_enabled()
        self.steps: list[Step] = [PRODUCT] * arity
        self.lines: list[str] | None = [""] * arity if with_lines else None
        self.numbers: list[float] = []
        self.tensors: list[Tensor] = []
        self.versions: list[int | None] = []

    def run(self, function: Callable[..., Any]) -> int:
        """Returns the index of the step that made the result."""
        result = function(Proxy(self, 0)) if self.arity == 1 else function(Proxy(self, 0), Proxy(self, 1))
        if type(result) is not Proxy or result._recording is not self:
            raise TypeError(f"the function returns a {type(result).__name__}; expected a tensor made from its argument")
        for tensor, version in zip(self.tensors, self.versions):
            if version is not None and tensor._version != version:
                raise ValueError("the function changes a tensor in place after using it; use a clone of the tensor")
        return result._index

    def call(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any] | None) -> Proxy:
        if function is _INDEXING and self._is_group(arguments[1]):
            return self._by_group(arguments[0])
        if function == "to" and self._is_group(arguments[0]):  # as accelerate's hooks move every argument
            return self.add("group", (), ())
        named = tuple(zip(keywords, map(self.token, keywords.values()))) if keywords else ()
        return self.add(function, tuple(map(self.token, arguments)), named)

    def _is_group(self, value: Any) -> bool:
        return type(value) is Proxy and self.steps[value._index][0] == "group"

    def _by_group(self, table: Tensor) -> Proxy:
        """`table[groups]`, which makes the table an input by `group`."""
        if table.ndim not in (1, 2):
            refuse_here("getitem", f"the tensor has shape {list(table.shape)}; expected [groups] or [groups, cols]")
        axes = ("group",) if table.ndim == 1 or table.shape[1] == 1 else ("group", "col")
        rows = self.add("clone", (("tensor", self._capture(table), axes, 2, table.dtype),), ())
        return rows if table.ndim == 2 else self.add("squeeze", (rows._index,), ())

    def add(self, function: Any, arguments: tuple[Token, ...], keywords: tuple[tuple[str, Token], ...]) -> Proxy:
        steps = self.steps
        steps.append((function, arguments, keywords, self.has_grad and not is_grad_enabled()))
        if self.lines is not None:
            self.lines.append(user_line())
        return Proxy(self, len(steps) - 1)

    def token(self, value: Any) -> Token:
        kind = type(value)
        if kind is Proxy:
            if value._recording is not self:
                refuse_here("a kept value", "it is from an earlier call, and never held any data")
            return value._index  # type: ignore[no-any-return]
        if kind is float or kind is int:
            self.numbers.append(value)
            return NUMBER
        if kind is bool or value is None:
            return "setting", value
        if isinstance(value, Tensor):
            count = value.numel()
            axes = () if count == 1 else ("col",) if count == value.shape[-1] else None
            return "tensor", self._capture(value), axes, value.ndim, value.dtype
        if isinstance(value, _SETTINGS):
            return "setting", value
        if isinstance(value, (tuple, list)):
            return ("list" if kind is list else "tuple", *[self.token(each) for each in value])
        if kind is slice:
            return "slice", self.token(value.start), self.token(value.stop), self.token(value.step)
        if isinstance(value, numbers.Real):
            return self.token(int(value) if isinstance(value, numbers.Integral) else float(value))
        refuse_here(kind.__name__, "an argument must be a tensor, a number or a plain setting")

    def _capture(self, tensor: Tensor) -> int:
        """The index of a real tensor. The kernel reads it only after the function has returned."""
        if torch.compiler.is_dynamo_compiling():
            self.tensors.append(tensor.clone())
        else:
            for index, known in enumerate(self.tensors):
                if known is tensor:
                    return index
            self.tensors.append(tensor)
            self.versions.append(None if tensor.is_inference() else tensor._version)
        return len(self.tensors) - 1


class Proxy:
    """Stands for a step's result: a tensor, a size, or a tuple of those."""

    __slots__ = ("_index", "_recording")
    __array_ufunc__ = None  # so that a NumPy number on the left leaves the operator to the proxy

    def __init__(self, recording: Recording, index: int) -> None:
        self._recording = recording
        self._index = index

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, arguments: tuple[Any, ...] = (), keywords: dict[str, Any] | None = None
    ) -> Proxy:
        for proxy in arguments:
            if type(proxy) is Proxy:
                break
        else:
            proxy = _proxies_in([arguments, list((keywords or {}).values())])[0]
        return proxy._recording.call(function, arguments, keywords)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if objection := objection_to_type_test(sys._getframe(1).f_code):
            refuse_here(*objection)
        return Proxy

    @property
    def dtype(self) -> torch.dtype | Proxy:
        recording = self._recording
        return recording.dtype if self._index < recording.arity else recording.add("dtype", (self._index,), ())

    @property
    def device(self) -> torch.device:
        return self._recording.device

    @property
    def is_cuda(self) -> bool:
        return self._recording.device.type == "cuda"

    def chunk(self, *arguments: Any, **keywords: Any) -> tuple[Proxy, Proxy]:
        return self._recording.call("chunk", (self, *arguments), keywords)._parts()

    def __iter__(self) -> Iterator[Proxy]:
        return iter(self._parts())

    def _parts(self) -> tuple[Proxy, Proxy]:
        """A length is not known yet, but all that an epilogue could unpack has two parts."""
        add, whole = self._recording.add, (self._index,)
        return add("first", whole, ()), add("second", whole, ())

    def __repr__(self) -> str:
        return "<a traced value, which has no data>"


def groups_of(x: Any) -> Any:
    """For a function that is being traced on `x`: each row's group, with which it may index a tensor."""
    return x._recording.add("group", (), ())


def _proxies_in(value: Any) -> list[Proxy]:
    if type(value) is Proxy:
        return [value]
    return [proxy for each in value for proxy in _proxies_in(each)] if isinstance(value, (tuple, list)) else []


def _method(name: str) -> Callable[..., Proxy]:
    def method(self: Proxy, *arguments: Any, **keywords: Any) -> Proxy:
        return self._recording.call(name, (self, *arguments), keywords)

    return method


def _operator(name: str) -> Callable[..., Proxy]:
    def operator(self: Proxy, other: Any) -> Proxy:
        recording = self._recording
        return recording.add(name, (self._index, recording.token(other)), ())

    return operator


def _attribute(name: str) -> property:
    def attribute(self: Proxy) -> Proxy:
        return self._recording.add(name, (self._index,), ())

    return property(attribute)


def _conversion(name: str) -> Callable[..., NoReturn]:
    def conversion(self: Proxy, *arguments: Any, **keywords: Any) -> NoReturn:
        reason = "Python cannot see a traced value or size; use `torch.where` to choose, and `** 0.5` for a root"
        refuse_here(name.strip("_"), reason)

    return conversion


def _add_tensor_interface() -> None:
    for name in dir(Tensor):
        if not name.startswith("_") and name not in vars(Proxy):
            setattr(Proxy, name, _method(name) if callable(getattr(Tensor, name)) else _attribute(name))
    for name in ("values", "indices"):  # the fields of what `max` returns
        setattr(Proxy, name, _attribute(name))
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
        for form in (f"__{name}__", f"__r{name}__", f"__i{name}__"):
            setattr(Proxy, form, _operator(form))
    for name in ("__lt__", "__le__", "__gt__", "__ge__", "__eq__", "__ne__", "__getitem__"):
        setattr(Proxy, name, _operator(name))
    for name in ("__neg__", "__pos__", "__abs__", "__invert__", "__setitem__"):
        setattr(Proxy, name, _method(name))
    for name in ("__bool__", "__float__", "__int__", "__round__", "item", "tolist", "numpy"):
        setattr(Proxy, name, _conversion(name))


_add_tensor_interface()
