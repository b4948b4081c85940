"""`sum` and `amax` onto every set of axes. Every sum here is exact in float32, so results must be too."""

import math

import pytest
import torch
from oracle import Formula
from problems import Apply, Linear

import grouptile as gt

SINGLE = ["", "[row]", "[group]", "[col]", "[group, col]"]
PAIRED = ["[2*col]", "[group, 2*col]"]

each_kind = pytest.mark.parametrize("kind", [Linear, Apply])
each_way = pytest.mark.parametrize("reduce", ["slots", "atomic"])


def reductions(product, *targets):
    """Rows or columns of padding would change `total` and `least`, and starting from 0 would change `peak`."""
    lines = "".join(
        f"""
        out total{index}{axes} = sum(acc + 0.0625)
        out peak{index}{axes} = amax(acc - 64)
        out least{index}{axes} = amax(-abs(acc) - 1)"""
        for index, axes in enumerate(targets)
    )
    epilogue = gt.Epilogue(f"epilogue reductions(acc[row, {product}]) {{{lines}\n}}")
    return Formula(epilogue, lambda x: (x + 0.0625, x - 64, -x.abs() - 1) * len(targets), exact=True)


def check(problem, reduce, wanted=()):
    with gt.record() as launches:
        problem.check(wanted, schedule=f"reduce {reduce}")
    assert {launch.reduce for launch in launches} - {None} == ({reduce} if problem.device == "cuda" else set())


@each_kind
@each_way
@pytest.mark.parametrize("axes", SINGLE + PAIRED, ids=lambda axes: axes or "none")
def test_one_set_of_axes(axes, reduce, kind, device):
    check(kind(reductions("2*col" if axes in PAIRED else "col", axes), device), reduce)


@each_kind
@each_way
@pytest.mark.parametrize("product", ["col", "2*col"])
def test_all_in_one_kernel_and_their_gradient(product, reduce, kind, device):
    targets = SINGLE if product == "col" else [*SINGLE, *PAIRED, "[row, col]"]
    check(kind(reductions(product, *targets), device), reduce, wanted=None)


@each_way
@pytest.mark.parametrize("pairs", ["interleave:1", "interleave:32", "interleave:8"])
def test_interleaved_pairs(pairs, reduce, device):
    check(Linear(reductions("2*col", "[row]", "[col]", *PAIRED), device, cols=160, pairs=pairs), reduce)


@each_kind
@each_way
@pytest.mark.parametrize("sizes", [[0, 0, 0], [1], [31, 1, 32, 33, 0, 63, 65], [700]], ids=str)
@pytest.mark.parametrize("cols", [8, 100, 264])
def test_empty_and_ragged_subtiles(sizes, cols, reduce, kind, device):
    check(kind(reductions("col", *SINGLE), device, sizes, cols=cols), reduce)


@each_way
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_reaches_its_own_elements(value, reduce, device):
    problem = Apply(reductions("col", *SINGLE), device)
    problem.tensors["acc"][100, 130] = value
    check(problem, reduce)


@each_kind
def test_terms_that_do_not_vary_still_count_once_for_each_row_and_column(kind, device):
    epilogue = gt.Epilogue("""
    epilogue counts(acc[row, col], a[row], b[col]) {
        out elements[group] = sum(1)
        out by_row[group]   = sum(a)
        out by_col[row]     = sum(b)
        out mixed[col]      = sum(acc + a)
    }""")
    formula = Formula(epilogue, lambda x, a, b: (torch.ones_like(x), a, b, x + a), exact=True)
    kind(formula, device).check()
