"""Seeded calls of `apply`, `grouped_linear` and `expert_mlp` that know their own right answers.

A test builds a problem, replaces any of its `tensors`, its `seeds` (the gradients of its outputs) or its `offs`, and
calls `check`. Results come by name: each output under its own, and each gradient as `NAME.grad`.
"""

import copy
import dataclasses
import itertools
import math

import torch
from activations import PLAIN
from oracle import Frame, Near, Output, as_tuple, assert_all_near, signature
from recipes import SEED

import grouptile as gt

# Empty groups first, last and between, groups within one subtile, and groups of several tiles.
RAGGED = (0, 1, 7, 17, 0, 193, 64, 250, 0)


def ends(sizes, device="cpu"):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)


def transposed(tensor):
    """The same values with the last dimension but one contiguous."""
    return tensor.mT.contiguous().mT


class Problem:
    """`tail` rows lie past the last group. Off the `grid`, sums depend on their order, and `check` does not apply."""

    def __init__(
        self, formula, device, sizes=RAGGED, *, k=72, cols=136, tail=5, dtype=torch.bfloat16, pairs="halves",
        without=(), grid=True, seed=0,
    ):  # fmt: skip
        self.formula, self.device, self.dtype, self.pairs, self.grid = formula, device, dtype, pairs, grid
        self.offs, self.rows, self.k, self.cols = ends(sizes, device), sum(sizes) + tail, k, cols
        self.random = torch.Generator().manual_seed(seed)
        inputs, self.outputs = signature(formula.epilogue)
        (_, product), *inputs = inputs.items()
        self.axes = {"acc": product, **dict(inputs)}
        self.groups, self.n = len(sizes), cols * (2 if "2*col" in product else 1)
        self.bound = [name for name, _ in inputs if name not in without]
        self.tensors = self.operands()
        self.tensors |= {name: self.input(name) for name in self.bound}
        self.seeds = {
            name: self.draw(self.output_shape(name), self.output_dtype(name))
            for name, output in self.results().items()
            if output.reduction != "amax"
        }

    @property
    def frame(self):
        return Frame(self.offs.tolist(), self.rows, self.cols, self.pairs, self.dtype)

    def draw(self, shape, dtype=None, span=(-2, 2), scale=1):
        low, high = span
        if self.grid:
            values = torch.randint(int(8 * low), int(8 * high) + 1, shape, generator=self.random) / 8
        else:
            values = low + (high - low) * torch.rand(shape, generator=self.random, dtype=torch.float64)
        return (values * scale).to(self.device, dtype or self.dtype)

    def weights(self, n, k):
        return self.draw([self.groups, n, k], scale=2.0 ** -round(math.log2(max(k, 1)) / 2))

    def input(self, name):
        axes, frame = self.axes[name], self.frame
        dtype = self.dtype if "row" in axes and len(axes) == 2 else frame.arithmetic
        return self.draw(frame.shape(axes), dtype, self.formula.ranges.get(name, (-2, 2)))

    def results(self):
        return self.outputs

    def output_shape(self, name):
        return self.frame.shape(self.outputs[name].axes)

    def output_dtype(self, name):
        output = self.results()[name]
        return output.dtype or (self.frame.arithmetic if output.reduction else self.dtype)

    def bind(self, tensors):
        return self.formula.epilogue(**{name: tensors[name] for name in self.bound})

    def forward(self, wanted=None, **options):
        """The outputs, and the tensors whose gradients are `wanted`: by default all that can have one."""
        floats = [name for name, value in self.tensors.items() if torch.is_tensor(value) and value.is_floating_point()]
        leaves = {name: self.tensors[name].detach().requires_grad_() for name in (floats if wanted is None else wanted)}
        outputs = self.call(self.tensors | leaves, pairs=self.pairs, **options)
        return outputs._asdict() if isinstance(outputs, tuple) else {next(iter(self.results())): outputs}, leaves

    def backward(self, outputs, leaves):
        roots, seeds = [outputs[name] for name in self.seeds], list(self.seeds.values())
        gradients = torch.autograd.grad(roots, list(leaves.values()), seeds) if leaves else ()
        return {f"{name}.grad": gradient for name, gradient in zip(leaves, gradients, strict=True)}

    def run(self, wanted=None, **options):
        outputs, leaves = self.forward(wanted, **options)
        return {name: output.detach() for name, output in outputs.items()} | self.backward(outputs, leaves)

    def check(self, wanted=None, **options):
        got = self.run(wanted, **options)
        for name in self.results():
            assert (got[name].dtype, got[name].device.type) == (self.output_dtype(name), self.device), name
        assert_all_near(got, self.expected())
        return got

    def along(self, name):
        """The first axis of a tensor, an output or a gradient."""
        name = name.removesuffix(".grad")
        axes = self.results()[name].axes if name in self.results() else self.axes[name]
        return axes[0] if axes else None

    def mapped(self, tensors, **changes):
        """Applies `row=` or `group=` to each of the tensors, by its first axis."""
        return {name: changes.get(self.along(name), lambda same: same)(value) for name, value in tensors.items()}

    def remade(self, sizes, **changes):
        """The same problem over other groups, with its tensors and seeds `mapped`."""
        other = copy.copy(self)
        other.tensors, other.seeds = self.mapped(self.tensors, **changes), self.mapped(self.seeds, **changes)
        other.offs, other.rows = ends(sizes, self.device), len(next(iter(other.tensors.values())))
        return other

    def epilogue(self, formula, names, acc, seeds):
        """The outputs, and the gradients, which start from the product as it was saved."""
        inputs, frame = {name: self.tensors[name] for name in names}, self.frame
        outputs = frame.forward(formula, {"acc": acc.value} | inputs, self.axes, self.outputs)
        saved = {"acc": acc.rounded(self.dtype).value}
        gradients = frame.backward(formula, saved | inputs, self.axes, self.outputs, seeds) if seeds else {}
        return outputs, {f"{name}.grad": gradient for name, gradient in gradients.items()}


