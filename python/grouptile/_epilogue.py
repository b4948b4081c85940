"""Epilogues, and the binding of their inputs."""

from __future__ import annotations

import keyword
import os
from collections import namedtuple
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from . import _native

Value = Tensor | float


def _axes(text: str) -> tuple[str, ...]:
    return tuple(text.strip("[]").split(", ")) if text else ()


@cache
def _tuple_type(names: tuple[str, ...]) -> Callable[..., Any]:
    """A name that cannot be a field loses its leading underscores, and gains one at its end: `lambda_`."""
    fields: list[str] = []
    for name in names:
        field = name.lstrip("_") + "_" if name.startswith("_") else name
        while keyword.iskeyword(field) or field in fields or (field != name and field in names):
            field += "_"
        fields.append(field)
    return namedtuple("Outputs", fields, rename=True)


class Epilogue:
    """What to compute from each element of a grouped product, written in the `.gt` language.

    `name` picks one epilogue where the text has several. Calling an epilogue binds its inputs.
    """

    name: str
    inputs: tuple[str, ...]  # the first is the product
    outputs: tuple[str, ...]

    def __init__(self, text: str, name: str | None = None) -> None:
        if not isinstance(text, str):
            raise TypeError(f"`text` is a {type(text).__name__}; expected a str (for a file, use `Epilogue.load`)")
        self._adopt(_native.Epilogue.parse(text, name))

    def _adopt(self, native: _native.Epilogue) -> None:
        self._native = native
        self._key = f"|{native.text}"  # what an operator is given, and `named` rebuilds it from in any process
        self.name = native.name
        self.inputs = tuple(name for name, _ in native.inputs)
        self.outputs = tuple(name for name, _, _ in native.outputs)
        self._differentiable = tuple(flows for _, _, flows in native.outputs)
        self._input_axes = {name: _axes(axes) for name, axes in native.inputs}
        self._output_axes = tuple(_axes(axes) for _, axes, _ in native.outputs)
        self._formats = tuple(native.formats)
        self._is_random = native.is_random
        self._unbound = Bound(self, {})
        self._results = _tuple_type(self.outputs)
        self._mlp_results = _tuple_type(("y", *self.outputs[1:]))

    @classmethod
    def _of(cls, native: _native.Epilogue) -> Epilogue:
        epilogue = cls.__new__(cls)
        epilogue._adopt(native)
        return epilogue

    @classmethod
    def load(cls, path: str | os.PathLike[str], name: str | None = None) -> Epilogue:
        """Reads a `.gt` file."""
        return cls._of(_native.Epilogue.load(path, name))

    @classmethod
    def built_in(cls, name: str) -> Epilogue:
        """One of the epilogues that ship with grouptile."""
        return cls._of(_native.Epilogue.built_in(name))

    def __call__(self, /, **inputs: Value | None) -> Bound:
        """Binds inputs by name, to tensors or numbers. `None` leaves one out."""
        for name in inputs:
            if name not in self.inputs[1:]:
                known = ", ".join(f"`{known}`" for known in self.inputs[1:]) or "none"
                raise ValueError(f"`{self.name}` has no input `{name}` to bind; beside the product it has {known}")
        return Bound(self, {name: value for name, value in inputs.items() if value is not None})

    def grad(self) -> Epilogue:
        """The derived backward, which is an epilogue like any other."""
        return Epilogue._of(self._native.grad())

    def __str__(self) -> str:
        return self._native.text

    def __repr__(self) -> str:
        return f"<Epilogue {self._native.signature}>"

    def __reduce__(self) -> tuple[type[Epilogue], tuple[str]]:
        return type(self), (str(self),)


class Bound(NamedTuple):
    """An epilogue with values for its inputs."""

    epilogue: Epilogue
    inputs: dict[str, Value]


LINEAR = Epilogue._of(_native.Epilogue.linear())


def bound(act: object, name: str = "act") -> Bound:
    if isinstance(act, Bound):
        return act
    if isinstance(act, Epilogue):
        return act._unbound
    raise TypeError(f"`{name}` is a {type(act).__name__}; expected an Epilogue, a function or a module")


@lru_cache(maxsize=1024)
def named(key: str) -> Epilogue:
    """The epilogue that has this `_key`."""
    return Epilogue(key.removeprefix("|"))
