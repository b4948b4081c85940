"""Run on two ranks by test_distributed.py: weights that are DTensors."""

import pytest
import torch
import torch.distributed as dist
from ranks import leave
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import grouptile as gt
from layers import FFN, GROUPS, HIDDEN, STARRELU, assert_identical, assert_near, batch, with_gradients

LOCAL = GROUPS // 2
SHAPES = [(FFN, HIDDEN), (HIDDEN, FFN), (FFN,), (HIDDEN,), ()]


def moe(tokens, ids, weights, w1, w2, bias1, bias2, scale):
    return gt.moe(tokens, w1, w2, ids, weights, STARRELU(scale=scale, shift=0.5), bias1=bias1, bias2=bias2)


def expert_mlp(x, offs, w1, w2, bias1, bias2, scale):
    return gt.expert_mlp(x, w1, w2, offs, STARRELU(scale=scale, shift=0.5), bias1=bias1, bias2=bias2)


def check_moe(call):
    """The ranks' outputs add up to one process's, and the gradients are its gradients, sharded."""
    y, *gradients = with_gradients(call(TOKENS, IDS - LOCAL * dist.get_rank(), WEIGHTS, *SHARDED), SHARDED)
    dist.all_reduce(y)
    assert {gradient.placements for gradient in gradients} == {(Shard(0),)}
    expected = with_gradients(moe(TOKENS, IDS, WEIGHTS, *WHOLE), WHOLE)
    assert_near([y, *(gradient.full_tensor() for gradient in gradients)], expected)


def check_sorted_rows():
    offs, own = gt.offsets([30, 7]), [each.to_local().detach().requires_grad_() for each in SHARDED]
    for call, count in ((expert_mlp, 5), (lambda x, offs, w: gt.grouped_linear(x, w, offs), 1)):
        y, *gradients = with_gradients(call(TOKENS, offs, *SHARDED[:count]), SHARDED[:count])
        expected = with_gradients(call(TOKENS, offs, *own[:count]), own[:count])
        assert_identical([y, *(gradient.to_local() for gradient in gradients)], expected)


def check_an_adapted_pair():
    whole = [
        torch.randn(GROUPS, *shape, dtype=torch.float64) for shape in [SHAPES[0]] * 2 + [(3, HIDDEN), (2 * FFN, 3)]
    ]
    sharded = [distribute_tensor(each.requires_grad_(), MESH, [Shard(0)]) for each in whole]
    own = [each.to_local().detach().requires_grad_() for each in sharded]
    (y, *gradients), expected = (
        with_gradients(gt.grouped_linear(TOKENS, gt.LoRA(gt.Pair(*w[:2]), *w[2:]), gt.offsets([30, 7]), gt.swiglu), w)
        for w in (sharded, own)
    )
    assert_identical([y, *(gradient.to_local() for gradient in gradients)], expected)


def check_refusals():
    for placement in (Shard(1), Replicate()):
        with pytest.raises(ValueError, match=r"`w` is a DTensor with the placement (Shard.dim=1|Replicate)"):
            gt.grouped_linear(TOKENS, distribute_tensor(WHOLE[0], MESH, [placement]), gt.offsets([30, 7]))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    MESH, (TOKENS, IDS, WEIGHTS) = init_device_mesh("cpu", (2,)), batch("cpu")
    WHOLE = [torch.randn(GROUPS, *shape, dtype=torch.float64, requires_grad=True) for shape in SHAPES]
    SHARDED = [distribute_tensor(each, MESH, [Shard(0)]) for each in WHOLE]
    check_moe(moe)
    check_moe(torch.compile(moe, fullgraph=True, backend="aot_eager"))
    check_sorted_rows()
    check_an_adapted_pair()
    check_refusals()
    leave()
