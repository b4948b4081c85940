"""Translates a recording, by making its calls again on meta tensors."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .frames import TraceError, refusal
from .graph import Graph, Input, Node, Value
from .operators import COLS, ROWS, Operators, Splits
from .recording import PRODUCT, Step, Token
from .rules import FUNCTIONS
from .text import write


class Script(NamedTuple):
    """What a translation depends on. A number that is `None` becomes an input."""

    steps: Sequence[Step]
    result: int
    dtype: torch.dtype
    numbers: Sequence[float | None]


class Labels(NamedTuple):
    """What the text and the errors call things."""

    function: str
    parameters: Sequence[str] = ()
    tensors: Sequence[str] = ()
    lines: Sequence[str] | None = None


class Translation(NamedTuple):
    text: str
    pairs: str | None  # the layout that the function has assumed
    # For each input: its name, and whether a `step`, a `tensor` or a `number` of the recording gives it, and which.
    inputs: Sequence[tuple[str, str, int]]


class NeedsNumbers(Exception):
    """A step failed with these of its numbers as inputs, and may not with their values."""

    def __init__(self, positions: Sequence[int]) -> None:
        self.positions = positions


def translate(script: Script, labels: Labels) -> Translation:
    # PyTorch keeps its modes for each thread, so in a new one no autocast, checkpoint or compiler sees the replay.
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(lambda: _Replay(script, labels, splits=False).run()).result()
        except Splits:
            return thread.submit(lambda: _Replay(script, labels, splits=True).run()).result()


class _Replay:
    def __init__(self, script: Script, labels: Labels, splits: bool) -> None:
        self.script, self.labels, self.splits = script, labels, splits
        self.arity = script.steps.count(PRODUCT)
        self.graph = Graph()
        self.operators = Operators(self.graph, script.dtype, may_split=self.arity == 1 and not splits)
        self.results: list[Any] = []
        self.tensors: dict[int, Tensor] = {}
        self.sources: dict[Value, tuple[str, int]] = {}
        self.positions = count()
        self.unknown: list[int] = []  # the current step's numbers that are inputs

    def run(self) -> Translation:
        for at, step in enumerate(self.script.steps):
            self.unknown = []
            try:
                self.results.append(self._step(*step))
            except Splits:
                raise
            except Exception as error:
                if self.unknown:
                    raise NeedsNumbers(self.unknown) from error
                raise self._refusal(at, _reason(error)) from error

        result, self.operators.is_detached = self.results[self.script.result], False
        try:
            if not isinstance(result, Tensor) or result.shape != (ROWS, COLS):
                raise ValueError("the function must return one tensor, with a value for each row and column")
            value = self.operators.read(result)
        except ValueError as error:
            raise self._refusal(self.script.result, str(error)) from None
        usual = ("gate", "up") if self.arity == 2 or self.splits else ("x",)
        parameters = self.labels.parameters if len(self.labels.parameters) == len(usual) else usual
        text, names = write(self.graph, value, self.labels.function, parameters)
        return Translation(text, self.operators.pairs, [(name, *self.sources[each]) for each, name in names.items()])

    def _refusal(self, at: int, reason: str) -> TraceError:
        function, lines = self.script.steps[at][0], self.labels.lines
        name = function if isinstance(function, str) else getattr(function, "__name__", self.labels.function)
        name = "unpack" if name in ("first", "second") else name
        return refusal(name.removeprefix("__").removesuffix("__"), lines[at] if lines else None, reason)

    def _step(self, function: Any, tokens: Sequence[Token], named: Sequence[tuple[str, Token]], detached: bool) -> Any:
        operators, at = self.operators, len(self.results)
        operators.is_detached = False
        if at < self.arity:
            product = self.graph.add(Node("product"))
            value = product if self.arity == 1 else self.graph.add(Node("half", (product,), at))
            return operators.tensor(value, (ROWS, 2 * COLS if self.splits else COLS))
        if isinstance(function, Input):
            return self._input(function, "step", at)
        if function == "group":
            return operators.tensor("the experts' indices can only index a tensor, as they are", (ROWS,), torch.int64)
        keywords = {name: self._argument(token) for name, token in named}  # in the order in which they were recorded
        arguments = [self._argument(token) for token in tokens]
        operators.is_detached = detached
        with operators:
            if function in FUNCTIONS:
                return FUNCTIONS[function](*arguments, **keywords)
            if isinstance(function, str):
                return self._member(function, *arguments, **keywords)
            if not _is_pytorchs(function):
                raise ValueError("it is not one of PyTorch's own functions, and does not run on traced values")
            return function(*arguments, **keywords)

    def _member(self, name: str, owner: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Calls a method, or reads an attribute."""
        if name in ("first", "second"):
            if not isinstance(owner, (tuple, list)) or len(owner) != 2:
                raise ValueError("only a tuple of two can be unpacked")
            return owner[name == "second"]
        found = getattr(owner, "detach" if name == "data" else name)
        found = found(*arguments, **keywords) if callable(found) else found
        if name in ("shape", "size", "numel", "nelement"):
            return self.operators.size(found) if isinstance(found, int) else tuple(map(self.operators.size, found))
        is_known = isinstance(found, (Tensor, tuple, list, torch.dtype)) or name in ("dim", "ndim")
        if found is NotImplemented or (isinstance(owner, Tensor) and not is_known):
            raise ValueError("an epilogue has nothing like it")
        return found

    def _argument(self, token: Token) -> Any:
        match token:
            case int():
                return self.results[token]
            case ("setting", setting):
                return torch.device("meta") if isinstance(setting, torch.device) else setting
            case ("number",):
                return self._number(next(self.positions))
            case ("tensor", index, axes, ndim, dtype):
                return self._tensor(index, axes, ndim, dtype)
        parts = [self._argument(part) for part in token[1:]]
        return slice(*parts) if token[0] == "slice" else parts if token[0] == "list" else tuple(parts)

    def _number(self, position: int) -> float | torch.SymFloat:
        if (number := self.script.numbers[position]) is not None:
            return number
        self.unknown.append(position)
        value = self.graph.input(Input("number"))
        self.sources[value] = "number", position
        return self.operators.number(value)

    def _tensor(self, index: int, axes: tuple[str, ...] | None, ndim: int, dtype: torch.dtype) -> Tensor:
        name = self.labels.tensors[index] if self.labels.tensors else "tensor"
        if axes is None:
            raise ValueError(f"`{name}` has neither one element nor one for each column")
        if index not in self.tensors:
            self.tensors[index] = self._input(Input(name, axes, None, dtype), "tensor", index, ndim)
        return self.tensors[index]

    def _input(self, declared: Input, source: str, index: int, ndim: int = 0) -> Tensor:
        """A real tensor that is used before the split is as wide as the pair."""
        if declared.dtype is not None and declared.axes and self.splits and self.operators.pairs is None:
            declared = declared._replace(axes=("2*col",))
        tensor = self.operators.input(declared, ndim)
        self.sources[self.operators.read(tensor)] = source, index
        return tensor


def _is_pytorchs(function: Any) -> bool:
    """Another could depend on something that the recording has not seen."""
    package, *rest = (getattr(function, "__module__", None) or "torch").split(".")
    return bool(package in ("torch", "_operator") and (rest[:1] != ["_ops"] or rest[1:] == ["aten"]))


def _reason(error: Exception) -> str:
    """The first line of an error, with names for the meta tensors' sizes."""
    if type(error).__name__ == "GuardOnDataDependentSymNode":
        return "it needs a fixed number where it is given an input"
    line = str(error).strip().partition("\n")[0]
    for size, name in ((2 * COLS, "2*cols"), (COLS, "cols"), (ROWS, "rows")):
        line = line.replace(str(size), name)
    return line