class Apply(Problem):
    def operands(self):
        return {"acc": self.draw([self.rows, self.n], scale=2)}

    def call(self, tensors, **options):
        return gt.apply(self.bind(tensors), tensors["acc"], self.offs, **options)

    def expected(self):
        outputs, gradients = self.epilogue(self.formula, self.bound, Near.exactly(self.tensors["acc"]), self.seeds)
        return outputs | gradients


class Linear(Problem):
    def operands(self):
        self.axes |= {"x": ("row",), "w": ("group",)}
        return {"x": self.draw([self.rows, self.k]), "w": self.weights(self.n, self.k)}

    def call(self, tensors, **options):
        act = () if self.formula is PLAIN else (self.bind(tensors),)
        return gt.grouped_linear(tensors["x"], tensors["w"], self.offs, *act, **options)

    def expected(self):
        frame, x, w = self.frame, Near.exactly(self.tensors["x"]), self.tensors["w"]
        outputs, gradients = self.epilogue(self.formula, self.bound, frame.linear(x, w), self.seeds)
        if gradients:
            dc = gradients["acc.grad"].rounded(self.dtype)
            gradients |= {"x.grad": frame.linear(dc, w.mT), "w.grad": frame.wgrad(dc, x)}
        return outputs | gradients


class Mlp(Problem):
    """`extras` are the arguments of `expert_mlp` that are passed. A built-in's own `bias` and `prob` stay unbound.

    With a `precision`, `check` does not apply.
    """

    def __init__(self, *arguments, extras=("prob", "bias1", "bias2"), precision=None, **options):
        self.extras, self.precision = extras, precision
        super().__init__(*arguments, without=("bias", "prob"), **options)

    def operands(self):
        self.axes |= {"x": ("row",), "prob": ("row",), "bias1": ("group", self.axes["acc"][1])}
        self.axes |= dict.fromkeys(["w1", "w2", "bias2"], ("group",))
        shapes = {"prob": [self.rows], "bias1": [self.groups, self.n], "bias2": [self.groups, self.k]}
        weights = {"w1": self.weights(self.n, self.k), "w2": self.weights(self.k, self.cols)}
        extras = {name: self.draw(shapes[name], self.frame.arithmetic) for name in self.extras}
        return {"x": self.draw([self.rows, self.k])} | weights | extras

    def results(self):
        return {"y": Output(("row", "col"))} | dict(list(self.outputs.items())[1:])

    def output_shape(self, name):
        return [self.rows, self.k] if name == "y" else super().output_shape(name)

    def call(self, tensors, **options):
        options |= {name: tensors[name] for name in self.extras} | {"precision": self.precision}
        options = ({"seed": SEED} if self.precision == "nvfp4" else {}) | options
        return gt.expert_mlp(tensors["x"], tensors["w1"], tensors["w2"], self.offs, self.bind(tensors), **options)

    def expected(self):
        def expert(acc, bias1=0, prob=1, **inputs):
            first, *others = as_tuple(self.formula.function(acc + bias1, **inputs))
            return prob * first, *others

        frame, tensors, first = self.frame, self.tensors, next(iter(self.outputs))
        x, dy, w1, w2 = Near.exactly(tensors["x"]), Near.exactly(self.seeds["y"]), tensors["w1"], tensors["w2"]
        formula = dataclasses.replace(self.formula, function=expert)
        names = self.bound + [name for name in self.extras if name != "bias2"]
        seeds = {name: seed for name, seed in self.seeds.items() if name != "y"}
        acc = frame.linear(x, w1)
        outputs, gradients = self.epilogue(formula, names, acc, seeds | {first: frame.linear(dy, w2.mT).value})
        rebuilt = self.epilogue(formula, names, acc.rounded(self.dtype), {})[0][first].rounded(self.dtype)
        dc = gradients["acc.grad"].rounded(self.dtype)
        expected = outputs | gradients | {"y": frame.linear(outputs[first].rounded(self.dtype), w2)}
        expected |= {"x.grad": frame.linear(dc, w1.mT), "w1.grad": frame.wgrad(dc, x)}
        expected |= {"w2.grad": frame.wgrad(dy, rebuilt)}
        if "bias2" in self.extras:
            prob, bias2 = tensors.get("prob", torch.ones(self.rows)), tensors["bias2"]
            prob = Near.exactly(prob[:, None])
            expected["y"] = frame.add(expected["y"], frame.linear(prob, bias2[:, :, None]))
            expected["bias2.grad"] = frame.wgrad(prob, dy)[:, 0]
            if "prob" in self.extras:
                expected["prob.grad"] = frame.add(expected["prob.grad"], frame.linear(dy, bias2[:, None])[:, 0])
        return expected
