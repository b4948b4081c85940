"""In block FP8, a training pass saves a weight's transpose only where that costs little memory."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import grouptile as gt
from layers import assert_identical, batch, experts, saved_transposes, step, with_gradients

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture
def layer(device):
    return experts(device, precision="fp8_block", dtype=torch.bfloat16)


@pytest.fixture
def given(device):
    return batch(device, dtype=torch.bfloat16)


def test_it_saves_those_that_the_backward_multiplies(layer, given):
    tokens, *routing = given
    assert saved_transposes(layer(tokens, *routing)) == [layer.w1.mT.shape, layer.w2.mT.shape]
    assert saved_transposes(layer(tokens.detach(), *routing)) == [layer.w2.mT.shape]


def test_a_frozen_weight_has_none(layer, given):
    expected = step(layer, *given)
    layer.w2.requires_grad_(False)
    assert saved_transposes(layer(*given)) == [layer.w1.mT.shape]
    assert_identical(step(layer, *given), expected[:-1])


def test_calls_that_wait_for_their_backward_hold_one_between_them(layer, given):
    first, second = layer(*given), layer(*given)
    assert [len(saved_transposes(y)) for y in (first, second)] == [2, 0]
    leaves = [given[0], layer.w1, layer.w2]
    assert_identical(with_gradients(first, leaves), with_gradients(second, leaves))
    assert len(saved_transposes(layer(*given))) == 2


def test_hooks_get_none_to_offload(layer, given):
    with torch.autograd.graph.save_on_cpu():
        assert not saved_transposes(layer(*given))


def test_a_cache_keeps_its_own(layer, given):
    with gt.cache_weights():
        assert not saved_transposes(layer(*given))


@pytest.mark.parametrize("block", [gt.cache_weights, lambda: FlopCounterMode(display=False)], ids=["cache", "mode"])
def test_a_checkpoint_may_be_recomputed_outside_the_block_of_its_first_pass(block, layer, given):
    def call(*given):
        with block():
            return checkpoint(layer, *given, use_reentrant=False)

    assert_identical(step(layer, *given, call), step(layer, *given))


@pytest.mark.parametrize("block", [nullcontext, gt.cache_weights])
def test_a_weight_that_changed_in_place_is_an_error_in_the_backward(block, layer, given):
    with block():
        y = layer(*given)
        layer.w2.detach().neg_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_one_that_waits_never_serves_a_later_call(layer, given):
    """Each call gets the gradients of the weights that it multiplied, even if PyTorch does not count the change."""
    leaves, before = [given[0], given[2], layer.w1, layer.w2], step(layer, *given)
    waiting = layer(*given)
    layer.w2.data.neg_()
    assert_identical(step(layer, *given)[1], -before[1])
    assert_identical(with_gradients(waiting, leaves), before)
