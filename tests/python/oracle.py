"""What every result should be, from PyTorch in float64, and how far from it each element may lie.

A `Near` carries a bound beside each value. With u the unit roundoff of the arithmetic (2**-24, or 2**-53 for f64):

- **Operands** lie on a grid of eighths, times a power of two. A product of such matrices is exact in float32 in any
  order, so its bound is 0, and kinks and ties fall on the same side here as in the kernel.
- **An epilogue** may be off by ROUNDINGS * u * (|value| + floor). ROUNDINGS allows some sixteen operations of two
  units in the last place each. The floor, (1 + |acc|) ** degree, is the size of the terms that may cancel on the way,
  as in 1 + erf(x). For a pair it is the product of both halves' floors; for a gradient, times the incoming gradient.
- **A sum** of n terms adds their bounds, and sqrt(n) * u * sum(|term|) for its own roundings, which do not all go one
  way. The tests of reductions use terms whose sums are exact, so no lost term can hide in this.
- **A product** of inexact operands carries their bounds through, and adds 2 * k * u * (|a| @ |b|): tensor cores
  truncate.
- **Storing** adds half a unit in the last place of the stored type. A value whose bound is 0 gets no such allowance:
  it must be rounded correctly.
"""

import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

import grouptile as gt

ROUNDINGS = 64
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32, "f64": torch.float64}


def unit(dtype):
    return torch.finfo(dtype).eps / 2


def wide(tensor):
    return torch.as_tensor(tensor, dtype=torch.float64).detach().cpu()


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


@dataclass
class Near:
    value: torch.Tensor
    error: torch.Tensor

    @classmethod
    def exactly(cls, tensor):
        value = wide(tensor)
        return cls(value, torch.zeros_like(value))

    @property
    def size(self):
        return self.value.abs() + self.error

    def map(self, rearrange):
        return Near(rearrange(self.value), rearrange(self.error))

    def __getitem__(self, index):
        return Near(self.value[index], self.error[index])

    def rounded(self, dtype):
        exact, error = self.error == 0, self.error + unit(dtype) * (self.size + torch.finfo(dtype).tiny)
        return Near(torch.where(exact, self.value.to(dtype).double(), self.value), error.masked_fill(exact, 0))


def assert_near(got, expected, name="the result"):
    assert got.shape == expected.value.shape, f"{name} has shape {got.shape}, expected {expected.value.shape}"
    expected, stored, got = expected.rounded(got.dtype), expected.value.to(got.dtype), wide(got)
    within = ((got - expected.value).abs() <= expected.error) & expected.value.isfinite()
    wrong = ~(within | (got == stored) | (got.isnan() & stored.isnan()))
    _report(wrong, name, lambda at: f"{got[at]:.9g}, expected {expected.value[at]:.9g} +- {expected.error[at]:.3g}")


def assert_all_near(got, expected):
    assert got, "there is nothing to compare"
    for name, tensor in got.items():
        assert_near(tensor, expected[name], name)


def bits(tensor):
    return tensor.detach().view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def assert_same_bits(got, expected):
    assert got, "there is nothing to compare"
    for name, a in got.items():
        b = expected[name]
        assert (a.dtype, a.shape) == (b.dtype, b.shape), name
        _report(bits(a) != bits(b), name, lambda at, a=a, b=b: f"{a[at].item()!r}, expected {b[at].item()!r}")


def _report(wrong, name, describe):
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        count = f"{int(wrong.sum())} of {wrong.numel()} elements differ"
        raise AssertionError(f"{name}{list(first)} is {describe(first)}; {count}")


class Output(NamedTuple):
    axes: tuple
    dtype: torch.dtype | None = None
    reduction: str | None = None


def signature(epilogue):
    """The axes of each input, the product first, and each output, as the epilogue's text declares them."""
    text, declaration = re.sub("#.*", "", str(epilogue)), r"(\w+)(?:\[(.*?)\])?"
    header = re.search(r"epilogue \w+\((.*?)\)", text, re.DOTALL)[1]
    inputs = re.findall(rf"{declaration}(?: *= *[^,]+)?", header)
    outputs = re.findall(rf"\bout {declaration}(?:: (\w+))? *= *(?:(sum|amax)\()?", text)

    def axes(words):
        return tuple(re.findall(r"[\w*]+", words))

    return (
        {name: axes(words) for name, words in inputs},
        {name: Output(axes(words), DTYPES.get(mark), how or None) for name, words, mark, how in outputs},
    )


@dataclass(frozen=True)
class Formula:
    """An epilogue beside the same arithmetic in PyTorch.

    `function` takes each input that is present as [rows, cols], or as [2, rows, cols] if it is a pair. It returns each
    output in that form too, a reduction as its terms.
    """

    epilogue: gt.Epilogue
    function: Callable
    ranges: dict = field(default_factory=dict)  # for inputs that cannot lie anywhere from -2 to 2
    degree: int = 1
    exact: bool = False  # on the grid nothing rounds, sums included


