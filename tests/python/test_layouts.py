"""Every way that pairs and weights can lie in memory, forward and backward."""

import pytest
from activations import PLAIN, SWIGLU
from oracle import DTYPES, Formula
from problems import Apply, Linear, Mlp, transposed

import grouptile as gt

IN_PLACE = ["halves", "interleave:1", "interleave:32"]
BY_COPY = ["interleave:3", "interleave:8"]

each_layout = pytest.mark.parametrize("layout", ["k_contiguous", "n_contiguous"])
each_dtype = pytest.mark.parametrize("dtype", ["bf16", "f16"])


def check(problem, layout):
    weights = [name for name in ("w", "w1", "w2") if name in problem.tensors]
    if layout == "n_contiguous":
        problem.tensors |= {name: transposed(problem.tensors[name]) for name in weights}
    with gt.record() as launches:
        got = problem.check()
    for name in weights:
        assert got[f"{name}.grad"].stride() == problem.tensors[name].stride()
    assert bool(launches) == (problem.device == "cuda")
    if problem.pairs in IN_PLACE:
        assert "repack" not in [launch.kind for launch in launches]


def cols_for(pairs):
    return 160 if pairs in IN_PLACE else 168


@each_layout
@each_dtype
def test_no_activation(layout, dtype, device):
    check(Linear(PLAIN, device, dtype=DTYPES[dtype]), layout)


@each_layout
@each_dtype
@pytest.mark.parametrize("pairs", IN_PLACE + BY_COPY)
def test_grouped_linear(pairs, layout, dtype, device):
    check(Linear(SWIGLU, device, cols=cols_for(pairs), pairs=pairs, dtype=DTYPES[dtype]), layout)


@each_layout
@each_dtype
@pytest.mark.parametrize("pairs", [*IN_PLACE, "interleave:8"])
def test_expert_mlp(pairs, layout, dtype, device):
    check(Mlp(SWIGLU, device, cols=cols_for(pairs), pairs=pairs, dtype=DTYPES[dtype]), layout)


@pytest.mark.parametrize("kind", [Linear, Apply])
@pytest.mark.parametrize("pairs", [*IN_PLACE, "interleave:3"])
def test_pairs_beside_a_single_product(kind, pairs, device):
    text = """
    epilogue widen(acc[row, col], both[row, 2*col], scale[2*col]) {
        out h[row, 2*col] = acc * scale + both
    }"""
    formula = Formula(gt.Epilogue(text), lambda acc, both, scale: acc * scale + both)
    check(kind(formula, device, cols=cols_for(pairs), pairs=pairs), "k_contiguous")


@each_layout
def test_interleaved_columns_that_end_inside_a_tile(layout, device):
    check(Mlp(SWIGLU, device, cols=136, pairs="interleave:1"), layout)
