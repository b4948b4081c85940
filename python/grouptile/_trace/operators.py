"""Follows PyTorch's operators on meta tensors, and keeps an expression for each tensor."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .._core import compat
from .graph import Graph, Input, Node, Value
from .rules import ALONG_ROW, DECOMPOSED, ELEMENTWISE, RANDOM

# The sizes of the meta tensors. They are primes that no real size or index comes near, so a size says which axis it is.
ROWS, COLS = 2**28 + 3, 2**30 + 3
_SIZES = {"row": ROWS, "group": ROWS, "col": COLS, "2*col": 2 * COLS}
_SHAPES = [(*rows, *cols) for rows in ((), (ROWS,)) for cols in ((), (COLS,), (2 * COLS,))]
# The columns of a pair that are one half, in each layout.
_HALVES = {
    range(COLS): ("halves", 0),
    range(COLS, 2 * COLS): ("halves", 1),
    range(0, 2 * COLS, 2): ("interleave:1", 0),
    range(1, 2 * COLS, 2): ("interleave:1", 1),
}
_ROW_COUNT = "it uses the number of rows, which an epilogue does not know"


class Splits(Exception):
    """The function splits its argument, so it has to be given a pair."""


class Operators(TorchDispatchMode):
    """Raises a `ValueError` with the reason for what it cannot follow. `may_split` has it raise `Splits` too."""

    def __init__(self, graph: Graph, dtype: torch.dtype, may_split: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self.dtype, self.may_split = graph, dtype, may_split
        self.pairs: str | None = None  # the layout in which the function has split a pair
        self.is_detached = False  # whether the function is under `no_grad`
        self._values: dict[Tensor, Value | str] = {}  # a string says why the tensor cannot be read
        self._sizes: dict[Tensor, int] = {}
        self._inputs: list[Tensor] = []
        self._symbols: dict[object, Value] = {}
        self._new_symbol = compat.unknown_floats()

    def tensor(self, value: Value | str, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        with compat.without_dispatch_modes():
            tensor = torch.empty(shape, dtype=dtype or self.dtype, device="meta")
        self._values[tensor] = value
        return tensor

    def input(self, declared: Input, ndim: int) -> Tensor:
        """One that varies by row or group is a matrix, with the value that applies to each row."""
        shape = [_SIZES[axis] for axis in declared.axes]
        shape += [1] * (shape == [ROWS])
        dtype = declared.dtype if declared.dtype and not declared.dtype.is_floating_point else self.dtype
        self._inputs.append(self.tensor(self.graph.input(declared), [1] * (ndim - len(shape)) + shape, dtype))
        return self._inputs[-1]

    def number(self, value: Value) -> torch.SymFloat:
        """A number that operators take, and that no code can branch on."""
        symbol = self._new_symbol()
        self._symbols[symbol.node.expr] = value
        return symbol

    def size(self, size: int) -> Tensor:
        """A size as the function sees it, so that arithmetic on it ends up in the text."""
        tensor = self.tensor(_ROW_COUNT if size % ROWS == 0 else self.read(size), (), torch.int64)
        self._sizes[tensor] = size
        return tensor

    def read(self, given: object) -> Value:
        if isinstance(given, Tensor):
            found = self._values.get(given, "it makes a tensor of its own; use `full_like` or a parameter")
        elif isinstance(given, torch.SymFloat):
            found = self._symbols.get(given.node.expr, "it needs a fixed number")
        elif not isinstance(given, (int, float)):
            found = f"it takes no {type(given).__name__}"
        elif given in (COLS, 2 * COLS):
            found = self.graph.apply("*", self.graph.number(given // COLS), self.graph.add(Node("cols")))
        else:
            found = _ROW_COUNT if given == ROWS else self.graph.number(given)
        if isinstance(found, str):
            raise ValueError(found)
        return self.graph.apply("detach", found) if self.is_detached else found

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = {key: "meta" if key == "device" else value for key, value in (keywords or {}).items()}
        if op.namespace != "aten" or any(argument.is_out for argument in op._schema.arguments):
            raise ValueError(f"an epilogue has no `{op}`")
        name, a = op.overloadpacket.__name__.removesuffix("_"), _named(op, arguments, keywords)
        if name == "_local_scalar_dense":
            return self._sizes[a.x] if a.x in self._sizes else self.number(self.read(a.x))
        if name == "slice" and len(_sliced(a)) == a.x.shape[a.dim]:
            name = "alias"
        if name in ("slice", "split", "split_with_sizes"):
            self._note_split()
            return self._split(name, a, lambda: op(*arguments, **keywords))
        if name == "glu":
            self._note_split()
        if name in DECOMPOSED:
            with self:
                result = compat.decomposition(name, op._overloadname)(*arguments, **keywords)
                return a.x.copy_(result) if op._schema.is_mutable else result
        if name in ("floor_divide", "div") and a.x in self._sizes and _is_halving(name, a):
            self._note_split()
            if self._sizes[a.x] == 2 * COLS:
                return self.size(COLS)

        formula = self._formula(name, a)
        if formula is None:
            with self:  # what a decomposition calls has not been broken up by autograd's dispatch
                if (result := op.decompose(*arguments, **keywords)) is not NotImplemented:
                    return result
            hint = "; use `amax` or `amin`" if name in ("max", "min") else ""
            raise ValueError(f"an epilogue has no `{op}`{hint}")
        value = self.graph.evaluate(formula, lambda argument: self.read(getattr(a, argument)))
        result = op(*map(_example, arguments), **{key: _example(each) for key, each in keywords.items()})
        if tuple(size for size in result.shape if size != 1) not in _SHAPES:
            raise ValueError("its result is neither by row nor by column; a row's statistic needs `keepdim=True`")
        if result.dtype == torch.bool and name == "add":
            value = self.graph.apply("!=", value, self.graph.number(0))
        if op._schema.is_mutable:
            value = self._overwrite(result, value)
        self._values[result] = value
        return result

    def _formula(self, name: str, a: SimpleNamespace) -> str | None:
        if name in RANDOM and a.x.numel() != ROWS * COLS:
            raise ValueError("an epilogue draws one number for each element of its result")
        if name in ALONG_ROW:
            dims = getattr(a, "dim", None)
            dims = [dims] if isinstance(dims, int) else dims or range(a.x.ndim)
            reduced = [a.x.shape[dim] for dim in dims if a.x.shape[dim] != 1]
            if reduced == [2 * COLS]:
                raise ValueError("a statistic covers gate or up, and not both")
            if reduced != [COLS]:
                raise ValueError("a statistic must be over the last dimension alone, as an epilogue sees one row")
        rule = ELEMENTWISE.get(name) or RANDOM.get(name) or ALONG_ROW.get(name)
        return rule(a) if callable(rule) else rule

    def _note_split(self) -> None:
        if self.may_split:
            raise Splits

    def _split(self, name: str, a: SimpleNamespace, run: Any) -> Any:
        size = a.x.shape[a.dim]
        if name == "slice":
            parts = [_sliced(a)]
        else:
            is_even = (a.split_size if name == "split" else a.split_sizes) in (COLS, [COLS, COLS])
            parts = [range(COLS), range(COLS, size)] if is_even else [range(0)]
        if size != 2 * COLS or parts[0] not in _HALVES or self.pairs not in (None, _HALVES[parts[0]][0]):
            raise ValueError(
                "only a function's one argument can be split, in one way: by `chunk(2, -1)`, "
                "or by `[..., ::2]` and `[..., 1::2]`"
            )
        result = run()
        for part, tensor in zip(parts, [result] if name == "slice" else result):
            self.pairs, half = _HALVES[part]
            self._values[tensor] = self.graph.add(Node("half", (self.read(a.x),), half))
        return result

    def _overwrite(self, target: Tensor, value: Value) -> Value:
        """Marks the other views of `target` as unreadable, and returns what it holds now."""
        if any(compat.is_alias(target, tensor) for tensor in self._inputs):
            raise ValueError("an epilogue cannot change its inputs")
        for other in self._values:
            is_other_half = other.numel() == target.numel() and other.storage_offset() != target.storage_offset()
            if other is not target and compat.is_alias(other, target) and not is_other_half:
                self._values[other] = "it reads a tensor that was changed in place through another view"
        old = self._values[target]
        return self.graph.apply("surrogate", value, old) if self.is_detached and not isinstance(old, str) else value


def _named(op: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> SimpleNamespace:
    """An operator's arguments under the names that rules use."""
    declared = op._schema.arguments
    values = [*arguments, *(keywords.get(each.name, each.default_value) for each in declared[len(arguments) :])]
    names = ["x", *("low" if each.name == "from" else each.name for each in declared[1:])]
    return SimpleNamespace(**dict(zip(names, values)))


def _sliced(a: SimpleNamespace) -> range:
    return range(a.x.shape[a.dim])[a.start : a.end : a.step]


def _is_halving(name: str, a: SimpleNamespace) -> bool:
    rounds = name == "floor_divide" or getattr(a, "rounding_mode", None) is not None
    return rounds and isinstance(a.other, int) and a.other == 2


def _example(argument: object) -> object:
    return 0.5 if isinstance(argument, torch.SymFloat) else argument
