"""Sorted rows go through `Module.__call__`, on which hooks and wrappers rely."""

import accelerate
import pytest
import torch
from torch.distributed._composable import checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import grouptile as gt
from layers import FFN, GROUPS, HIDDEN, assert_identical, batch, experts, with_gradients


def sorted_rows():
    x, _, weights = batch("cpu", 8)
    return x, gt.offsets([2] * GROUPS), weights[:, 0]


def test_hooks_run():
    layer, (x, offs, prob), seen = experts("cpu"), sorted_rows(), []
    expected = -layer.forward_sorted(2 * x, offs, prob)
    layer.register_forward_pre_hook(lambda _, given: 2 * given[0])
    layer.register_forward_hook(lambda _, given, y: -y)
    layer.register_full_backward_hook(lambda *_: seen.append("backward"))
    y = layer.forward_sorted(x, offs, prob)
    y.sum().backward()
    assert torch.equal(y, expected) and seen == ["backward"]


@torch.no_grad()
def test_offloaded_weights_are_brought_in():
    layer = accelerate.cpu_offload(experts("cpu"), torch.device("cpu"))
    assert_identical(layer.forward_sorted(*sorted_rows()), experts("cpu").forward_sorted(*sorted_rows()))


@pytest.mark.parametrize("how", ["hooks", "wrapper"])
def test_checkpointing_keeps_no_product(how):
    layer, (x, offs, prob), shapes = experts("cpu"), sorted_rows(), []
    expected = with_gradients(layer.forward_sorted(x, offs, prob), [x, layer.w1])
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: shapes.append(saved.shape) or saved, lambda it: it):
        if how == "hooks":
            y = checkpoint(layer).forward_sorted(x, offs, prob)
        else:
            y = checkpoint_wrapper(layer)(x, offs=offs, prob=prob)
    assert (len(x), 2 * FFN) not in shapes
    assert_identical(with_gradients(y, [x, layer.w1]), expected)


def test_a_subclass_may_call_it_from_its_own_forward():
    class Counted(gt.nn.Experts):
        def forward(self, x, sizes):
            return self.forward_sorted(x, gt.offsets(sizes))

    layer, (x, offs, _), seen = Counted(GROUPS, HIDDEN, FFN, dtype=torch.float64), sorted_rows(), []
    layer.register_forward_hook(lambda *_: seen.append("forward"))
    assert_identical(layer(x, [2] * GROUPS), gt.expert_mlp(x, layer.w1, layer.w2, offs, gt.swiglu))
    assert seen == ["forward"]
    with pytest.raises(RuntimeError, match="cannot run the hooks of `Counted`"):
        layer.forward_sorted(x, offs)


def test_one_kind_of_routing_is_needed():
    layer, (tokens, ids, weights) = experts("cpu"), batch("cpu", 8)
    for routing, options in [((), {}), ((ids,), {}), ((ids, weights), {"offs": gt.offsets([2] * GROUPS)})]:
        with pytest.raises(TypeError, match="either `topk_ids` and `topk_weights`, or `offs`"):
            layer(tokens, *routing, **options)
