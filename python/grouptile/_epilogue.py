"""Epilogues, and the binding of their inputs."""

from __future__ import annotations

import keyword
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
        self._adopt(_native.Program.parse(text, name))

    def _adopt(self, program: _native.Program, key: str | None = None) -> None:
        self._program = program
        # What `named` rebuilds it from in any process: the derivations that led here, a bar, and the text.
        self._key = key or f"|{program.text}"
        self.name = program.name
        self.inputs = tuple(name for name, _ in program.inputs)
        self.outputs = tuple(name for name, _, _ in program.outputs)
        self._differentiable = tuple(flows for _, _, flows in program.outputs)
        self._input_axes = {name: _axes(axes) for name, axes in program.inputs}
        self._output_axes = tuple(_axes(axes) for _, axes, _ in program.outputs)
        self._formats = tuple(program.formats)
        self._unbound = Bound(self, {})
        self._results = _tuple_type(self.outputs)
        self._mlp_results = _tuple_type(("y", *self.outputs[1:]))

    @classmethod
    def _of(cls, program: _native.Program, key: str | None = None) -> Epilogue:
        epilogue = cls.__new__(cls)
        epilogue._adopt(program, key)
        return epilogue

    def _derived(self, how: str, program: _native.Program) -> Epilogue:
        return Epilogue._of(program, f"{how} {self._key}")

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
        program, seeds = self._program.backward()
        return Backward(self._derived("_backward", program), seeds)

    @cached_property
    def _fused_backward(self) -> Backward:
        program, seeds = self._program.fused_backward()
        return Backward(self._derived("_fused_backward", program), seeds)

    @cached_property
    def _expert(self) -> Epilogue:
        return self._derived("_expert", self._program.expert())

    @cached_property
    def _keeping_product(self) -> Epilogue:
        return self._derived("_keeping_product", self._program.keeping_product())

    @cached_property
    def _fc2(self) -> Epilogue:
        return self._derived("_fc2", self._program.for_kernel("fc2"))


class Bound(NamedTuple):
    """An epilogue with values for its inputs."""

    epilogue: Epilogue
    inputs: dict[str, Value]


class Backward(NamedTuple):
    """A derived backward. Its outputs are the gradients of the forward's inputs, in their order."""

    epilogue: Epilogue
    seeds: Sequence[str | None]  # for each output of the forward, the input that takes its gradient

    def arguments(self, forward_inputs: dict[str, Value], gradients: Sequence[Tensor | None]) -> dict[str, Value]:
        """What it reads of the forward's inputs and of the outputs' gradients."""
        read = {name: value for name, value in forward_inputs.items() if name in self.epilogue.inputs}
        return read | {seed: given for seed, given in zip(self.seeds, gradients) if seed and given is not None}


LINEAR = Epilogue._of(_native.Program.linear())
FC2 = LINEAR._fc2


def bound(act: Epilogue | Bound) -> Bound:
    if isinstance(act, Bound):
        return act
    if isinstance(act, Epilogue):
        return act._unbound
    raise TypeError(f"`act` is a {type(act).__name__}; expected an Epilogue, bound or not")


@lru_cache(maxsize=1024)
def named(key: str) -> Epilogue:
    """The epilogue that has this `_key`."""
    if key.startswith("|"):
        return LINEAR if key == LINEAR._key else Epilogue(key[1:])
    how, _, origin = key.partition(" ")
    derived: Epilogue | Backward = getattr(named(origin), how)
    return derived.epilogue if isinstance(derived, Backward) else derived
