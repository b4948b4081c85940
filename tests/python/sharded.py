"""Run on two ranks by test_distributed.py: bf16 experts under DDP and FSDP2, mostly with float32 learnable inputs."""

import copy

import torch
import torch.distributed as dist
from ranks import leave
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import grouptile as gt
from layers import GROUPS, STARRELU, TOP, assert_identical, batch, experts, saved_transposes

INITIAL = {"scale": torch.linspace(0.8, 0.9, GROUPS), "shift": -0.45}


class Model(torch.nn.Module):
    """One layer that takes tokens, and one that takes sorted rows."""

    def __init__(self, dtype=torch.bfloat16, recomputes=False):
        super().__init__()
        self.first, self.second = (experts(None, STARRELU, learnable=INITIAL, dtype=dtype) for _ in range(2))
        self.recomputes = recomputes

    def forward(self, tokens, ids, weights):
        if self.recomputes:
            x = checkpoint(self.first, tokens, ids, weights, use_reentrant=False)
        else:
            x = self.first(tokens, ids, weights)
        return self.second.forward_sorted(x, gt.offsets([TOP] * GROUPS)).float().square().mean()


def shard(model, **options):
    for module in (model.first, model.second, model):
        fully_shard(module, mesh=MESH, **options)
    return model


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def inputs_of(model):
    return [parameter for name, parameter in model.named_parameters() if "act_inputs" in name]


def loss_on(model, rank):
    torch.manual_seed(rank)
    tokens, ids, weights = batch("cpu", TOP * GROUPS, torch.bfloat16)
    return model(tokens * (rank + 1), ids, weights)


def check(model):
    """Over two steps, the learnable inputs move as in one process that takes the mean of both ranks' gradients."""
    alone = Model()
    optimizers = [torch.optim.SGD(inputs_of(each), lr=1e-3, foreach=True) for each in (model, alone)]
    for _ in range(2):
        loss_on(model, dist.get_rank()).backward()
        ((loss_on(alone, 0) + loss_on(alone, 1)) / 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9)
        for ours, theirs in zip(inputs_of(model), inputs_of(alone), strict=True):
            assert theirs.grad.any() and ours.dtype == torch.float32
            torch.testing.assert_close(whole(ours.grad).view_as(theirs), theirs.grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            torch.testing.assert_close(loss_on(model, 0), loss_on(alone, 0))


def from_meta():
    with torch.device("meta"):
        model = shard(Model())
    model.to_empty(device="cpu")
    for layer in (model.first, model.second):
        layer.reset_parameters()
        assert_identical(whole(layer.act_inputs["scale"]), INITIAL["scale"])
    set_model_state_dict(model, copy.deepcopy(Model().state_dict()), options=StateDictOptions(full_state_dict=True))
    return model


def check_block_fp8():
    """Between the passes, FSDP frees the gathered weights, and no FP8 copy of them stays."""
    sharded, alone = (experts(None, precision="fp8_block", dtype=torch.bfloat16) for _ in range(2))
    fully_shard(sharded, mesh=MESH, reshard_after_forward=True)
    for layer in (sharded, alone):
        y = layer(*batch("cpu", dtype=torch.bfloat16))
        assert not saved_transposes(y)
        y.sum().backward()
    assert_identical(whole(sharded.w1.grad), alone.w1.grad)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    MESH = init_device_mesh("cpu", (dist.get_world_size(),))
    check(torch.nn.parallel.DistributedDataParallel(Model()))
    check(shard(Model()))
    check(fully_shard(Model(), mesh=MESH))
    check(shard(Model(recomputes=True), reshard_after_forward=False))
    check(shard(Model(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)))
    check(shard(Model().float()).bfloat16())
    check(from_meta())
    check_block_fp8()
    leave()
