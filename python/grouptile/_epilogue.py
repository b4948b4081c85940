"""Epilogues, and the binding of their inputs."""

from __future__ import annotations

import os
from collections import namedtuple
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from . import _native

Value = Tensor | float


def _axes(text: str) -> tuple[str, ...]:
    return tuple(text.strip("[]").split(", ")) if text else ()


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
        self._adopt(_native.Program.parse(text, name))

    def _adopt(self, program: _native.Program) -> None:
        self._program = program
        self.name = program.name
        self.inputs = tuple(name for name, _ in program.inputs)
        self.outputs = tuple(name for name, _, _ in program.outputs)
        self._differentiable = tuple(flows for _, _, flows in program.outputs)
        self._input_axes = {name: _axes(axes) for name, axes in program.inputs}
        self._output_axes = tuple(_axes(axes) for _, axes, _ in program.outputs)

    @classmethod
    def _of(cls, program: _native.Program) -> Epilogue:
        epilogue = cls.__new__(cls)
        epilogue._adopt(program)
        return epilogue

    @classmethod
    def load(cls, path: str | os.PathLike[str], name: str | None = None) -> Epilogue:
        """Reads a `.gt` file."""
        return cls._of(_native.Program.load(path, name))

    @classmethod
    def built_in(cls, name: str) -> Epilogue:
        """One of the epilogues that ship with grouptile."""
        return cls._of(_native.Program.built_in(name))

    def __call__(self, /, **inputs: Value | None) -> Bound:
        """Binds inputs by name, to tensors or numbers. `None` leaves one out."""
        for name in inputs:
            if name not in self.inputs[1:]:
                known = ", ".join(f"`{known}`" for known in self.inputs[1:]) or "none"
                raise ValueError(f"`{self.name}` has no input `{name}` to bind; beside the product it has {known}")
        return Bound(self, {name: value for name, value in inputs.items() if value is not None})

    def grad(self) -> Epilogue:
        """The derived backward, which is an epilogue like any other."""
        return Epilogue._of(self._program.grad())

    def __str__(self) -> str:
        return self._program.text

    def __repr__(self) -> str:
        return f"<Epilogue {self._program.signature}>"

    def __reduce__(self) -> tuple[type[Epilogue], tuple[str]]:
        return type(self), (str(self),)

    @cached_property
    def _backward(self) -> Backward:
        return Backward.of(*self._program.backward())

    @cached_property
    def _fused_backward(self) -> Backward:
        return Backward.of(*self._program.fused_backward())

    @cached_property
    def _expert(self) -> Epilogue:
        return Epilogue._of(self._program.expert())

    @cached_property
    def _keeping_product(self) -> Epilogue:
        return Epilogue._of(self._program.keeping_product())


class Bound(NamedTuple):
    """An epilogue with values for its inputs."""

    epilogue: Epilogue
    inputs: dict[str, Value]


class Backward(NamedTuple):
    """A derived backward. Its outputs are the gradients of the forward's inputs, in their order."""

    epilogue: Epilogue
    seeds: Sequence[str | None]  # for each output of the forward, the input that takes its gradient

    @staticmethod
    def of(program: _native.Program, seeds: Sequence[str | None]) -> Backward:
        return Backward(Epilogue._of(program), seeds)

    def arguments(self, forward_inputs: dict[str, Value], gradients: Sequence[Tensor | None]) -> dict[str, Value]:
        """What it reads of the forward's inputs and of the outputs' gradients."""
        read = {name: value for name, value in forward_inputs.items() if name in self.epilogue.inputs}
        return read | {seed: given for seed, given in zip(self.seeds, gradients) if seed and given is not None}


LINEAR = Epilogue._of(_native.Program.linear())
FC2 = Epilogue._of(LINEAR._program.for_kernel("fc2"))


def bound(act: Epilogue | Bound) -> Bound:
    if isinstance(act, Bound):
        return act
    if isinstance(act, Epilogue):
        return Bound(act, {})
    raise TypeError(f"`act` is a {type(act).__name__}; expected an Epilogue, bound or not")


@lru_cache(maxsize=256)
def parsed_schedule(epilogue: Epilogue, text: str) -> _native.Schedule:
    """`text` laid over the epilogue's own schedule."""
    return epilogue._program.schedule(text)


@cache
def _tuple_type(names: tuple[str, ...]) -> Callable[..., Any]:
    return namedtuple("Outputs", names, rename=True)  # type: ignore[misc]


def results(names: tuple[str, ...], tensors: Sequence[Tensor]) -> Any:
    """One tensor, or a named tuple of several."""
    return tensors[0] if len(names) == 1 else _tuple_type(names)(*tensors)
