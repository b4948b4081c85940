"""The weight-gradient GEMM on its own. On the grid its sums are exact, so each result must be correctly rounded."""

import math

import pytest
import torch
from activations import PLAIN
from oracle import DTYPES, Near, assert_near, assert_same_bits, wide
from problems import Linear, transposed

import grouptile as gt


def operands(problem):
    return problem.seeds["y"], problem.tensors["x"], problem.offs


def exact(problem):
    return problem.expected()["w.grad"]


@pytest.mark.parametrize("dtype", [None, "f32"])
@pytest.mark.parametrize("given", ["bf16", "f16"])
def test_a_new_tensor(given, dtype, device):
    problem = Linear(PLAIN, device, dtype=DTYPES[given])
    dw = gt.grouped_wgrad(*operands(problem), dtype=DTYPES.get(dtype))
    assert dw.dtype == DTYPES[dtype or given]
    assert_near(dw, exact(problem))


@pytest.mark.parametrize("accumulate", [False, True], ids=["overwrite", "accumulate"])
@pytest.mark.parametrize("layout", [torch.clone, transposed], ids=["k_contiguous", "n_contiguous"])
@pytest.mark.parametrize("dtype", ["bf16", "f16", "f32"])
@pytest.mark.parametrize("k", [72, 100])
def test_into_out(k, dtype, layout, accumulate, device):
    problem = Linear(PLAIN, device, k=k, cols=k + 200)
    before = problem.draw(problem.tensors["w"].shape, DTYPES[dtype])
    out = layout(before if accumulate else before * math.nan)
    assert gt.grouped_wgrad(*operands(problem), out=out, accumulate=accumulate) is out
    assert_near(out, Near.exactly(exact(problem).value + accumulate * wide(before)))


@pytest.mark.parametrize(("sizes", "tail"), [([0, 9, 0], 5), ([0, 0, 0], 5), ([0, 0, 0], 0)], ids=str)
def test_an_empty_group_gives_zero_or_changes_nothing(sizes, tail, device):
    problem = Linear(PLAIN, device, sizes, tail=tail, grid=False)
    out = problem.tensors["w"].float()
    before = out.clone()
    gt.grouped_wgrad(*operands(problem), out=out, accumulate=True)
    assert_same_bits({"dw": out[::2]}, {"dw": before[::2]})
    gt.grouped_wgrad(*operands(problem), out=out)
    assert not out[::2].any()


@pytest.mark.parametrize("accumulate", [False, True], ids=["overwrite", "accumulate"])
@pytest.mark.parametrize("margin", [8, 3])
def test_out_inside_a_larger_buffer(margin, accumulate, device):
    problem = Linear(PLAIN, device)
    buffer = torch.ones([extent + 2 * margin for extent in problem.tensors["w"].shape], device=device)
    expected, inside = wide(buffer), (slice(margin, -margin),) * 3
    expected[inside] = exact(problem).value + accumulate
    gt.grouped_wgrad(*operands(problem), out=buffer[inside], accumulate=accumulate)
    assert_near(buffer, Near.exactly(expected))


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_long_group_beside_short_ones(deterministic, device):
    problem = Linear(PLAIN, device, [63, 20_001, 65], k=16, cols=24)
    assert_near(gt.grouped_wgrad(*operands(problem), dtype=torch.float32, deterministic=deterministic), exact(problem))


@pytest.mark.gpu
def test_it_is_one_kernel_and_the_same_as_autograds():
    problem = Linear(PLAIN, "cuda", grid=False)
    with gt.record() as launches:
        dw = gt.grouped_wgrad(*operands(problem))
    assert [(launch.name, launch.kind, launch.reduce) for launch in launches] == [("grouptile_wgrad", "wgrad", None)]
    assert_same_bits({"w.grad": dw}, problem.run())
