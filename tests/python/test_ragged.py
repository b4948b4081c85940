"""Ragged sizes through every kind of kernel, in few compiles. This is the file to run under compute-sanitizer."""

import pytest
from activations import SWIGLU
from problems import Mlp

import grouptile as gt

SIZES = {"ragged": [0, 1, 7, 17, 0, 193, 33, 0], "one_row": [1], "all_empty": [0, 0]}


@pytest.mark.parametrize("tail", [0, 37])
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize(("k", "cols"), [(8, 8), (72, 136), (100, 36)])
def test_a_whole_step(k, cols, sizes, tail, device):
    Mlp(SWIGLU, device, SIZES[sizes], k=k, cols=cols, tail=tail).check()


def test_a_whole_step_with_atomics(device):
    Mlp(SWIGLU, device, SIZES["ragged"]).check(deterministic=False)


@pytest.mark.gpu
def test_these_steps_reach_every_kind_of_kernel():
    with gt.record() as launches:
        Mlp(SWIGLU, "cuda", SIZES["ragged"], k=100, cols=36).check()
    assert {launch.kind for launch in launches} == {"rows", "wgrad", "apply", "sum_slots", "combine", "repack"}