class Frame:
    """The rows, columns and groups of one call, and float64 arithmetic over them."""

    def __init__(self, ends, rows, cols, pairs="halves", dtype=torch.bfloat16):
        self.spans = [slice(*span) for span in itertools.pairwise([0, *ends])]
        self.group = torch.repeat_interleave(torch.tensor([0, *ends]).diff())
        self.extents = {"row": rows, "group": len(ends), "col": cols, "2*col": 2 * cols}
        self.block = cols if pairs == "halves" else int(pairs.removeprefix("interleave:"))
        self.arithmetic = torch.float64 if dtype == torch.float64 else torch.float32
        self.unit = unit(self.arithmetic)

    def shape(self, axes):
        return [self.extents[axis] for axis in axes]

    def positions(self, axes):
        """For each (row, col) that lies in a group, its place in a flattened tensor with these axes."""
        row, col = torch.arange(len(self.group)), torch.arange(self.extents["col"])
        along = row if "row" in axes else self.group if "group" in axes else 0 * row
        if "2*col" in axes:
            first = along[:, None] * 2 * len(col) + col + col // self.block * self.block
            return torch.stack([first, first + self.block])
        return along[:, None] * len(col) + col if "col" in axes else along[:, None] + 0 * col

    def spread(self, tensor, axes):
        return wide(tensor).flatten()[self.positions(axes)]

    def collect(self, terms, axes, reduction=None):
        """The inverse of `spread`: combines the terms that fall on each element."""
        positions, shape = self.positions(axes).expand_as(terms.value).flatten(), self.shape(axes)

        def combine(values, how="sum", empty=0.0):
            start = torch.full([math.prod(shape)], empty, dtype=torch.float64)
            return start.scatter_reduce(0, positions, values.flatten(), how).view(shape)

        if reduction == "amax":
            peak = combine(terms.value, "amax", -math.inf)
            if "row" in axes:
                peak[len(self.group) :] = 0
            return Near(peak, combine(terms.error, "amax"))
        own = combine(torch.ones_like(terms.value)).sqrt() * self.unit * combine(terms.size)
        return Near(combine(terms.value), combine(terms.error) + (own if terms.error.any() else 0))

    def _near(self, formula, value, acc, weight=1):
        floor = (1 + acc.detach().abs().nan_to_num(0, 0)) ** formula.degree
        error = ROUNDINGS * self.unit * (value.detach().abs() + weight * (floor.prod(0) if acc.ndim == 3 else floor))
        return Near(value.detach(), torch.zeros_like(error) if formula.exact else error)

    def forward(self, formula, inputs, axes, outputs):
        """The outputs by name. `inputs` starts with the product."""
        acc, *others = (self.spread(tensor, axes[name]) for name, tensor in inputs.items())
        terms = as_tuple(formula.function(acc, **dict(zip(list(inputs)[1:], others, strict=True))))
        return {
            name: self.collect(self._near(formula, term, acc), output.axes, output.reduction)
            for (name, output), term in zip(outputs.items(), terms, strict=True)
        }

    def backward(self, formula, inputs, axes, outputs, seeds):
        """The gradient of each input, given the gradients of some outputs."""
        acc, *others = leaves = [self.spread(tensor, axes[name]).requires_grad_() for name, tensor in inputs.items()]
        terms = as_tuple(formula.function(acc, **dict(zip(list(inputs)[1:], others, strict=True))))
        terms = [terms[list(outputs).index(name)] for name in seeds]
        seeds = [self.spread(seed, outputs[name].axes) for name, seed in seeds.items()]
        weight = sum(seed.abs().sum(0) if seed.ndim == 3 else seed.abs() for seed in seeds)
        loss = sum((term * seed).sum() for term, seed in zip(terms, seeds, strict=True))
        gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
        return {
            name: self.collect(self._near(formula, gradient, acc, weight), axes[name])
            for name, gradient in zip(inputs, gradients, strict=True)
        }

    def add(self, a, b):
        return Near(a.value + b.value, a.error + b.error + self.unit * (a.size + b.size))

    def _dot(self, a, b):
        value = a.value @ b.value
        if not (a.error.any() or b.error.any()):
            return Near.exactly(value)
        return Near(value, (a.error + 2 * len(b.value) * self.unit * a.size) @ b.size + a.size @ b.error)

    def linear(self, x, w):
        """x @ w[group].T, and zeros past the last group."""
        result = Near.exactly(torch.zeros(self.extents["row"], w.shape[1]))
        for span, weights in zip(self.spans, wide(w), strict=True):
            part = self._dot(x[span], Near.exactly(weights.T))
            result.value[span], result.error[span] = part.value, part.error
        return result

    def wgrad(self, dy, x):
        parts = [self._dot(dy[span].map(torch.t), x[span]) for span in self.spans]
        return Near(torch.stack([part.value for part in parts]), torch.stack([part.error for part in parts]))
