"""Run on two ranks by test_transformers_learnable.py: a bf16 model with learnable inputs, under DDP and FSDP2."""

import torch
import torch.distributed as dist
from hf_models import FIRST, LEARNED, VOCABULARY, build, learnables
from ranks import leave
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from grouptile.transformers import set_activation


def changed():
    model = build("mixtral", "eager").bfloat16()
    set_activation(model, LEARNED, learnable=FIRST)
    return model


def shard(model):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=MESH)
    return model


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def loss_on(model, rank):
    tokens = torch.randint(VOCABULARY, (2, 16), generator=torch.Generator().manual_seed(rank))
    return model(tokens, labels=tokens).loss


def check(model):
    """Over two steps, the learnable inputs move as in one process that takes the mean of both ranks' gradients."""
    alone = changed()
    optimizers = [torch.optim.SGD(learnables(each).values(), lr=0.1) for each in (model, alone)]
    for _ in range(2):
        loss_on(model, dist.get_rank()).backward()
        for rank in range(2):
            (loss_on(alone, rank) / 2).backward()
        for optimizer in optimizers:
            optimizer.step()
        for ours, theirs in zip(learnables(model).values(), learnables(alone).values(), strict=True):
            assert theirs.grad.any() and ours.dtype == torch.float32
            torch.testing.assert_close((whole(ours.grad), whole(ours)), (theirs.grad, theirs))
        for optimizer in optimizers:
            optimizer.zero_grad()


def check_meta_initialisation():
    with torch.device("meta"):
        model = shard(changed())
    model.to_empty(device="cpu")
    found = {name: whole(parameter) for name, parameter in learnables(model).items()}
    torch.testing.assert_close(found, learnables(changed()), rtol=0, atol=0)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    MESH = init_device_mesh("cpu", (dist.get_world_size(),))
    check(torch.nn.parallel.DistributedDataParallel(changed()))
    check(shard(changed()))
    recomputing = changed()
    recomputing.gradient_checkpointing_enable()
    check(shard(recomputing))
    check_meta_initialisation()
    leave()
